"""Chooses each token from its logits, on the host."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from vlmc.arrays import Floats
from vlmc.artifact.manifest import SamplingDefaults
from vlmc.errors import VlmcError, describe_invalid

_NUCLEUS_CANDIDATES = 256  # a nucleus is nearly always among these, which saves a full sort


class SamplingParams(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(0.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=0)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    seed: int | None = None
    stop: tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...] = Field(
        (), max_length=64
    )
    top_logprobs: int | None = Field(None, ge=0, le=20)  # None reports no log-probabilities

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: object) -> object:
        return (stop,) if isinstance(stop, str) else stop


def choose_sampling(defaults: SamplingDefaults, **chosen: Any) -> SamplingParams:
    """The checkpoint's defaults, overridden by whatever is not None."""
    given = {name: value for name, value in chosen.items() if value is not None}
    try:
        return SamplingParams.model_validate(defaults.model_dump() | given)
    except ValidationError as error:
        raise VlmcError(describe_invalid(error)) from None


class Sampler:
    """One request's sampler. Its random stream is its own, so a batch cannot change it."""

    def __init__(self, sampling: SamplingParams, prompt: Iterable[int]) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(
            None if sampling.seed is None else sampling.seed % 2**64
        )
        self._seen = set(prompt)
        self._generated: Counter[int] = Counter()

    def __call__(self, logits: Floats) -> int:
        """Overwrites `logits`."""
        self._penalize(logits)
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise VlmcError("the model's logits are not finite; check it with `vlmc verify`")
        if self._sampling.temperature > 0:
            token = self._draw(logits, float(logits[token]))
        self._seen.add(token)
        self._generated[token] += 1
        return token

    def _penalize(self, logits: Floats) -> None:
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.int64)
            logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.fromiter(self._generated.values(), np.float32)
            cost = sampling.presence_penalty + sampling.frequency_penalty * counts
            logits[np.fromiter(self._generated, np.int64)] -= cost

    def _draw(self, logits: Floats, max_logit: float) -> int:
        top_k, top_p = self._sampling.top_k, self._sampling.top_p
        sharpness = np.float32(1 / max(self._sampling.temperature, 1e-20))
        tokens = largest(logits, top_k) if top_k else np.arange(len(logits))
        weights = np.exp(((logits[tokens] if top_k else logits) - max_logit) * sharpness)
        if top_p < 1:
            needed = top_p * weights.sum(dtype=np.float64)
            order = largest(weights, _NUCLEUS_CANDIDATES)
            if weights[order].sum(dtype=np.float64) < needed:
                order = largest(weights, len(weights))
            order = order[: np.searchsorted(weights[order].cumsum(dtype=np.float64), needed) + 1]
            tokens, weights = tokens[order], weights[order]
        cumulative = weights.cumsum(dtype=np.float64)
        return int(
            tokens[np.searchsorted(cumulative, self._random.random() * cumulative[-1], "right")]
        )


def largest(values: Floats, count: int) -> NDArray[np.int64]:
    """The indices of the `count` largest values, in falling order; ties go to the first."""
    count = min(count, len(values))
    if count == 0:
        return np.empty(0, np.int64)
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted
