"""What tracing and compiling need of a target, whatever its device."""

from typing import Protocol

from vlmc_compiler.codegen.calls import Calls
from vlmc_compiler.weights.recipe import QuantRecipe
from vlmc_graphs.lowering import Lowering


class Backend(Protocol):
    @property
    def iree_flags(self) -> tuple[str, ...]:
        """The flags that choose the device and its instructions."""

    def lowering(self, recipe: QuantRecipe, calls: Calls) -> Lowering: ...
