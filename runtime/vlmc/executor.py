"""Runs an artifact's entries: language steps over the state pools, and the tower by stages."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmc.device import Device, Handle, Shared
from vlmc.manifest import Entry, Language, LanguageBucket, Vision

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]


@dataclass(frozen=True)
class Run:
    """Consecutive rows of one sequence in a step."""

    tokens: Sequence[int]
    start: int  # the cache index of the first row
    positions: Ints  # [rows, 3]
    pages: Sequence[int]
    slot: int
    wanted: int = 1  # how many of the last rows ask for logits
    embedded: Sequence[tuple[int, Floats]] = ()  # (first row, embeddings that replace tokens)


class _BoundEntry:
    """An entry with input arrays that are allocated once and rewritten for each call."""

    def __init__(self, device: Device, entry: Entry, pools: Sequence[Shared] = ()) -> None:
        self._device, self._function = device, entry.function
        inputs = {t.name: device.allocate(t.shape, t.dtype) for t in entry.inputs}
        self._arguments = device.arguments([shared.view for shared in (*inputs.values(), *pools)])
        self.inputs = {name: shared.array for name, shared in inputs.items()}

    def __call__(self, rows: int) -> Floats:
        [result] = self._device.call(self._function, self._arguments, 1)
        return self._device.read(result, rows)


class LanguageExecutor:
    def __init__(self, device: Device, language: Language, pages: int, slots: int) -> None:
        self.language = language
        self.pools: dict[str, list[NDArray[Any]]] = {"paged": [], "recurrent": []}
        state = []
        for layer in language.layers:
            for tensor in layer.tensors:
                count = pages if layer.storage == "paged" else slots
                pool = device.allocate((count, *tensor.shape), tensor.dtype, (1, *tensor.shape))
                self.pools[layer.storage].append(pool.array)
                state.append(pool)
        self._entries = {
            entry.function: _BoundEntry(device, entry, () if entry is bucket.embed else state)
            for bucket in language.buckets
            for entry in (bucket.embed, bucket.tokens, bucket.embeddings)
        }

    def copy_page(self, source: int, target: int) -> None:
        for pool in self.pools["paged"]:
            pool[target] = pool[source]

    def copy_slot(self, source: int, target: int) -> None:
        for pool in self.pools["recurrent"]:
            pool[target] = pool[source]

    def embed(self, tokens: Sequence[int]) -> Floats:
        entry = self._entries[self._bucket(len(tokens)).embed.function]
        self._set_tokens(entry, tokens)
        return entry(len(tokens))

    def step(self, runs: Sequence[Run]) -> Floats:
        """Returns the logits of the rows that ask, in order."""
        tokens = [token for run in runs for token in run.tokens]
        bucket = self._bucket(len(tokens))
        if any(run.embedded for run in runs):
            entry = self._entries[bucket.embeddings.function]
            self._set_embeddings(entry, tokens, runs)
        else:
            entry = self._entries[bucket.tokens.function]
            self._set_tokens(entry, tokens)
        inputs, first = entry.inputs, 0
        wanted: list[int] = []
        for number, run in enumerate(runs):
            count = len(run.tokens)
            # Kernels check no bounds.
            assert run.start + count <= len(run.pages) * self.language.page_rows
            rows = slice(first, first := first + count)
            inputs["sequence"][rows] = number
            inputs["cache_index"][rows] = range(run.start, run.start + count)
            inputs["position"][rows] = run.positions
            inputs["pages"][number, : len(run.pages)] = run.pages
            inputs["slots"][number] = run.slot
            wanted += range(first - run.wanted, first)
        inputs["wanted_live"][0] = len(wanted)
        inputs["wanted_rows"][: len(wanted)] = wanted
        return entry(len(wanted))

    def _bucket(self, rows: int) -> LanguageBucket:
        return next(bucket for bucket in self.language.buckets if bucket.rows >= rows)

    def _set_tokens(self, entry: _BoundEntry, tokens: Sequence[int]) -> None:
        assert min(tokens) >= 0 and max(tokens) < self.language.vocabulary
        entry.inputs["live"][0] = len(tokens)
        entry.inputs["tokens"][: len(tokens)] = tokens

    def _set_embeddings(self, entry: _BoundEntry, tokens: list[int], runs: Sequence[Run]) -> None:
        text, rows = self.embed(tokens), entry.inputs["embeddings"][: len(tokens)]
        entry.inputs["live"][0] = len(tokens)
        rows[:, : text.shape[1]] = text
        rows[:, text.shape[1] :] = 0  # text has no DeepStack features
        for run in runs:
            for first, embeddings in run.embedded:
                rows[first : first + len(embeddings), : embeddings.shape[1]] = embeddings
            rows = rows[len(run.tokens) :]


class TowerPass:
    """One piece of an image on its way through the tower."""

    def __init__(self, device: Device, vision: Vision, inputs: Mapping[str, NDArray[Any]]) -> None:
        self._device, self._vision = device, vision
        self._rows = len(inputs["patches"])
        self._stages = next(b for b in vision.buckets if b.rows >= self._rows).stages
        self._views: dict[str, Handle] = {}
        for tensor in (tensor for stage in self._stages for tensor in stage.inputs):
            if tensor.name in inputs and tensor.name not in self._views:
                array, self._views[tensor.name] = device.allocate(tensor.shape, tensor.dtype)
                array[: len(inputs[tensor.name])] = inputs[tensor.name]

    def stages(self) -> Iterator[None]:
        """Runs one stage for each item taken."""
        for stage in self._stages:
            arguments = self._device.arguments([self._views[t.name] for t in stage.inputs])
            results = self._device.call(stage.function, arguments, len(stage.outputs))
            self._views.update(zip((t.name for t in stage.outputs), results, strict=True))
            yield

    def features(self) -> Floats:
        rows = self._rows // self._vision.recipe.merge**2
        return np.hstack([self._device.read(self._views[n], rows) for n in self._vision.features])

    def newline(self) -> Floats | None:
        return self._device.read(self._views["newline"]) if "newline" in self._views else None
