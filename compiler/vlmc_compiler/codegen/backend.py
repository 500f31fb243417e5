"""What tracing and compiling need of a target, whatever its device."""

from typing import Protocol

from jax import Array

from vlmc_compiler.codegen.calls import Calls
from vlmc_compiler.weights.recipe import QuantRecipe
from vlmc_graphs.lowering import Lowering


class Backend(Protocol):
    """The first five are what the manifest's `Build` says of it."""

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> str: ...

    @property
    def architecture(self) -> str: ...

    @property
    def features(self) -> tuple[str, ...]: ...

    @property
    def weights_file(self) -> str: ...

    @property
    def iree_flags(self) -> tuple[str, ...]:
        """The flags that choose the device and its instructions."""

    @property
    def fuses_tower(self) -> bool:
        """Whether a call costs so much beside a block that many blocks should share one."""

    def lowering(self, recipe: QuantRecipe, calls: Calls) -> Lowering: ...

    def rank(self, calls: Calls, logits: Array, live: Array) -> dict[str, Array]:
        """Each row's `best_logits` and `best_tokens`, or nothing if the host has all the logits."""
