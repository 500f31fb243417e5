"""Reads the parts that the towers of all Qwen-VL generations share."""

from dataclasses import dataclass

import numpy as np

from vlmc_graphs.batch import Heads
from vlmc_graphs.layers import Attention
from vlmc_graphs.model import Recipe
from vlmc_graphs.readers.common import head_size
from vlmc_graphs.readers.config import Config
from vlmc_graphs.readers.preprocessing import native_recipe
from vlmc_graphs.readers.rotary import read_tower_rope
from vlmc_graphs.readers.source import Source
from vlmc_graphs.readers.tensors import Tensors
from vlmc_graphs.rope import Rope
from vlmc_graphs.weights import Linear, Norm, Values

EPS = 1e-6


def fold_frames(weights: Values) -> Values:
    """A still image fills every frame of the 3D convolution, so the frames' weights add up."""
    summed: Values = weights.sum(axis=2)
    return np.moveaxis(summed, 1, -1).reshape(len(weights), -1)


@dataclass(frozen=True)
class QwenTowerReader:
    vision: Config
    tensors: Tensors
    width: int

    @property
    def head_size(self) -> int:
        return head_size(self.vision, self.width, "num_heads")

    @property
    def merge(self) -> int:
        return self.vision.size("spatial_merge_size", 2)

    @property
    def merged_width(self) -> int:
        return self.width * self.merge**2

    def layers(self) -> list[Tensors]:
        count = self.tensors.layer_count(self.vision, "depth")
        return [self.tensors.under(f"blocks.{i}") for i in range(count)]

    def patch(self, bias: bool) -> Linear:
        self.vision.require(self.vision.first_of("in_channels", "in_chans"), 3)
        size, frames = self.vision.size("patch_size"), self.vision.size("temporal_patch_size", 2)
        tensors = self.tensors.under("patch_embed.proj")
        matrix = tensors.matrix("weight", self.width, 3, frames, size, size)
        return Linear(
            matrix.map(fold_frames, self.width, 3 * size * size),
            tensors.weight("bias", self.width) if bias else None,
        )

    def attention(self, layer: Tensors, norm: Norm) -> Attention:
        heads = self.vision.size("num_heads")
        qkv = layer.linear("attn.qkv", 3 * self.width, self.width, True).with_role("mixer_in")
        out = layer.linear("attn.proj", self.width, self.width, True).with_role("mixer_out")
        return Attention(norm, qkv, Heads(heads, heads, self.head_size), out)

    def rope(self) -> Rope:
        return read_tower_rope(self.vision, self.head_size)

    def recipe(self, source: Source) -> Recipe:
        return native_recipe(source.preprocessor, self.vision.size("patch_size"), self.merge)
