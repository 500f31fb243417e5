"""Decides which rows each step computes. It handles page and slot numbers, never tensors."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Protocol

import numpy as np

from vlmc.engine.prefix_cache import Allocator, Prefix, PrefixCache


class Storage(Protocol):
    def copy_page(self, source: int, target: int) -> None: ...

    def copy_slot(self, source: int, target: int) -> None: ...


@dataclass(frozen=True)
class Capacity:
    pages: int
    page_rows: int
    sequences: int
    step_rows: int
    prefixes: int
    recurrent: bool

    @property
    def draft_slot(self) -> int:
        """The one slot that is never allocated: it keeps the state from before a draft."""
        return self.sequences + self.prefixes

    @property
    def slots(self) -> int:
        return self.draft_slot + 1


@dataclass(eq=False)
class SequenceState:
    """A sequence's place in the cache."""

    row_ids: list[int]  # a token, or an image's hash, for each row, generated rows included
    resume_points: Sequence[int] = ()  # where recurrent state is worth a snapshot
    blocked: bool = False  # its images are still being encoded
    computed: int = 0
    reused: int | None = None  # rows that came from the prefix cache when it was first admitted
    pages: list[int] = field(default_factory=list)
    slot: int = -1

    @property
    def pending(self) -> int:
        return len(self.row_ids) - self.computed


@dataclass(frozen=True)
class Chunk:
    sequence: SequenceState
    start: int
    stop: int

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.sequence.row_ids)


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence waits its turn again."""

    def __init__(self, capacity: Capacity, storage: Storage) -> None:
        self.capacity, self._storage = capacity, storage
        self.pages, self.slots = Allocator(capacity.pages), Allocator(capacity.draft_slot)
        self.prefixes = PrefixCache(self.pages, self.slots, capacity.prefixes)
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []

    def add(self, sequence: SequenceState) -> None:
        assert self._pages_for(len(sequence.row_ids)) <= self.capacity.pages
        self.waiting.append(sequence)

    def admit(self) -> None:
        while self.waiting and len(self.running) < self.capacity.sequences:
            if not self._start(self.waiting[0]):
                return
            self.running.append(self.waiting.popleft())

    def plan(self) -> list[Chunk]:
        """A row for every decoding sequence, and prefill in the room that is left."""
        for sequence in list(self.running):
            self._grow(sequence)
        ready = [sequence for sequence in self.running if not sequence.blocked]
        chunks = [Chunk(t, t.computed, t.computed + 1) for t in ready if t.pending == 1]
        # Streams that are flowing should not wait for a full chunk.
        room = max(1, self.capacity.step_rows // (4 if chunks else 1))
        room = min(room, self.capacity.step_rows - len(chunks))
        for sequence in ready:
            if sequence.pending > 1 and room:
                # Equal chunks, since a few rows left over would wait on all the weights again.
                rows = self._next_pause(sequence) - sequence.computed
                stop = sequence.computed + ceil(rows / ceil(rows / room))
                chunks.append(Chunk(sequence, sequence.computed, stop))
                room -= stop - sequence.computed
        return chunks

    def commit(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        sequence.computed = chunk.stop
        if self.capacity.recurrent:
            if chunk.stop in sequence.resume_points:
                self._remember(sequence)
        elif chunk.is_last and chunk.stop - chunk.start > 1:
            self._remember(sequence)

    def begin_draft(self, sequence: SequenceState, rows: int) -> int:
        """How many of `rows` guesses fit after the pending row. They preempt nobody."""
        needed = self._pages_for(len(sequence.row_ids) + rows)
        while len(sequence.pages) < needed and (self.pages.available or self.prefixes.evict()):
            if self.pages.available:
                sequence.pages.append(self.pages.take())
        rows = min(rows, len(sequence.pages) * self.capacity.page_rows - len(sequence.row_ids))
        if rows and self.capacity.recurrent:
            self._storage.copy_slot(sequence.slot, self.capacity.draft_slot)
        return rows

    def end_draft(self, sequence: SequenceState, rows: int, accepted: int) -> None:
        """After `commit`. Recurrent state that took in a wrong guess goes back to before it."""
        if self.capacity.recurrent and accepted < rows:
            self._storage.copy_slot(self.capacity.draft_slot, sequence.slot)
            sequence.computed -= 1
        else:
            sequence.computed += accepted

    def remove(self, sequence: SequenceState, remember: bool = False) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:
            if remember:
                self._remember(sequence)
            self._release(sequence)

    def restart(self, sequence: SequenceState) -> None:
        """Give up a sequence's state. It is computed again later, to the same values."""
        if sequence in self.running:
            self._release(sequence)
            self.waiting.appendleft(sequence)

    def _start(self, sequence: SequenceState) -> bool:
        reusable = np.array(sequence.row_ids[:-1], np.int64)  # the last row must give logits
        while True:
            prefix, rows = self.prefixes.match(reusable)
            whole = rows // self.capacity.page_rows
            needed = self._pages_for(len(sequence.row_ids)) - whole
            if needed <= self.pages.available:
                break
            if not self.prefixes.evict():
                return False
        sequence.pages = [self.pages.share(page) for page in prefix.pages[:whole]] if prefix else []
        sequence.pages += [self.pages.take() for _ in range(needed)]
        sequence.slot, sequence.computed = self.slots.take(), rows
        if prefix and rows % self.capacity.page_rows:
            self._storage.copy_page(prefix.pages[whole], sequence.pages[whole])
        if prefix and prefix.slot is not None:
            self._storage.copy_slot(prefix.slot, sequence.slot)
        if sequence.reused is None:
            sequence.reused = rows
        return True

    def _grow(self, sequence: SequenceState) -> None:
        while sequence in self.running and len(sequence.pages) < self._pages_for(
            len(sequence.row_ids)
        ):
            if self.pages.available:
                sequence.pages.append(self.pages.take())
            elif not self.prefixes.evict():
                self.restart(self.running[-1])

    def _next_pause(self, sequence: SequenceState) -> int:
        points = sequence.resume_points if self.capacity.recurrent else ()
        return min(
            [len(sequence.row_ids), *(point for point in points if point > sequence.computed)]
        )

    def _remember(self, sequence: SequenceState) -> None:
        row_ids = np.array(sequence.row_ids[: sequence.computed], np.int64)
        if self.prefixes.match(row_ids)[1] == len(row_ids) or not self.prefixes.make_room():
            return
        slot = None
        if self.capacity.recurrent:
            slot = self.slots.take()
            self._storage.copy_slot(sequence.slot, slot)
        pages = tuple(
            self.pages.share(page) for page in sequence.pages[: self._pages_for(len(row_ids))]
        )
        self.prefixes.add(Prefix(row_ids, pages, slot))

    def _release(self, sequence: SequenceState) -> None:
        self.running.remove(sequence)
        for page in reversed(sequence.pages):
            self.pages.release(page)
        self.slots.release(sequence.slot)
        sequence.pages, sequence.slot, sequence.computed = [], -1, 0

    def _pages_for(self, rows: int) -> int:
        return -(-rows // self.capacity.page_rows)
