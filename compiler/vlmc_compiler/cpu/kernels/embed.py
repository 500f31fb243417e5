"""Token lookup in a packed matrix, so that a tied table is stored once."""

from dataclasses import dataclass

from vlmc_compiler.codegen.emitter import Buffer, Emitter, Kernel
from vlmc_compiler.codegen.values import Value
from vlmc_compiler.cpu.kernels.activations import flip_signs, hadamard, store_floats
from vlmc_compiler.weights.formats import GROUP, QUADS, SCALE_WORDS, STRIP, TILE, MatrixLayout


@dataclass(frozen=True)
class Embed(Kernel):
    """Row i of y is the table's row tokens[i]."""

    name = "embed"
    table: MatrixLayout

    @property
    def groups_per_worker(self) -> int:
        return 1

    def pieces(self, rows: int) -> int:
        return rows

    def emit(self, k: Emitter) -> None:
        table = self.table
        live, tokens = k.input("live", "i32"), k.input("tokens", "i32")
        words, out = k.input("table", table.element), k.output("y")
        quads = k.scratch(QUADS, "i32")
        for row in k.share(live.index(0)):
            token = tokens.index(row)
            panel, column = words + token // TILE * table.panel_words, token % TILE
            if table.bits == 32:
                for i in k.range(0, table.inputs):
                    out[row * table.inputs + i] = panel[i * TILE + column]
                continue
            for at, count in k.chunks(table.inputs, size=GROUP):
                group = panel + at // GROUP * table.group_words
                vectors = self._read_group(k, group, column, quads)
                store_floats(out, row * table.inputs + at, vectors, count)

    def _read_group(self, k: Emitter, group: Buffer, column: Value, quads: Buffer) -> list[Value]:
        table, stored = self.table, self.table.stored_quads
        first = SCALE_WORDS + column // STRIP * (stored * STRIP) + column % STRIP
        for quad in k.range(0, QUADS):
            nibble = (quad // stored * 4).to("i32")
            quads[quad] = group[first + quad % stored * STRIP] >> nibble
        mask = (1 << table.bits) - 1
        levels = [((quads.load(0) >> (8 * byte)) & mask) - table.format.zero for byte in range(4)]
        vectors = [level.to("f32") for level in levels]
        if table.format.rotated:
            vectors = flip_signs(hadamard(vectors))
        scale = (group[column // 2] >> (column % 2 * 16).to("i32")) << 16
        return [vector * scale.bits_as("f32") for vector in vectors]
