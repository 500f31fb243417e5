import numpy as np
import pytest

from support.kernels import EVERY_TARGET, Compiled, Random, assert_rows_close, live
from vlmc_compiler.targets import host_target
from vlmc_graphs import ops

# (weight bits, 8-bit activations allowed, tolerance). The weights are exact in 8 bits, so what
# is left is the activations' rounding: 2^-15 or 2^-7 of a group's largest value.
F32, INT16, INT8 = (32, False, 5e-6), (8, False, 1e-4), (8, True, 2.5e-2)
INT4 = (4, False, 1e-4)


def linear_case(random, rows, outputs, inputs, norm=None, act=None, gated=False, extras=False):
    layer = random.linear(outputs, inputs, bias=extras, gated=gated)
    norm = random.norm(norm, inputs)

    def function(x, count, residual):
        residual = residual if extras else None
        return ops.linear(x, count, layer, norm=norm, activation=act, residual=residual)

    return function, (random.floats(rows, inputs) + 0.5, live(rows), random.floats(rows, outputs))


def mlp_case(random, rows, width, inner, act, gated):
    up, down = random.linear(inner, width, True, gated), random.linear(width, inner, True)
    norm = random.norm("rms", width)

    def function(x, count):
        return ops.mlp(x, count, up, act, down, norm=norm, residual=x)

    return function, (random.floats(rows, width), live(rows))


def check_every_count(compiled, name, tolerance, counts):
    """Against the meaning, and bit for bit against the same rows in a fuller batch."""
    x, _, *rest = compiled.cases[name][1]
    whole = compiled.run(name)
    assert_rows_close(whole, compiled.meaning(name), tolerance)
    for count in counts:
        padded = np.where(np.arange(len(x))[:, None] < count, x, np.float32("nan"))
        assert np.array_equal(compiled.run(name, padded, live(count), *rest)[:count], whole[:count])


@EVERY_TARGET
@pytest.mark.parametrize(
    "precision", [F32, INT16, INT8, INT4], ids=["f32", "int16", "int8", "int4"]
)
def test_generated_shapes(target, precision):
    bits, rounds, tolerance = precision
    if rounds and not target.isa.has_byte_dot:
        pytest.skip("this target has no byte dot product")
    random = Random(sum(target.name.encode()) + bits + rounds, bits)

    def size():
        return int(random.rng.integers(20, 330))

    cases = {
        "plain": linear_case(random, 41, size(), size()),
        "short": linear_case(random, 4, size(), size(), "rms", "silu", gated=True, extras=True),
        "layer": linear_case(random, 23, size(), size(), "layer", "gelu", extras=True),
        "mlp": mlp_case(random, 29, size(), size(), "quick_gelu", gated=False),
    }
    compiled = Compiled(cases, target, bits, rounds, threads=3)
    for name, (_, (x, *_)) in cases.items():
        check_every_count(
            compiled, name, tolerance, sorted({*range(1, min(len(x), 9)), len(x) - 1})
        )


@pytest.mark.parametrize("precision", [F32, INT16, INT8], ids=["f32", "int16", "int8"])
def test_real_sizes(precision):
    bits, rounds, tolerance = precision
    random = Random()
    cases = {
        "siglip": mlp_case(random, 729, 1152, 4304, "gelu_tanh", gated=False),
        "qwen": mlp_case(random, 4096, 1280, 3420, "silu", gated=True),
        "head": linear_case(random, 4, 248320, 128, "rms"),
        "wide": linear_case(random, 4, 128, 18944),
    }
    compiled = Compiled(cases, host_target(), bits, rounds)
    for name, (_, (x, *_)) in cases.items():
        check_every_count(compiled, name, tolerance, [1, len(x) // 2, len(x) - 1])


@EVERY_TARGET
def test_activation_scaling_cannot_overflow(target):
    """The largest products that a group can hold, at magnitudes from 1e-25 to 1e30, and zeros."""
    layer = Random().linear(64, 4096)
    layer.matrix.load()[:] = np.where(np.arange(64)[:, None] % 2, 127, -127) / 1024
    sizes = np.float32([1e-25, 1e-3, 1, 32767, 65536, 1e30, -1e30, 0])
    case = (lambda x, count: ops.linear(x, count, layer), (sizes[:, None].repeat(4096, 1), live(8)))
    for rounds in {False, target.isa.has_byte_dot}:
        compiled = Compiled({"extreme": case}, target, 8, rounds)
        np.testing.assert_allclose(compiled.run("extreme"), compiled.meaning("extreme"), rtol=1e-5)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "quick_gelu"])
def test_activations_hold_over_the_whole_range(activation):
    layer = Random().linear(64, 64)
    layer.matrix.load()[:] = np.eye(64)
    x = np.float32([*np.linspace(-12, 12, 504), -1e9, -1e4, -200, -90, 90, 200, 1e4, 1e9])
    case = (
        lambda x, n: ops.linear(x, n, layer, activation=activation),
        (x.reshape(8, 64), live(8)),
    )
    compiled = Compiled({"range": case}, host_target())
    np.testing.assert_allclose(compiled.run("range"), compiled.meaning("range"), 2e-6, 1e-6)


@pytest.mark.parametrize("bits", [4, 8, 32])
def test_embedding_lookup_reads_the_packed_table(bits):
    table = Random(0, bits).matrix(203, 150)
    tokens = np.int32([0, 1, 63, 64, 77, 202])
    case = (lambda tokens, count: ops.embed(tokens, count, table), (tokens, live(6)))
    assert np.array_equal(Compiled({"e": case}, host_target(), bits).run("e"), table.load()[tokens])
