"""Reads weights as `PanelFormat` lays them out."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from vlmc_compiler.cuda import formats

GROUP, TILE, STEP = map(constexpr, (formats.GROUP, formats.TILE, formats.STEP))


@triton.jit
def load_group(
    weights: tensor,
    steps: tensor,
    lines: tensor,
    HALF: constexpr,
    FORMAT: constexpr,
    TYPE: constexpr,
) -> tensor:
    """[lines, GROUP] weights from one half of a step. `steps` has each line's, in words."""
    at = tl.arange(0, GROUP)[None, :]
    line = lines if FORMAT.bits == 4 else HALF * TILE + lines
    if FORMAT.element == "f32":
        values = _elements(weights, steps, line, tl.float32)
    elif FORMAT.element == "f16":
        values = _elements(weights, steps, line, tl.float16).to(TYPE)
    elif FORMAT.element == "bf16":
        values = _elements(weights, steps, line, tl.bfloat16).to(TYPE)
    else:
        levels = _elements(weights, steps, line, tl.int8)
        if FORMAT.bits == 4:
            levels = (levels if HALF else levels << 4) >> 4
        factors = weights + steps + FORMAT.level_words + lines
        values = levels.to(TYPE) * _factors(factors, at, HALF, FORMAT, TYPE)
        if FORMAT.has_minimum:
            values += _factors(factors + FORMAT.blocks * TILE, at, HALF, FORMAT, TYPE)
    return values


@triton.jit
def _elements(weights: tensor, steps: tensor, line: tensor, TYPE: constexpr) -> tensor:
    starts = steps * (32 // TYPE.primitive_bitwidth) + line * GROUP
    return tl.load(weights.to(tl.pointer_type(TYPE)) + starts[:, None] + tl.arange(0, GROUP))


@triton.jit
def _factors(
    words: tensor, at: tensor, HALF: constexpr, FORMAT: constexpr, TYPE: constexpr
) -> tensor:
    """Each weight's scale, or its minimum."""
    factors = _half_of(tl.load(words), HALF, TYPE)[:, None]
    for block in tl.static_range(1, constexpr(FORMAT.blocks)):
        own = _half_of(tl.load(words + block * TILE), HALF, TYPE)[:, None]
        factors = tl.where(at >= block * FORMAT.block, own, factors)
    return factors


@triton.jit
def _half_of(words: tensor, HALF: constexpr, TYPE: constexpr) -> tensor:
    return (words >> 16 * HALF).to(tl.int16).to(tl.bfloat16, bitcast=True).to(TYPE)
