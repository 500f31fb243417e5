"""Seeded property tests with no model: pages and slots hold the ids that were written to them."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from support.fuzzing import SEEDED
from vlmc.engine.prefix_cache import Allocator
from vlmc.engine.scheduler import Capacity, Chunk, Scheduler, SequenceState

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
        self.remaining = {}

    def copy_page(self, source, target):
        self.pages[target] = list(self.pages[source])

    def copy_slot(self, source, target):
        self.slots[target] = self.slots[source]

    def step(self, draft_rows=0, right_rows=0):
        scheduler = self.scheduler
        scheduler.admit()
        chunks = scheduler.plan()
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= self.capacity.step_rows
        assert len({chunk.sequence for chunk in chunks}) == len(chunks) <= self.capacity.sequences
        decoding = {t for t in scheduler.running if t.pending == 1 and not t.blocked}
        assert decoding <= {chunk.sequence for chunk in chunks}
        if draft_rows and len(chunks) == 1 and chunks[0].sequence in decoding:
            self.draft(chunks[0], draft_rows, right_rows)
            return
        for chunk in chunks:
            self.compute(chunk, chunk.sequence.row_ids)
        for chunk in chunks:
            sequence = chunk.sequence
            scheduler.commit(chunk)
            if chunk.is_last:
                sequence.row_ids.append(sum(sequence.row_ids) % 2)
                self.count(sequence, 1)
        assert max(Counter(t.slot for t in scheduler.running).values(), default=1) == 1

    def draft(self, chunk, rows, right_rows):
        """A lone decode step with guesses after it, of which the first `right_rows` are right."""
        sequence = chunk.sequence
        rows = self.scheduler.begin_draft(sequence, min(rows, self.remaining[sequence] - 1))
        accepted, guessed = min(rows, right_rows), list(sequence.row_ids)
        for row in range(rows):
            guessed.append(sum(guessed) % 2 if row < accepted else 7)
        self.compute(Chunk(sequence, chunk.start, chunk.stop + rows), guessed)
        self.scheduler.commit(chunk)
        for _ in range(accepted + 1):
            sequence.row_ids.append(sum(sequence.row_ids) % 2)
        if rows:
            self.scheduler.end_draft(sequence, rows, accepted)
        self.count(sequence, accepted + 1)

    def count(self, sequence, tokens):
        self.remaining[sequence] -= tokens
        if not self.remaining[sequence]:
            self.scheduler.remove(sequence, remember=True)
            del self.remaining[sequence]

    def compute(self, chunk, row_ids):
        sequence = chunk.sequence
        assert not sequence.blocked and chunk.start < chunk.stop
        for row in range(chunk.start, chunk.stop):
            self.pages[sequence.pages[row // ROWS]][row % ROWS] = row_ids[: row + 1]
        for row in range(chunk.stop):
            assert self.pages[sequence.pages[row // ROWS]][row % ROWS] == row_ids[: row + 1]
        if self.capacity.recurrent:
            assert chunk.start == 0 or self.slots[sequence.slot] == row_ids[: chunk.start]
            self.slots[sequence.slot] = row_ids[: chunk.stop]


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
    st.tuples(st.just("draft"), st.tuples(st.integers(1, 7), st.integers(0, 7))),
    st.tuples(st.sampled_from(["cancel", "block", "restart"]), st.integers(0, 99)),
)


@SEEDED
@given(CAPACITIES, st.lists(ACTIONS, min_size=10, max_size=60))
def test_no_request_is_lost_or_reads_anothers_state(capacity, actions):
    run = Simulation(capacity)
    scheduler = run.scheduler
    for action, value in actions:
        if action == "add":
            sequence = SequenceState(list(value[0]), value[2])
            run.remaining[sequence] = value[1]
            scheduler.add(sequence)
        elif action == "step":
            for _ in range(value):
                run.step()
        elif action == "draft":
            for _ in range(3):
                run.step(*value)
        elif run.remaining:
            sequence = list(run.remaining)[value % len(run.remaining)]
            if action == "cancel":
                scheduler.remove(sequence)
                del run.remaining[sequence]
            elif action == "restart":
                scheduler.restart(sequence)
            else:
                sequence.blocked = not sequence.blocked
    for sequence in run.remaining:
        sequence.blocked = False
    for _ in range(40 * len(run.remaining)):
        run.step()
    assert not run.remaining and not scheduler.running and not scheduler.waiting
    while scheduler.prefixes.evict():
        pass
    assert scheduler.pages.available == capacity.pages
    assert scheduler.slots.available == scheduler.slots.count
