"""Sampling's first pass, which spares the host all but a row's best logits."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def rank_blocks(
    live: tensor,
    logits: tensor,
    tokens: tensor,
    best_logits: tensor,
    best_tokens: tensor,
    width: tensor,
    COUNT: constexpr,
    BLOCK: constexpr,
) -> None:
    """Each block's best in falling order, with ties to the first. NaN ranks as infinity."""
    row, block = tl.program_id(0), tl.program_id(1)
    if row >= tl.load(live):
        return
    at, place = tl.arange(0, BLOCK), tl.arange(0, COUNT)
    left = tl.load(logits + row * width + block * BLOCK + at, block * BLOCK + at < width, -1e38)
    left = tl.where(left == left, left, float("inf"))
    best, found = tl.zeros((COUNT,), tl.float32), tl.zeros((COUNT,), tl.int32)
    for number in range(COUNT):
        logit, position = tl.max(left, 0, return_indices=True)
        left = tl.where(at == position, -float("inf"), left)
        best = tl.where(place == number, logit, best)
        found = tl.where(place == number, block * BLOCK + position, found)
    found = tl.minimum(found, width - 1)
    if tokens is not None:
        found = tl.load(tokens + row * width + found)
    place += (row * tl.num_programs(1) + block) * COUNT
    tl.store(best_logits + place, best)
    tl.store(best_tokens + place, found)
