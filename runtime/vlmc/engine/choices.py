"""Scores labels as whole answers. Each is a forced answer, and they share one cached prompt."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from vlmc.arrays import Floats
from vlmc.engine.engine import Engine
from vlmc.engine.request import Event, Request, TextDelta
from vlmc.engine.sampling import SamplingParams, log_softmax
from vlmc.errors import VlmcError
from vlmc.limits import Limits
from vlmc.prompt.builder import Answer
from vlmc.prompt.prepared import PreparedPrompt
from vlmc.results import Generation

_AT_ONCE = 8  # fewer than the cache has snapshots, so that the prompt's own is never evicted


def require_labels(labels: object, limits: Limits) -> None:
    is_list = isinstance(labels, list | tuple) and all(isinstance(one, str) for one in labels)
    if (
        not is_list
        or not isinstance(labels, Sequence)
        or not labels
        or not all(map(str.strip, labels))
    ):
        raise VlmcError("choices must be a list of at least one label, none of them empty")
    if len(labels) > limits.choices:
        raise VlmcError(f"there are {len(labels):,} choices; the limit is {limits.choices:,}")
    if len(set(labels)) < len(labels):
        raise VlmcError("choices has the same label twice")


class _Forced:
    """A constraint that allows one answer alone, and adds up its log-probability."""

    def __init__(self, answer: Answer) -> None:
        self._steps = deque([*([token] for token in answer.tokens), list(answer.ends)])
        self.logprob = 0.0

    def restrict(self, logits: Floats) -> None:
        allowed = self._steps.popleft()
        self.logprob += float(np.logaddexp.reduce(log_softmax(logits)[allowed]))
        logits[:] = -np.inf
        logits[allowed[0]] = 0

    def accept(self, token: int) -> None:
        pass


class ChoiceRequest(Request):
    """It is the first label's request, and starts the others once the prompt is in the cache."""

    def __init__(
        self,
        engine: Engine,
        prompt: PreparedPrompt,
        labels: Sequence[str],
        answers: Sequence[Answer],
        listener: Callable[[Event], None],
        started: float,
    ) -> None:
        if len(prompt.tokens) + max(len(answer.tokens) for answer in answers) >= engine.context:
            raise VlmcError(
                f"a choice does not fit after the prompt, in a context of {engine.context}"
            )
        # The last row must be computed again for its logits, so recurrent state is kept before it.
        prompt = replace(prompt, turn_end=len(prompt.tokens) - 1)
        self._engine, self._labels, self._answers = engine, labels, answers
        self._report, self._forced = listener, [_Forced(answer) for answer in answers]
        self._waiting = deque(range(1, len(labels)))
        self._others: dict[int, Request] = {}
        self._first: Generation | None = None
        tokenizer, hear = engine.prompts.tokenizer, partial(self._hear, 0)
        super().__init__(prompt, SamplingParams(), tokenizer, hear, started, self._forced[0])

    def cancel(self) -> None:
        super().cancel()
        for request in list(self._others.values()):
            request.cancel()

    def _hear(self, number: int, event: Event) -> None:
        if isinstance(event, TextDelta) or self.cancelled:
            return
        if isinstance(event, Exception):
            self._report(event)
            self.cancel()
            return
        self._first = self._first or event
        self._others.pop(number, None)
        while self._waiting and len(self._others) < _AT_ONCE:
            self._start(self._waiting.popleft())
        if not self._others:
            self._conclude(self._first)

    def _start(self, number: int) -> None:
        tokenizer, hear = self._engine.prompts.tokenizer, partial(self._hear, number)
        request = Request(
            self.prompt,
            SamplingParams(),
            tokenizer,
            hear,
            time.perf_counter(),
            self._forced[number],
        )
        self._others[number] = request
        self._engine.submit(request)

    def _conclude(self, first: Generation) -> None:
        logprobs = np.array([forced.logprob for forced in self._forced])
        shares = np.exp(logprobs - np.logaddexp.reduce(logprobs))
        best = int(shares.argmax())
        label, tokens = self._labels[best], self._answers[best].tokens
        total = first.usage.prompt_tokens + len(tokens)
        usage = replace(first.usage, completion_tokens=len(tokens), total_tokens=total)
        choices = dict(zip(self._labels, shares.tolist(), strict=True))
        self._report(TextDelta(label))
        self._report(replace(first, text=label, token_ids=tokens, usage=usage, choices=choices))
