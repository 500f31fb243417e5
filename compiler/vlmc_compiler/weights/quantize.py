"""Rounds groups of weights to integer levels with a shared bf16 scale."""

from typing import NamedTuple

import numpy as np

from vlmc_compiler.weights.formats import GROUP, QUADS, LaneBound, MatrixFormat
from vlmc_compiler.weights.rotation import rotate_weights
from vlmc_graphs.weights import Values

_REACHES = (7, 7.5, 8, 8.5, 9, 9.5)


class Quantized(NamedTuple):
    levels: Values  # [..., GROUP]: whole numbers around 0, as f32
    scales: Values  # [...]


def quantize(groups: Values, format: MatrixFormat) -> Quantized:
    if format.rotated:
        groups = rotate_weights(groups)
    scales = (
        _covering_scales(groups, format.lanes) if format.bits == 8 else _searched_scales(groups)
    )
    return Quantized(_levels(groups, scales, format.zero), scales)


def _levels(groups: Values, scales: Values, zero: int) -> Values:
    levels: Values = groups / scales[..., None]
    return np.clip(np.rint(levels, out=levels), -zero, zero - 1, out=levels)


def _as_bfloat16(scales: Values, rounding: int) -> Values:
    scales = np.copysign(np.maximum(np.abs(scales), np.float32(1e-30)), scales)
    return ((scales.view(np.uint32) + rounding) & 0xFFFF0000).view(np.float32)


def _covering_scales(groups: Values, lanes: LaneBound | None) -> Values:
    """Rounded up, so that nothing clips and no lane's levels are longer than their bound."""
    # As integers, sizes order as the floats do, and NumPy reduces them much faster.
    largest = (groups.view(np.int32) & 0x7FFFFFFF).max(axis=-1).view(np.float32)
    scales = largest / np.float32(127)
    if lanes:
        limit = lanes.before_rounding(lanes.weight_length)
        scales = np.maximum(scales, (_longest_lane(groups, lanes) / limit).astype(np.float32))
    return _as_bfloat16(scales, 0xFFFF)


def _longest_lane(groups: Values, lanes: LaneBound) -> Values:
    """A lane takes two bytes of each quad, from a span of quads."""
    inputs = np.arange(GROUP)
    lane = 2 * (inputs % QUADS // (lanes.products // 2)) + inputs // (2 * QUADS)
    members = np.equal.outer(np.arange(GROUP // lanes.products), lane).astype(np.float64)
    squares = np.square(groups.reshape(-1, GROUP), dtype=np.float64)
    lengths: Values = np.sqrt((members @ squares.T).max(axis=0))
    return lengths.reshape(groups.shape[:-1])


def _searched_scales(groups: Values) -> Values:
    """The least-squares scale over several ways of mapping a group's extreme to about -8."""
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1)[..., 0]
    best, explained = np.zeros_like(extreme), np.zeros_like(extreme)
    for reach in _REACHES:
        levels = _levels(groups, _as_bfloat16(extreme / np.float32(-reach), 0x8000), 8)
        overlap, energy = (np.einsum("...i,...i", levels, other) for other in (groups, levels))
        scale = overlap / np.maximum(energy, 1)
        is_better = scale * overlap > explained
        best[is_better], explained[is_better] = scale[is_better], (scale * overlap)[is_better]
    return _as_bfloat16(best, 0x8000)
