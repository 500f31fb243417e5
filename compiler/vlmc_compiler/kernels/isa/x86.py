"""AVX2, AVX-512 and AVX-512 with VNNI."""

from vlmc_compiler.kernels.isa.portable import Portable
from vlmc_compiler.kernels.values import LANES, WORDS, Type, Value, concatenate, intrinsic


class Avx2(Portable):
    accumulators = 4
    tile_rows = (4, 2, 1)

    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value:
        halves = zip(a.bits_as("i16").split(2), b.bits_as("i16").split(2), strict=True)
        half = Type("i32", LANES // 2)
        return total + concatenate([intrinsic("llvm.x86.avx2.pmadd.wd", half, *h) for h in halves])


class Avx512(Portable):
    accumulators = 24
    tile_rows = (6, 3, 1)

    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value:
        name = "llvm.x86.avx512.pmaddw.d.512"
        return total + intrinsic(name, WORDS, a.bits_as("i16"), b.bits_as("i16"))


class Avx512Vnni(Avx512):
    has_byte_dot = True

    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value:
        name = "llvm.x86.avx512.vpdpwssd.512"
        return intrinsic(name, WORDS, total, a.bits_as("i16"), b.bits_as("i16"))

    def dot_bytes(self, total: Value, unsigned: Value, signed: Value) -> Value:
        name = "llvm.x86.avx512.vpdpbusd.512"
        return intrinsic(name, WORDS, total, unsigned.bits_as("i8"), signed.bits_as("i8"))
