"""Token lookup in a packed matrix, so that a tied table is stored once."""

from dataclasses import dataclass

from vlmc_compiler.codegen.emitter import Emitter, Kernel
from vlmc_compiler.weights.formats import GROUP, SCALE_WORDS, TILE, MatrixLayout


@dataclass(frozen=True)
class Embed(Kernel):
    """Row i of y is the table's row tokens[i]."""

    name = "embed"
    table: MatrixLayout

    @property
    def groups_per_worker(self) -> int:
        return 1

    def emit(self, k: Emitter) -> None:
        table = self.table
        live, tokens = k.input("live", "i32"), k.input("tokens", "i32")
        words, out = k.input("table", table.element), k.output("y")
        for row in k.share(live.index(0)):
            token = tokens.index(row)
            panel, column = words + token // TILE * table.panel_words, token % TILE
            for i in k.range(0, table.inputs):
                if table.bits == 32:
                    out[row * table.inputs + i] = panel[i * TILE + column]
                    continue
                group = panel + i // GROUP * table.group_words
                scale = (group[column // 2] >> (column % 2 * 16).to("i32")) << 16
                span = GROUP * table.bits // 8  # the inputs that lie in different bytes
                quad = group[SCALE_WORDS + i % span // 4 * TILE + column]
                shift = (i % 4 * 8 + i % GROUP // span * 4).to("i32")
                weight = ((quad >> shift) & ((1 << table.bits) - 1)) - table.zero
                out[row * table.inputs + i] = weight.to("f32") * scale.bits_as("f32")
