"""A checkpoint's tensor, whatever kind of file it lies in."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from vlmc_compiler.weights.blocks import Blocks
from vlmc_compiler.weights.formats import F32, MatrixFormat
from vlmc_graphs.readers.tensors import Tensors
from vlmc_graphs.weights import Encoding, Values


class Stored(NamedTuple):
    shape: tuple[int, ...]
    load: Callable[[], Values]
    format: MatrixFormat = F32
    levels: Callable[[Values], Blocks] | None = None  # of some rows, if it is quantised


def as_tensors(stored: Mapping[str, Stored]) -> Tensors:
    return Tensors(
        {name: tensor.shape for name, tensor in stored.items()},
        lambda name: stored[name].load(),
        {name: Encoding(tensor.format, tensor.levels) for name, tensor in stored.items()},
    )
