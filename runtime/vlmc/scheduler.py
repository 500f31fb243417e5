"""Decides which rows each step computes. It handles page and slot numbers, never tensors."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Protocol

import numpy as np

from vlmc.cache import Allocator, Prefix, PrefixCache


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
class Track:
    """A sequence's place in the cache."""

    keys: list[int]  # one for each row, generated rows included
    resume_points: Sequence[int] = ()  # where recurrent state is worth a snapshot
    blocked: bool = False  # its images are still being encoded
    computed: int = 0
    reused: int | None = None  # rows that came from the prefix cache when it was first admitted
    pages: list[int] = field(default_factory=list)
    slot: int = -1

    @property
    def pending(self) -> int:
        return len(self.keys) - self.computed


@dataclass(frozen=True)
class Chunk:
    track: Track
    start: int
    stop: int

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.track.keys)


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence waits its turn again."""

    def __init__(self, capacity: Capacity, storage: Storage) -> None:
        self.capacity, self._storage = capacity, storage
        self.pages, self.slots = Allocator(capacity.pages), Allocator(capacity.draft_slot)
        self.prefixes = PrefixCache(self.pages, self.slots, capacity.prefixes)
        self.waiting: deque[Track] = deque()
        self.running: list[Track] = []

    def add(self, track: Track) -> None:
        assert self._pages_for(len(track.keys)) <= self.capacity.pages
        self.waiting.append(track)

    def admit(self) -> None:
        while self.waiting and len(self.running) < self.capacity.sequences:
            if not self._start(self.waiting[0]):
                return
            self.running.append(self.waiting.popleft())

    def plan(self) -> list[Chunk]:
        """A row for every decoding sequence, and prefill in the room that is left."""
        for track in list(self.running):
            self._grow(track)
        ready = [track for track in self.running if not track.blocked]
        chunks = [Chunk(t, t.computed, t.computed + 1) for t in ready if t.pending == 1]
        # Streams that are flowing should not wait for a full chunk.
        room = max(1, self.capacity.step_rows // (4 if chunks else 1))
        room = min(room, self.capacity.step_rows - len(chunks))
        for track in ready:
            if track.pending > 1 and room:
                # Equal chunks, since a few rows left over would wait on all the weights again.
                rows = self._next_pause(track) - track.computed
                stop = track.computed + ceil(rows / ceil(rows / room))
                chunks.append(Chunk(track, track.computed, stop))
                room -= stop - track.computed
        return chunks

    def commit(self, chunk: Chunk) -> None:
        track = chunk.track
        track.computed = chunk.stop
        if self.capacity.recurrent:
            if chunk.stop in track.resume_points:
                self._remember(track)
        elif chunk.is_last and chunk.stop - chunk.start > 1:
            self._remember(track)

    def begin_draft(self, track: Track, rows: int) -> int:
        """How many of `rows` guesses fit after the pending row. They preempt nobody."""
        needed = self._pages_for(len(track.keys) + rows)
        while len(track.pages) < needed and (self.pages.available or self.prefixes.evict()):
            if self.pages.available:
                track.pages.append(self.pages.take())
        rows = min(rows, len(track.pages) * self.capacity.page_rows - len(track.keys))
        if rows and self.capacity.recurrent:
            self._storage.copy_slot(track.slot, self.capacity.draft_slot)
        return rows

    def end_draft(self, track: Track, rows: int, accepted: int) -> None:
        """After `commit`. Recurrent state that took in a wrong guess goes back to before it."""
        if self.capacity.recurrent and accepted < rows:
            self._storage.copy_slot(self.capacity.draft_slot, track.slot)
            track.computed -= 1
        else:
            track.computed += accepted

    def remove(self, track: Track, remember: bool = False) -> None:
        if track in self.waiting:
            self.waiting.remove(track)
        elif track in self.running:
            if remember:
                self._remember(track)
            self._release(track)

    def restart(self, track: Track) -> None:
        """Give up a sequence's state. It is computed again later, to the same values."""
        if track in self.running:
            self._release(track)
            self.waiting.appendleft(track)

    def _start(self, track: Track) -> bool:
        reusable = np.array(track.keys[:-1], np.int64)  # the last row must give logits
        while True:
            prefix, rows = self.prefixes.match(reusable)
            whole = rows // self.capacity.page_rows
            needed = self._pages_for(len(track.keys)) - whole
            if needed <= self.pages.available:
                break
            if not self.prefixes.evict():
                return False
        track.pages = [self.pages.share(page) for page in prefix.pages[:whole]] if prefix else []
        track.pages += [self.pages.take() for _ in range(needed)]
        track.slot, track.computed = self.slots.take(), rows
        if prefix and rows % self.capacity.page_rows:
            self._storage.copy_page(prefix.pages[whole], track.pages[whole])
        if prefix and prefix.slot is not None:
            self._storage.copy_slot(prefix.slot, track.slot)
        if track.reused is None:
            track.reused = rows
        return True

    def _grow(self, track: Track) -> None:
        while track in self.running and len(track.pages) < self._pages_for(len(track.keys)):
            if self.pages.available:
                track.pages.append(self.pages.take())
            elif not self.prefixes.evict():
                self.restart(self.running[-1])

    def _next_pause(self, track: Track) -> int:
        points = track.resume_points if self.capacity.recurrent else ()
        return min([len(track.keys), *(point for point in points if point > track.computed)])

    def _remember(self, track: Track) -> None:
        keys = np.array(track.keys[: track.computed], np.int64)
        if self.prefixes.match(keys)[1] == len(keys) or not self.prefixes.make_room():
            return
        slot = None
        if self.capacity.recurrent:
            self._storage.copy_slot(track.slot, slot := self.slots.take())
        pages = tuple(self.pages.share(page) for page in track.pages[: self._pages_for(len(keys))])
        self.prefixes.add(Prefix(keys, pages, slot))

    def _release(self, track: Track) -> None:
        self.running.remove(track)
        for page in reversed(track.pages):
            self.pages.release(page)
        self.slots.release(track.slot)
        track.pages, track.slot, track.computed = [], -1, 0

    def _pages_for(self, rows: int) -> int:
        return -(-rows // self.capacity.page_rows)
