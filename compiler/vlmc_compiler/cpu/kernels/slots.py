"""Where each row's recurrent state is read and written, and the simplest kernel that has any."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vlmc_compiler.codegen.emitter import Emitter, Kernel
from vlmc_compiler.codegen.values import Value


class Place(NamedTuple):
    source: Value  # the slot that has the state before a row
    target: Value
    fresh: Value  # the row starts its sequence, so the source holds nothing of its own


class Slots:
    """Declares the bindings that place each row, and walks the live rows in order."""

    def __init__(self, k: Emitter) -> None:
        self.k = k
        self.live, self.sequence, self.index, self.slots = (
            k.input(name, "i32") for name in ("live", "sequence", "cache_index", "slots")
        )

    def rows(self) -> Iterator[tuple[Value, Place]]:
        for row in self.k.range(0, self.live.index(0)):
            yield row, self.place(row)

    def share(self, pieces: int) -> Iterator[tuple[Value, Value, Value]]:
        """This workgroup's (first row, end row, piece), if each sequence has `pieces` pieces."""
        k, live = self.k, self.live.index(0)
        sequences = self.sequence.index((live - 1).max(0)) + 1
        low, high = k.share_bounds(sequences * pieces)
        for start, stop in k.runs(self.sequence.index, k.index(0), live):
            first = self.sequence.index(start) * pieces
            for piece in k.range((low - first).max(0), (high - first).min(pieces)):
                yield start, stop, piece

    def place(self, row: Value) -> Place:
        earlier = (row - 1).max(0)
        continues = self.sequence[earlier].equals(self.sequence[row])
        source = self.slots.index(continues.select(earlier, row))
        return Place(source, self.slots.index(row), self.index[row].equals(0))


@dataclass(frozen=True)
class PreviousRows(Kernel):
    """Row i of y is the one before row i in its sequence. A slot of `last` holds one row."""

    name = "previous_rows"
    width: int

    def pieces(self, rows: int) -> int:
        return 1

    def emit(self, k: Emitter) -> None:
        slots, x, last, out = Slots(k), k.input("x"), k.inout("last"), k.output("y")
        for row, place in slots.rows():
            for at, count in k.chunks(self.width):
                earlier = last.load(place.source * self.width + at, count)
                out.store(row * self.width + at, place.fresh.select(0, earlier), count)
                own = x.load(row * self.width + at, count)
                last.store(place.target * self.width + at, own, count)
