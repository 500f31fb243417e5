"""The recipe's choice of formats, and the quality of the rounding."""

import numpy as np
import pytest

from support import specs
from support.checkpoints import write_checkpoint
from support.kernels import extreme_groups
from vlmc_compiler.checkpoint.hf import read_source
from vlmc_compiler.weights.formats import INT4, INT8_SUM8, INT8_SUM32
from vlmc_compiler.weights.quantize import quantize
from vlmc_compiler.weights.recipe import QuantRecipe
from vlmc_compiler.weights.rotation import HADAMARD
from vlmc_graphs.families import read_model


def test_q4_keeps_eight_bits_where_a_deep_decoder_is_sensitive(tmp_path):
    spec = specs.LLAVA_15.changed(text_config={"num_hidden_layers": 20})
    model = read_model(read_source(write_checkpoint(tmp_path, spec)))
    recipe, layers = QuantRecipe("q4", 20), model.decoder.layers

    def bits(linears):
        return [recipe.layout(linear.matrix).bits for linear in linears]

    assert bits(layer.feed_forward.down for layer in layers) == [8] * 2 + [4] * 16 + [8] * 2
    assert bits(layer.feed_forward.up for layer in layers) == [4] * 20
    assert bits([layers[9].mixer.project, layers[9].mixer.out, model.decoder.head]) == [8, 4, 8]
    assert recipe.layout(model.decoder.table).bits == 4
    assert recipe.for_tower().layout(model.tower.blocks[0].feed_forward.up.matrix).bits == 8


@pytest.mark.parametrize("format", [INT8_SUM8, INT8_SUM32], ids=lambda format: format.name)
def test_no_lane_of_weights_is_longer_than_its_bound(format):
    """Half of the proof that no 16-bit sum overflows; the kernels' tests try both halves."""
    heavy_tails = np.random.default_rng(0).standard_t(2, (2000, 64))
    groups = np.float32([*heavy_tails, *extreme_groups() @ HADAMARD.T])
    levels = quantize(groups, format).levels
    # As [group][lane of a word][byte of the lane][span][quad of the span].
    lanes = levels.reshape(len(groups), 2, 2, -1, format.lanes.products // 2)
    lengths = np.sqrt(np.square(lanes).sum((2, 4)))
    assert 0.97 < lengths.max() / format.lanes.weight_length <= 1
    assert np.abs(levels).max() <= 127


def test_a_router_is_never_rounded(zoo):
    [formats] = zoo.engine("qwen3_5_moe", "q4").manifest.matrices.values()
    exact = {name for name, kind in formats.items() if kind == "f32"}
    assert exact == {f"model.language_model.layers.{i}.mlp.gate.weight+" for i in range(3)}


@pytest.mark.parametrize("freedom", [3, 1000], ids=["heavy tails", "normal"])
def test_searched_scales_beat_rounding_to_the_largest_value(freedom):
    groups = np.random.default_rng(0).standard_t(freedom, (2000, 64)).astype(np.float32)
    levels, scales = quantize(groups, INT4)
    step = np.abs(groups).max(1, keepdims=True) / 7
    plain = np.square(np.rint(groups / step) * step - groups).mean()
    assert levels.min() == -8 and levels.max() == 7
    assert np.square(levels * scales[:, None] - groups).mean() < 0.8 * plain
