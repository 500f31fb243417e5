"""The logits of some tiles of the vocabulary, which read only those tiles of the head."""

from dataclasses import dataclass

from vlmc_compiler.codegen.emitter import Emitter, Kernel
from vlmc_compiler.cpu.kernels.matmul import MatmulSpec, TileWriter
from vlmc_compiler.weights.formats import TILE


@dataclass(frozen=True)
class ScoreTiles(Kernel):
    """For the first row of x, in the layout `rows_in`. y is [tiles, TILE]."""

    name = "score_tiles"
    spec: MatmulSpec

    def pieces(self, rows: int) -> int:
        return rows

    def emit(self, k: Emitter) -> None:
        count, tiles = k.input("count", "i32").index(0), k.input("tiles", "i32")
        x, writer = k.input("x", self.spec.rows_in.element), TileWriter(k, self.spec, 1)
        out = writer.y
        for item in k.share(count):
            tile = tiles.index(item)
            writer.y = out + (item - tile) * TILE  # it writes a tile at the tile's own columns
            writer.write_tile(x, 0, k.index(1), tile)
