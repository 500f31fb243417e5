"""Attention, DeltaNet and the experts against their JAX meanings."""

import numpy as np
import pytest

from support.kernels import EVERY_TARGET, Compiled, Random, assert_rows_close, live
from vlmc_compiler.targets import host_target
from vlmc_graphs import ops, rope
from vlmc_graphs.batch import PAGE_ROWS, DeltaHeads, Heads, Rotation, Rows


def rotation(random, rows, pairs):
    angle = random.floats(rows, pairs, scale=3)
    return Rotation(np.cos(angle), np.sin(angle))


def batch(random, bucket, spans, pages_each=4):
    """`spans` holds each sequence's (first cache index, rows). Padding rows point at live state."""
    sequence = [number for number, (_, count) in enumerate(spans) for _ in range(count)]
    index = [start + row for start, count in spans for row in range(count)]
    padding = (0, bucket - len(index))
    return Rows(
        live(len(index)),
        np.pad(np.int32(sequence), padding),
        np.pad(np.int32(index), padding),
        np.zeros((bucket, 3), np.int32),
        random.rng.permutation(np.arange(len(spans) * pages_each, dtype=np.int32)).reshape(
            len(spans), -1
        ),
        random.rng.permutation(np.arange(len(spans), dtype=np.int32)),
    )


