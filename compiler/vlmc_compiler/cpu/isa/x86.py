"""SSE, AVX2, AVX-512 and AVX-512 with VNNI."""

from vlmc_compiler.codegen.values import Value, per_register
from vlmc_compiler.cpu.isa.base import Isa


class Sse(Isa):
    accumulators = 2
    tile_rows = (2, 1)

    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value:
        return total + per_register("llvm.x86.sse2.pmadd.wd", 4, a.bits_as("i16"), b.bits_as("i16"))


class Avx2(Isa):
    accumulators = 4
    tile_rows = (4, 2, 1)

    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value:
        return total + per_register("llvm.x86.avx2.pmadd.wd", 2, a.bits_as("i16"), b.bits_as("i16"))


class Avx512(Isa):
    accumulators = 24
    tile_rows = (6, 2, 1)

    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value:
        name = "llvm.x86.avx512.pmaddw.d.512"
        return total + per_register(name, 1, a.bits_as("i16"), b.bits_as("i16"))


class Avx512Vnni(Avx512):
    has_fast_pairs = True
    has_byte_dot = True

    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value:
        name = "llvm.x86.avx512.vpdpwssd.512"
        return per_register(name, 1, total, a.bits_as("i16"), b.bits_as("i16"))

    def dot_bytes(self, total: Value, weights: Value, signed: Value) -> Value:
        name = "llvm.x86.avx512.vpdpbusd.512"
        return per_register(name, 1, total, weights.bits_as("i8"), signed.bits_as("i8"))
