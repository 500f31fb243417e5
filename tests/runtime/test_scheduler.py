"""Seeded property tests with no model: pages and slots hold the keys that were written to them."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from support.fuzzing import SEEDED
from vlmc.cache import Allocator
from vlmc.scheduler import Capacity, Scheduler, Track

ROWS = 4


@SEEDED
@given(st.lists(st.tuples(st.sampled_from(["take", "share", "release"]), st.integers(0, 99))))
def test_a_number_is_free_exactly_when_nobody_holds_it(actions):
    allocator, held = Allocator(5), []
    for action, pick in actions:
        if action == "take" and allocator.available:
            number = allocator.take()
            assert number not in held
            held.append(number)
        elif action == "share" and held:
            held.append(allocator.share(held[pick % len(held)]))
        elif action == "release" and held:
            allocator.release(held.pop(pick % len(held)))
        assert allocator.available == 5 - len(set(held))


class Simulation:
    def __init__(self, capacity):
        self.capacity, self.scheduler = capacity, Scheduler(capacity, self)
        self.pages = [[None] * ROWS for _ in range(capacity.pages)]
        self.slots = [None] * capacity.slots
        self.remaining, self.finished = {}, 0

    def copy_page(self, source, target):
        self.pages[target] = list(self.pages[source])

    def copy_slot(self, source, target):
        self.slots[target] = self.slots[source]

    def step(self):
        scheduler = self.scheduler
        scheduler.admit()
        chunks = scheduler.plan()
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= self.capacity.step_rows
        assert len({chunk.track for chunk in chunks}) == len(chunks) <= self.capacity.sequences
        decoding = {t for t in scheduler.running if t.pending == 1 and not t.blocked}
        assert decoding <= {chunk.track for chunk in chunks}
        for chunk in chunks:
            self.compute(chunk)
        for chunk in chunks:
            track = chunk.track
            scheduler.commit(chunk)
            if chunk.is_last:
                track.keys.append(sum(track.keys) % 2)
                self.remaining[track] -= 1
                if not self.remaining[track]:
                    scheduler.remove(track, remember=True)
                    del self.remaining[track]
        assert max(Counter(t.slot for t in scheduler.running).values(), default=1) == 1

    def compute(self, chunk):
        track = chunk.track
        assert not track.blocked and chunk.start < chunk.stop
        for row in range(chunk.start, chunk.stop):
            self.pages[track.pages[row // ROWS]][row % ROWS] = track.keys[: row + 1]
        for row in range(chunk.stop):
            assert self.pages[track.pages[row // ROWS]][row % ROWS] == track.keys[: row + 1]
        if self.capacity.recurrent:
            assert chunk.start == 0 or self.slots[track.slot] == track.keys[: chunk.start]
            self.slots[track.slot] = track.keys[: chunk.stop]


CAPACITIES = st.builds(
    Capacity,
    pages=st.integers(6, 14),
    page_rows=st.just(ROWS),
    sequences=st.integers(1, 4),
    step_rows=st.integers(4, 12),
    prefixes=st.integers(0, 4),
    recurrent=st.booleans(),
)
PROMPTS = st.tuples(
    st.builds(
        lambda n, rest: [0] * n + rest, st.integers(1, 10), st.lists(st.integers(0, 1), max_size=5)
    ),
    st.integers(1, 9),
    st.lists(st.integers(1, 14), max_size=2),
)
ACTIONS = st.one_of(
    st.tuples(st.just("add"), PROMPTS),
    st.tuples(st.just("step"), st.integers(1, 6)),
    st.tuples(st.sampled_from(["cancel", "block", "restart"]), st.integers(0, 99)),
)


@SEEDED
@given(CAPACITIES, st.lists(ACTIONS, min_size=10, max_size=60))
def test_no_request_is_lost_or_reads_anothers_state(capacity, actions):
    run = Simulation(capacity)
    scheduler = run.scheduler
    for action, value in actions:
        if action == "add":
            track = Track(list(value[0]), value[2])
            run.remaining[track] = value[1]
            scheduler.add(track)
        elif action == "step":
            for _ in range(value):
                run.step()
        elif run.remaining:
            track = list(run.remaining)[value % len(run.remaining)]
            if action == "cancel":
                scheduler.remove(track)
                del run.remaining[track]
            elif action == "restart":
                scheduler.restart(track)
            else:
                track.blocked = not track.blocked
    for track in run.remaining:
        track.blocked = False
    for _ in range(40 * len(run.remaining)):
        run.step()
    assert not run.remaining and not scheduler.running and not scheduler.waiting
    while scheduler.prefixes.evict():
        pass
    assert scheduler.pages.available == capacity.pages
    assert scheduler.slots.available == scheduler.slots.count
