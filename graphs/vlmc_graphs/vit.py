"""The vision tower, as a list of stages that a server can run one at a time.

The host sends patches with each merged block's patches adjacent, so that pixel shuffle and patch
merging are both a reshape. It also sends all that depends on the image's shape.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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
        rotation = Rotation(given["cos"], given["sin"]) if "cos" in given else None
        live = given["live"]
        x = self.attention.bidirectional(given["hidden"], live, rotation, given.get("windows"))
        return {"hidden": self.feed_forward(x, live)}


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

    def stages(self) -> list[Stage]:
        taps = ["taps", "tap_weights"] if self.positions else []
        coordinates, rotation = (["coordinates"], ["cos", "sin"]) if self.rope else ([], [])
        rows = ["live", "hidden"]
        stages = [Stage("embed", ["live", "patches", *taps, *coordinates], self._embed)]
        for depth, block in enumerate(self.blocks):
            inputs = [*rows, *rotation, *(["windows"] if block.windowed else [])]
            stages.append(Stage(f"block{depth}", inputs, block))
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
