"""Runs the decoder's steps over the pools of cache pages and state slots."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmc.arrays import Floats, Ints
from vlmc.artifact.manifest import Entry, Language, LanguageBucket
from vlmc.backend.device import Device

Inputs = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class SequenceInput:
    """Consecutive rows of one sequence in a step."""

    tokens: Sequence[int]
    start: int  # the cache index of the first row
    positions: Ints  # [rows, 3]
    pages: Sequence[int]
    slot: int
    wanted: int = 1  # how many of the last rows ask for logits
    embedded: Sequence[tuple[int, Floats]] = ()  # (first row, embeddings that replace tokens)
    draft_slots: Sequence[int] = ()  # for the state after each of the last rows


@dataclass(frozen=True)
class SavedState:
    """What a sequence holds after some rows, with one array for each pool."""

    rows: int
    paged: list[NDArray[Any]]
    recurrent: list[NDArray[Any]]


class _BoundEntry:
    """An entry with input buffers that are allocated once and rewritten for each call."""

    def __init__(self, device: Device[Any], entry: Entry, pools: Sequence[Any] = ()) -> None:
        self._device = device
        self.shapes = {tensor.name: tensor.shape for tensor in entry.inputs}
        self._inputs = {tensor.name: device.allocate(tensor) for tensor in entry.inputs}
        self._call = device.bind(entry.function, [*self._inputs.values(), *pools], entry.outputs)

    def __call__(self, inputs: Inputs, *result_rows: int) -> list[Floats]:
        """Inputs that the entry does not take are passed over."""
        for name in inputs.keys() & self._inputs.keys():
            self._device.write(self._inputs[name], inputs[name])
        results = zip(self._call(), result_rows, strict=True)
        return [self._device.read(result, stop=rows) for result, rows in results]


class LanguageExecutor:
    def __init__(self, device: Device[Any], language: Language, pages: int, slots: int) -> None:
        self.device, self.language = device, language
        self.pools: dict[str, list[Any]] = {"paged": [], "recurrent": []}  # rings are slots too
        state = []
        for layer in language.layers:
            kind, count = ("paged", pages) if layer.storage == "paged" else ("recurrent", slots)
            for tensor in layer.tensors:
                state.append(device.allocate_pool(tensor, count))
                self.pools[kind].append(state[-1])
        self._entries = {}
        for bucket in language.buckets:
            self._entries[bucket.embed.function] = _BoundEntry(device, bucket.embed)
            for step in (bucket.tokens, bucket.embeddings):
                self._entries[step.function] = _BoundEntry(device, step, state)
        if language.draft_head:
            self._draft = _BoundEntry(device, language.draft_head.entry, self.pools["paged"][-2:])

    def copy_page(self, source: int, target: int) -> None:
        for pool in self.pools["paged"]:
            self.device.copy(pool, source, target)

    def copy_slot(self, source: int, target: int) -> None:
        for pool in self.pools["recurrent"]:
            self.device.copy(pool, source, target)

    def save(self, rows: int, pages: Sequence[int], slot: int) -> SavedState:
        read, used = self.device.read, pages[: -(-rows // self.language.page_rows)]
        paged = [
            np.concatenate([read(pool, page, page + 1) for page in used])
            for pool in self.pools["paged"]
        ]
        recurrent = [read(pool, slot, slot + 1) for pool in self.pools["recurrent"]]
        return SavedState(rows, paged, recurrent)

    def restore(self, state: SavedState, pages: Sequence[int], slot: int) -> None:
        for pool, saved in zip(self.pools["paged"], state.paged, strict=True):
            for page, values in zip(pages, saved, strict=False):
                self.device.write(pool, values[None], page)
        for pool, saved in zip(self.pools["recurrent"], state.recurrent, strict=True):
            self.device.write(pool, saved, slot)

    def embed(self, tokens: Sequence[int]) -> Floats:
        entry = self._entries[self._bucket(len(tokens)).embed.function]
        return entry(self._token_inputs(tokens), len(tokens))[0]

    def step(self, batch: Sequence[SequenceInput]) -> Floats:
        """Returns the logits of the rows that ask, in order."""
        tokens = [token for sequence in batch for token in sequence.tokens]
        bucket = self._bucket(len(tokens))
        if any(sequence.embedded for sequence in batch):
            entry = self._entries[bucket.embeddings.function]
            inputs = self._embedding_inputs(tokens, batch, entry.shapes["embeddings"][1])
        else:
            entry = self._entries[bucket.tokens.function]
            inputs = self._token_inputs(tokens)
        layout = self._layout_inputs(batch, entry.shapes["pages"][1])
        return entry({**inputs, **layout}, len(layout["wanted_rows"]))[0]

    def last_hidden(self, slot: int) -> Floats:
        """The decoder's output for a sequence's last row, which a draft head keeps."""
        return self.device.read(self.pools["recurrent"][-1], slot, slot + 1)

    def guess(self, row: SequenceInput, hidden: Floats, tiles: Ints) -> tuple[Floats, Floats]:
        """The draft head's logits for these tiles of tokens, and its own output."""
        layout = self._layout_inputs([row], self._draft.shapes["pages"][1])
        chosen = {"hidden": hidden, "tiles": tiles, "tiles_live": np.array([len(tiles)])}
        inputs = {**self._token_inputs(row.tokens), **layout, **chosen}
        logits, hidden = self._draft(inputs, len(tiles), 1)
        return logits, hidden

    def _bucket(self, rows: int) -> LanguageBucket:
        return next(bucket for bucket in self.language.buckets if bucket.rows >= rows)

    def _token_inputs(self, tokens: Sequence[int]) -> Inputs:
        assert min(tokens) >= 0 and max(tokens) < self.language.vocabulary
        return {"live": np.array([len(tokens)]), "tokens": np.array(tokens)}

    def _embedding_inputs(
        self, tokens: Sequence[int], batch: Sequence[SequenceInput], width: int
    ) -> Inputs:
        text = self.embed(tokens)
        rows = np.zeros((len(tokens), width), np.float32)  # text has no DeepStack features
        rows[:, : text.shape[1]] = text
        first = 0
        for sequence in batch:
            for offset, embeddings in sequence.embedded:
                start = first + offset
                rows[start : start + len(embeddings), : embeddings.shape[1]] = embeddings
            first += len(sequence.tokens)
        return {"live": np.array([len(tokens)]), "embeddings": rows}

    def _layout_inputs(self, batch: Sequence[SequenceInput], table_width: int) -> Inputs:
        """Each row's sequence and place, each sequence's state, and the rows that want logits."""
        owners: list[int] = []
        cache_indices: list[int] = []
        slots: list[int] = []
        wanted: list[int] = []
        pages = np.zeros((len(batch), table_width), np.int32)
        for number, sequence in enumerate(batch):
            stop = sequence.start + len(sequence.tokens)
            assert stop <= len(sequence.pages) * self.language.page_rows  # kernels check no bounds
            owners += [number] * len(sequence.tokens)
            cache_indices += range(sequence.start, stop)
            slots += [sequence.slot] * (len(sequence.tokens) - len(sequence.draft_slots))
            slots += sequence.draft_slots
            wanted += range(len(owners) - sequence.wanted, len(owners))
            pages[number, : len(sequence.pages)] = sequence.pages
        return {
            "sequence": np.array(owners),
            "cache_index": np.array(cache_indices),
            "position": np.concatenate([sequence.positions for sequence in batch]),
            "pages": pages,
            "slots": np.array([sequence.slot for sequence in batch]),  # format 1's
            "row_slots": np.array(slots),
            "wanted_live": np.array([len(wanted)]),
            "wanted_rows": np.array(wanted),
        }