def paged_case(random, bucket, spans, heads, pairs, dtype, pages_each=4):
    rows = batch(random, bucket, spans, pages_each)
    keys = random.floats(rows.pages.size, heads.kv_heads, heads.head_dim, PAGE_ROWS).astype(dtype)
    values = random.floats(rows.pages.size, heads.kv_heads, PAGE_ROWS, heads.head_dim).astype(dtype)
    for pages, (start, _) in zip(rows.pages, spans, strict=True):
        for index in range(start, len(pages) * PAGE_ROWS):  # what an earlier owner left behind
            page, line = pages[index // PAGE_ROWS], index % PAGE_ROWS
            keys[page, :, :, line] = values[page, :, line] = np.nan
    x = random.floats(
        bucket, (heads.q_heads * (2 if heads.gated else 1) + 2 * heads.kv_heads) * heads.head_dim
    )
    x[rows.live[0] :] = np.nan

    def function(x, rows, turn, state):
        return ops.paged_attention(x, rows, heads, turn, state)

    return function, (2 * x, rows, rotation(random, bucket, pairs), (keys, values))


def check_stateful(compiled, name, tolerance, state_tolerance):
    (y, state), (expected, expected_state) = compiled.run(name), compiled.meaning(name)
    count = compiled.cases[name][1][1].live[0]
    assert_rows_close(y[:count], expected[:count], tolerance)
    for actual, wanted in zip(state, expected_state, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=state_tolerance, atol=1e-5, equal_nan=True)


@EVERY_TARGET
def test_paged_attention(target):
    random = Random()
    normed = Heads(8, 2, 256, None, True, random.norm("rms", 256), random.norm("rms", 256))
    mixed = [(200, 1), (0, 70), (63, 2), (17, 1), (120, 15)]
    cases = {
        "grouped": paged_case(random, 96, mixed, Heads(9, 3, 64), 32, np.float16),
        "window": paged_case(random, 96, mixed, Heads(7, 1, 72, window=50), 36, np.float32),
        "short": paged_case(random, 4, [(255, 1), (63, 2)], normed, 32, np.float16),
    }
    compiled = Compiled(cases, target, threads=3)
    check_stateful(compiled, "window", 1e-5, 1e-6)
    for name in ("grouped", "short"):
        check_stateful(compiled, name, 1e-3, 1e-3)  # a key may round to the neighbouring f16


def test_paged_attention_at_the_default_context():
    random, heads = Random(), Heads(4, 2, 64)
    cases = {
        "decode": paged_case(random, 4, [(32767, 1), (9000, 2)], heads, 32, np.float32, 512),
        "prefill": paged_case(random, 8, [(32700, 7)], heads, 32, np.float32, 512),
    }
    compiled = Compiled(cases, host_target())
    for name in cases:
        check_stateful(compiled, name, 2e-5, 1e-6)


def segment_case(random, rows, heads, pairs, bounds=None):
    segments = np.zeros((rows, 2), np.int32)
    for start, stop in zip(bounds or (), (bounds or ())[1:], strict=False):
        segments[start:stop] = start, stop

    def function(x, count, turn, segments):
        return ops.segment_attention(
            x, count, heads, turn if pairs else None, segments if bounds else None
        )

    x = random.floats(rows, 3 * heads.q_heads * heads.head_dim, scale=1.5)
    count = bounds[-1] if bounds else rows
    x[count:] = np.nan
    return function, (x, live(count), rotation(random, rows, pairs or 1), segments)


@EVERY_TARGET
@pytest.mark.parametrize(("bits", "rounds", "tolerance"), [(32, False, 1e-5), (8, True, 3e-3)])
def test_segment_attention(target, bits, rounds, tolerance):
    random = Random()
    cases = {
        "siglip": segment_case(random, 729, Heads(2, 2, 72), 0),
        "windows": segment_case(random, 256, Heads(3, 3, 80), 40, [0, 64, 80, 84, 148, 149, 213]),
    }
    compiled = Compiled(cases, target, bits, rounds, threads=3)
    for name, (_, (_, [count], *_)) in cases.items():
        assert_rows_close(compiled.run(name)[:count], compiled.meaning(name)[:count], tolerance)


def test_int16_attention_neither_overflows_nor_loses_faint_pages():
    function, (x, *rest) = segment_case(Random(), 4096, Heads(1, 1, 64), 0)
    largest = np.full_like(x, 1e3)  # every product and every weight is at its limit
    sink = np.zeros_like(x)  # one key scores 10 above the others, which together hold a sixth
    sink[:, :64], sink[0, 64:128], sink[64:, 128:] = 1, 1.25, 1
    compiled = Compiled({"f": (function, (x, *rest))}, host_target(), 8, True)
    for given in (largest, -largest, sink):
        assert_rows_close(
            compiled.run("f", given, *rest), compiled.meaning("f", given, *rest), 1e-3
        )


def test_attention_drops_no_row_of_a_large_image():
    random, rows = Random(), 16384 + 12
    compiled = Compiled({"large": segment_case(random, rows, Heads(1, 1, 64), 0)}, host_target())
    q, k, v = np.split(compiled.cases["large"][1][0], 3, axis=1)
    weights = (np.exp(part @ k.T / 8) for part in np.array_split(q, 16))
    expected = np.concatenate([w @ v / w.sum(1, keepdims=True) for w in weights])
    assert_rows_close(compiled.run("large"), expected, 2e-5)


def delta_case(random, bucket, spans, keys, values, k_dim, v_dim):
    channels = 2 * keys * k_dim + values * v_dim
    rates = random.weight(values, scale=0.05, around=0.2)
    heads = DeltaHeads(
        *(keys, values, k_dim, v_dim),
        *(random.weight(4, channels), rates, random.weight(values, scale=4)),
        random.norm("rms", v_dim),
    )
    rows = batch(random, bucket, spans)
    x = random.floats(bucket, channels + values * (v_dim + 2))
    x[rows.live[0] :] = np.nan
    state = (
        random.floats(len(spans), 3, channels),
        random.floats(len(spans), values, k_dim, v_dim),
    )
    for part in state:
        part[rows.slots[[start == 0 for start, _ in spans]]] = np.nan  # a slot's last owner's
    return (lambda x, rows, state: ops.gated_delta(x, rows, heads, state)), (x, rows, state)


@EVERY_TARGET
def test_gated_delta(target):
    random = Random()
    cases = {
        "odd": delta_case(random, 160, [(9, 1), (0, 130), (5, 11)], 3, 6, 24, 40),
        "real": delta_case(random, 8, [(0, 3), (70, 2)], 16, 32, 128, 128),
    }
    compiled = Compiled(cases, target, threads=3)
    for name in cases:
        check_stateful(compiled, name, 2e-5, 1e-4)


def experts_case(random, rows, count, experts, chosen, width, inner):
    up = random.matrix(experts, 2 * inner, width, gated=True)
    down = random.matrix(experts, width, inner)

    def function(x, count, scores, shared):
        return ops.experts(x, count, scores, chosen, up, "silu", down, shared=shared, residual=x)

    scores = random.floats(rows, experts + 1)
    return function, (random.floats(rows, width), live(count), scores, random.floats(rows, width))


@EVERY_TARGET
@pytest.mark.parametrize(("bits", "tolerance"), [(32, 5e-6), (8, 1e-4)])
def test_experts(target, bits, tolerance):
    random = Random()
    cases = {"crowded": experts_case(random, 64, 53, 7, 3, 100, 70)}
    if target == host_target():
        cases["many"] = experts_case(random, 256, 256, 256, 8, 64, 32)
        cases["wide"] = experts_case(random, 4, 1, 12, 8, 2048, 512)
    compiled = Compiled(cases, target, bits, threads=3)
    for name, (_, (_, [count], *_)) in cases.items():
        assert_rows_close(compiled.run(name)[:count], compiled.meaning(name)[:count], tolerance)


def test_a_step_reads_only_the_chosen_experts():
    """Unchosen experts' weights become NaN, which any read would carry into the result."""
    function, arguments = experts_case(Random(), 4, 4, 8, 2, 64, 64)
    arguments[2][:, [1, 6]] += 100
    compiled = Compiled({"sparse": (function, arguments)}, host_target())
    before = compiled.run("sparse")
    words = compiled.weights[8 + int.from_bytes(compiled.weights[:8], "little") :].view(np.float32)
    up, down = (part.reshape(8, -1) for part in np.split(words, [8 * 128 * 64]))
    for part in (up, down):
        part[[0, 2, 3, 4, 5, 7]] = np.nan
    assert np.array_equal(compiled.run("sparse"), before)
    down[6] = np.nan
    assert np.isnan(compiled.run("sparse")).all()


def test_rotation_is_accurate_far_into_the_context():
    """Stock lowering computes these sines, and a careless range reduction would drift."""
    turn = rope.Rope(rope.frequencies(64, 1e6), [0] * 32)
    positions = np.int32([0, 1, 977, 32767, 131071, 262143])[:, None].repeat(3, 1)
    cos, sin = Compiled({"far": (turn, (positions,))}, host_target()).run("far")
    angle = (positions[:, :1].astype(np.float32) * turn.frequencies).astype(np.float64)
    np.testing.assert_allclose([cos, sin], [np.cos(angle), np.sin(angle)], atol=1e-6)
