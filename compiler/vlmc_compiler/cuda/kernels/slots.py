"""Walks a sequence's rows, and keeps state in their slots."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from vlmc_graphs import batch

STEP_ROWS = constexpr(batch.STEP_ROWS)


@triton.jit
def rows_of(live: tensor, sequence: tensor, number: tensor) -> tuple[tensor, tensor]:
    """Where a sequence's rows start and stop."""
    row = tl.arange(0, STEP_ROWS)
    owner = tl.load(sequence + row, row < tl.load(live), STEP_ROWS)
    return tl.sum((owner < number).to(tl.int32)), tl.sum((owner <= number).to(tl.int32))


@triton.jit
def ends_slot(slots: tensor, row: tensor, stop: tensor) -> tensor:
    """Whether the state after this row is the one that stays in its slot."""
    return tl.load(slots + row) != tl.load(slots + row + 1, row + 1 < stop, -1)


@triton.jit
def previous_rows(
    live: tensor,
    sequence: tensor,
    cache_index: tensor,
    slots: tensor,
    x: tensor,
    last: tensor,
    y: tensor,
    width: tensor,
    BLOCK: constexpr,
) -> None:
    first, stop = rows_of(live, sequence, tl.program_id(1))
    if first == stop:
        return
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, continues = at < width, tl.load(cache_index + first) > 0
    earlier = tl.load(last + tl.load(slots + first) * width + at, inside & continues, 0)
    for row in range(first, stop):
        tl.store(y + row * width + at, earlier, inside)
        earlier = tl.load(x + row * width + at, inside, 0)
        is_kept = ends_slot(slots, row, stop)
        tl.store(last + tl.load(slots + row) * width + at, earlier, inside & is_kept)
