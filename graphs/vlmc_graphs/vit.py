"""The vision tower, as a list of stages that a server can run one at a time.

The host sends patches with each merged block's patches adjacent, so that pixel shuffle and patch
merging are both a reshape. It also sends all that depends on the image's shape.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from jax import Array

from vlmc_graphs import ops
from vlmc_graphs.batch import Activation, Rotation
from vlmc_graphs.layers import Attention, FeedForward
from vlmc_graphs.rope import Rope
from vlmc_graphs.weights import Linear, Norm, Weight

Named = Mapping[str, Array]


class Stage(NamedTuple):
    """Reads the host's inputs and earlier stages' outputs by name."""

    name: str
    inputs: Sequence[str]
    run: Callable[[Named], Named]


@dataclass(frozen=True)
class Block:
    attention: Attention
    feed_forward: FeedForward
    windowed: bool = False

    def __call__(self, given: Named) -> Named:
        live, rotation = given["live"], _rotation(given)
        x = self.attention.bidirectional(given["hidden"], live, rotation, given.get("windows"))
        return {"hidden": self.feed_forward(x, live)}

    def stages(self, name: str, rotation: Sequence[str]) -> list[Stage]:
        windows = ["windows"] if self.windowed else []
        return [Stage(name, ["live", "hidden", *rotation, *windows], self)]

    def sliced_stages(self, name: str, rotation: Sequence[str]) -> list[Stage]:
        """The first and the last can run on any rows alone, and the second on one head."""
        segments = "windows" if self.windowed else "ranges"
        attend = partial(self._attend_head, segments)
        return [
            Stage(f"{name}_project", ["live", "hidden"], self._project),
            Stage(f"{name}_attend", ["live", "head", *rotation, segments], attend),
            Stage(f"{name}_finish", ["live", "hidden", "mixed"], self._finish),
        ]

    def _project(self, given: Named) -> Named:
        layer = self.attention
        return {"qkv": ops.linear(given["hidden"], given["live"], layer.project, norm=layer.norm)}

    def _attend_head(self, segments: str, given: Named) -> Named:
        heads = self.attention.heads
        assert heads.q_heads == heads.kv_heads
        one = replace(heads, q_heads=1, kv_heads=1)
        x, live = given["head"], given["live"]
        return {
            "mixed_head": ops.segment_attention(x, live, one, _rotation(given), given[segments])
        }

    def _finish(self, given: Named) -> Named:
        live = given["live"]
        x = ops.linear(given["mixed"], live, self.attention.out, residual=given["hidden"])
        return {"hidden": self.feed_forward(x, live)}


def _rotation(given: Named) -> Rotation | None:
    return Rotation(given["cos"], given["sin"]) if "cos" in given else None


@dataclass(frozen=True)
class Projector:
    """Merges adjacent patches into one row and maps it to the decoder's width."""

    first: Linear
    activation: Activation | None = None
    second: Linear | None = None
    patch_norms: Sequence[Norm] = ()
    merged_norm: Norm | None = None

    def __call__(self, output: str, given: Named) -> Named:
        x, live = given["hidden"], given["live"]
        for norm in self.patch_norms:
            x = ops.normalize(x, live, norm)
        live = live // (self.first.matrix.inputs // x.shape[1])
        x = x.reshape(-1, self.first.matrix.inputs)
        x = ops.linear(x, live, self.first, norm=self.merged_norm, activation=self.activation)
        return {output: ops.linear(x, live, self.second) if self.second else x}


@dataclass(frozen=True)
class Tower:
    patch: Linear  # over a patch flattened as (y, x, channel)
    blocks: Sequence[Block]
    projector: Projector
    positions: Weight | None = None
    input_norm: Norm | None = None
    rope: Rope | None = None
    deepstack: Mapping[int, Projector] = field(default_factory=dict)  # by the block it follows
    newline: Weight | None = None

    @property
    def features(self) -> list[str]:
        """The outputs that, side by side, make the decoder's embedding rows."""
        return ["features", *(f"deepstack{depth}" for depth in sorted(self.deepstack))]

    def stages(self, sliced: bool = False) -> list[Stage]:
        taps = ["taps", "tap_weights"] if self.positions else []
        coordinates, rotation = (["coordinates"], ["cos", "sin"]) if self.rope else ([], [])
        rows = ["live", "hidden"]
        stages = [Stage("embed", ["live", "patches", *taps, *coordinates], self._embed)]
        for depth, block in enumerate(self.blocks):
            stages += (block.sliced_stages if sliced else block.stages)(f"block{depth}", rotation)
            if depth in self.deepstack:
                name = f"deepstack{depth}"
                stages.append(Stage(name, rows, partial(self.deepstack[depth], name)))
        return [*stages, Stage("project", rows, self._project)]

    def _embed(self, given: Named) -> Named:
        live, position = given["live"], None
        if self.positions:
            table, taps, shares = ops.value(self.positions), given["taps"], given["tap_weights"]
            terms = [table.at[taps[:, i]].get(mode="clip") * shares[:, i, None] for i in range(4)]
            position = sum(terms[1:], terms[0])
        x = ops.linear(given["patches"], live, self.patch, residual=position)
        if self.input_norm:
            x = ops.normalize(x, live, self.input_norm)
        return {"hidden": x} | (self.rope(given["coordinates"])._asdict() if self.rope else {})

    def _project(self, given: Named) -> Named:
        newline = {"newline": ops.value(self.newline)} if self.newline else {}
        return {**self.projector("features", given), **newline}
