"""Traces a model's entries to StableHLO from shapes alone, and describes them for the manifest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
from jax import Array, ShapeDtypeStruct

from vlmc import manifest
from vlmc.manifest import Entry, ImageRecipe, Tensor
from vlmc_compiler.kernels.isa.portable import Portable
from vlmc_compiler.kernels.layouts import ceil_div
from vlmc_compiler.linking import link
from vlmc_compiler.lowering import SHORT_ROWS, Lowering, Requirements
from vlmc_graphs import ops
from vlmc_graphs.batch import PAGE_ROWS, Rows
from vlmc_graphs.decoder import Decoder, Wanted
from vlmc_graphs.vit import Tower

LANGUAGE_BUCKETS = (SHORT_ROWS, 32, 256)
STEP_SEQUENCES = 32
_SMALLEST_PATCH_BUCKET = 256

Graph = Callable[[Mapping[str, Array]], Mapping[str, Array]]


@dataclass
class Tracer:
    """Collects the entries of one module."""

    name: str
    isa: Portable
    weight_bits: int
    requirements: Requirements = field(default_factory=Requirements)
    functions: dict[str, str] = field(default_factory=dict)

    def trace(
        self, name: str, graph: Graph, inputs: Sequence[Tensor], tolerates_rounding: bool = False
    ) -> Entry:
        outputs: list[str] = []

        def flat(*arrays: Array) -> list[Array]:
            results = graph({t.name: array for t, array in zip(inputs, arrays, strict=True)})
            outputs.extend(results)
            return list(results.values())

        lowering = Lowering(self.isa, self.weight_bits, self.requirements, tolerates_rounding)
        with ops.lowered_by(lowering):
            shapes = [ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in inputs]
            lowered = jax.jit(flat, keep_unused=True).lower(*shapes)
        self.functions[name] = lowered.as_text()
        results = zip(outputs, lowered.out_info, strict=True)
        described = tuple(Tensor(name=n, dtype=r.dtype.name, shape=r.shape) for n, r in results)
        return Entry(function=f"{self.name}.{name}", inputs=tuple(inputs), outputs=described)

    def link(self) -> str:
        return link(self.name, self.functions, self.requirements)


def trace_language(tracer: Tracer, decoder: Decoder, row_width: int) -> manifest.Language:
    layers = []
    for layer in decoder.layers:
        mixer = layer.mixer
        halves = mixer.storage == "paged" and tracer.weight_bits < 32
        tensors = tuple(
            Tensor(name=name, dtype="float16" if halves else "float32", shape=shape)
            for name, shape in mixer.state_shapes().items()
        )
        layers.append(
            manifest.LayerState(storage=mixer.storage, padding=mixer.padding, tensors=tensors)
        )
    buckets = []
    for rows in LANGUAGE_BUCKETS:
        tokens, embeddings = _words("tokens", rows), _floats("embeddings", rows, row_width)
        embed = tracer.trace(
            f"embed_{rows}",
            lambda given: {"embeddings": decoder.embed(given["tokens"], given["live"])},
            [tokens, _words("live", 1)],
        )
        bucket = manifest.LanguageBucket(
            rows=rows,
            embed=embed,
            tokens=_trace_step(tracer, decoder, decoder.from_tokens, tokens, layers),
            embeddings=_trace_step(tracer, decoder, decoder.from_embeddings, embeddings, layers),
        )
        buckets.append(bucket)
    return manifest.Language(
        vocabulary=decoder.table.outputs,
        context=decoder.context,
        page_rows=PAGE_ROWS,
        sequences=STEP_SEQUENCES,
        positions="multimodal" if decoder.rope.is_multimodal else "linear",
        layers=tuple(layers),
        buckets=tuple(buckets),
    )


def _trace_step(
    tracer: Tracer,
    decoder: Decoder,
    spec: Callable[[Array, Rows, Wanted, Sequence[ops.State]], tuple[Array, list[ops.State]]],
    first: Tensor,
    layers: Sequence[manifest.LayerState],
) -> Entry:
    rows = first.shape[0]
    sequences = min(rows, STEP_SEQUENCES)
    inputs = [
        first,
        _words("live", 1),
        _words("sequence", rows),
        _words("cache_index", rows),
        _words("position", rows, 3),
        _words("pages", sequences, ceil_div(decoder.context, PAGE_ROWS)),
        _words("slots", sequences),
        _words("wanted_live", 1),
        _words("wanted_rows", sequences),
    ]
    # A pool is declared as its first page. Its real size is the runtime's choice, and declaring
    # it dynamic would make IREE record the step's commands anew on every call.
    pools = [
        Tensor(name=f"{tensor.name}{depth}", dtype=tensor.dtype, shape=(1, *tensor.shape))
        for depth, layer in enumerate(layers)
        for tensor in layer.tensors
    ]

    def step(given: Mapping[str, Array]) -> dict[str, Array]:
        state = [given[pool.name] for pool in pools]
        logits, states = spec(
            given[first.name],
            Rows(*(given[name] for name in Rows._fields)),
            Wanted(*(given[name] for name in Wanted._fields)),
            list(zip(state[::2], state[1::2], strict=True)),
        )
        updated = zip(pools, jax.tree.leaves(states), strict=True)
        return {"logits": logits} | {pool.name: array for pool, array in updated}

    entry = tracer.trace(f"{first.name}_{rows}", step, [*inputs, *pools])
    return Entry(function=entry.function, inputs=tuple(inputs), outputs=entry.outputs[:1])


def trace_vision(tracer: Tracer, tower: Tower, recipe: ImageRecipe, token: int) -> manifest.Vision:
    buckets = []
    for rows in _patch_buckets(recipe):
        known = {
            tensor.name: tensor
            for tensor in (
                _words("live", 1),
                _floats("patches", rows, 3 * recipe.patch**2),
                _words("taps", rows, 4),
                _floats("tap_weights", rows, 4),
                _words("coordinates", rows, 2),
                _words("windows", rows, 2),
            )
        }
        stages = []
        for stage in tower.stages():
            inputs = [known[name] for name in stage.inputs]
            entry = tracer.trace(
                f"{stage.name}_{rows}", stage.run, inputs, stage.tolerates_rounding
            )
            known |= {tensor.name: tensor for tensor in entry.outputs}
            stages.append(entry)
        buckets.append(manifest.VisionBucket(rows=rows, stages=tuple(stages)))
    features = tuple(tower.features)
    return manifest.Vision(token=token, recipe=recipe, features=features, buckets=tuple(buckets))


def _patch_buckets(recipe: ImageRecipe) -> list[int]:
    if not isinstance(recipe.layout, manifest.NativeResolution):
        return [recipe.class_rows + (recipe.layout.tile // recipe.patch) ** 2]
    buckets = [_SMALLEST_PATCH_BUCKET // 4 * recipe.merge**2]
    while buckets[-1] * recipe.patch**2 < recipe.layout.max_pixels:
        buckets.append(4 * buckets[-1])
    return buckets


def _words(name: str, *shape: int) -> Tensor:
    return Tensor(name=name, dtype="int32", shape=shape)


def _floats(name: str, *shape: int) -> Tensor:
    return Tensor(name=name, dtype="float32", shape=shape)
