"""The seam between the graphs and a back end: a lowering stands in for every op while tracing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, Protocol, TypeVar

from jax import Array

from vlmc_graphs.batch import Activation, DeltaHeads, Heads, Rotation, Rows, State
from vlmc_graphs.weights import Linear, Matrix, Norm, Weight

P = ParamSpec("P")
T = TypeVar("T")


class Lowering(Protocol):
    """A method for each function of `ops`, which has the same signature and gives the meaning."""

    def value(self, weight: Weight) -> Array: ...

    def embed(self, tokens: Array, live: Array, table: Matrix) -> Array: ...

    def normalize(self, x: Array, live: Array, norm: Norm) -> Array: ...

    def linear(
        self,
        x: Array,
        live: Array,
        layer: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Array | None = None,
    ) -> Array: ...

    def score_tiles(self, x: Array, head: Linear, tiles: Array, count: Array) -> Array: ...

    def mlp(
        self,
        x: Array,
        live: Array,
        up: Linear,
        activation: Activation,
        down: Linear,
        *,
        norm: Norm | None = None,
        residual: Array | None = None,
    ) -> Array: ...

    def segment_attention(
        self, x: Array, live: Array, heads: Heads, rotation: Rotation | None, segments: Array | None
    ) -> Array: ...

    def paged_attention(
        self, x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State
    ) -> tuple[Array, State]: ...

    def store_keys(
        self, x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State
    ) -> State: ...

    def attend_stored(
        self, x: Array, rows: Rows, heads: Heads, rotation: Rotation, state: State
    ) -> Array: ...

    def previous_rows(self, x: Array, rows: Rows, last: Array) -> tuple[Array, Array]: ...

    def gated_delta(
        self, x: Array, rows: Rows, heads: DeltaHeads, state: State
    ) -> tuple[Array, State]: ...

    def experts(
        self,
        x: Array,
        live: Array,
        scores: Array,
        chosen: int,
        up: Matrix,
        activation: Activation,
        down: Matrix,
        *,
        shared: Array | None,
        residual: Array,
    ) -> Array: ...


OP_NAMES = frozenset(name for name in vars(Lowering) if not name.startswith("_"))
_current: ContextVar[Lowering | None] = ContextVar("lowering", default=None)


@contextmanager
def lowered_by(lowering: Lowering) -> Iterator[None]:
    """No op falls back to its meaning, which inlines weights and would misread a pool."""
    if missing := sorted(name for name in OP_NAMES if not hasattr(lowering, name)):
        raise TypeError(f"{type(lowering).__name__} does not lower {', '.join(missing)}")
    token = _current.set(lowering)
    try:
        yield
    finally:
        _current.reset(token)


def op(meaning: Callable[P, T]) -> Callable[P, T]:
    """Makes a function an op: it runs as written, except under `lowered_by`."""
    if meaning.__name__ not in OP_NAMES:
        raise TypeError(f"the Lowering protocol has no method {meaning.__name__}")

    @wraps(meaning)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        lowering = _current.get()
        if lowering is None:
            return meaning(*args, **kwargs)
        lowered: Callable[P, T] = getattr(lowering, meaning.__name__)
        return lowered(*args, **kwargs)

    return call
