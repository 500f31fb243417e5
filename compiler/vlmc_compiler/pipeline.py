"""The phases that turn a checkpoint into an artifact."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from vlmc import manifest
from vlmc.errors import VlmcError, describe_invalid
from vlmc.hub import checkpoint_folder
from vlmc.progress import Progress
from vlmc_compiler.checkpoint import read_source
from vlmc_compiler.iree_compile import compile_cached
from vlmc_compiler.packing import Parameter
from vlmc_compiler.self_test import self_test
from vlmc_compiler.staging import require_replaceable, staged
from vlmc_compiler.targets import Target, choose_targets, runnable_targets
from vlmc_compiler.text_assets import read_text_assets
from vlmc_compiler.tracing import Tracer, trace_language, trace_vision
from vlmc_compiler.weights_file import stored_bytes, write_weights
from vlmc_graphs.config import ModelError
from vlmc_graphs.families import read_model
from vlmc_graphs.model import VisionLanguageModel

Quant = Literal["q8", "q4", "f32"]
_WEIGHT_BITS = {"q8": 8, "q4": 4, "f32": 32}


@dataclass(frozen=True)
class _Traced:
    language: manifest.Language
    vision: manifest.Vision
    modules: Sequence[Tracer]

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {k: v for m in self.modules for k, v in m.requirements.parameters.items()}


def compile_model(
    model: str,
    output: Path | None = None,
    quant: Quant = "q8",
    emit_mlir: Path | None = None,
    targets: Sequence[str] = ("host",),
    module_cache: Path | None = None,
    progress: Progress | None = None,
) -> Path:
    """`model` is a folder or a hub id. Returns the artifact's folder."""
    progress = progress or Progress(quiet=True)
    name = Path(model).resolve().name if model.rstrip("/").endswith(".") else Path(model).name
    output = output or Path("artifacts", name)
    chosen = choose_targets(targets)
    require_replaceable(output)
    if emit_mlir and emit_mlir.resolve().is_relative_to(output.resolve()):
        raise VlmcError("--emit-mlir needs a folder outside the artifact")
    try:
        with progress.phase("Read checkpoint"):
            folder = checkpoint_folder(model)
            source = read_source(folder)
            graphs = read_model(source)
            recipe = manifest.ImageRecipe.model_validate(graphs.recipe)
            text = read_text_assets(
                folder, source, graphs.image_token, graphs.decoder.table.outputs
            )
    except ModelError as error:
        raise VlmcError(str(error)) from None
    except ValidationError as error:
        raise VlmcError(f"the checkpoint's settings: {describe_invalid(error)}") from None

    with staged(output) as staging:
        builds = []
        for target in chosen:
            if target.emulated_only and target in runnable_targets():
                with progress.phase(f"Test the {target.name} kernels on this CPU"):
                    self_test(target, _WEIGHT_BITS[quant])
            with progress.phase(f"Trace for {target.name}"):
                traced = _trace(graphs, recipe, target, _WEIGHT_BITS[quant])
            builds.append(_build(traced, target, staging, emit_mlir, module_cache, progress))
        total = sum(map(stored_bytes, traced.parameters.values()))
        with progress.phase("Pack weights", total) as advance:
            write_weights(staging / manifest.WEIGHTS_FILE, traced.parameters, advance)
        with progress.phase("Write manifest"):
            (staging / manifest.TOKENIZER_FILE).write_text(text.tokenizer, "utf-8")
            (staging / manifest.TEMPLATE_FILE).write_text(text.template, "utf-8")
            described = manifest.Manifest(
                format=manifest.FORMAT_VERSION,
                vlmc_version=version("vlmc"),
                iree_version=version("iree-base-compiler"),
                name=name,
                architecture=source.config.text("model_type"),
                quant=quant,
                language=traced.language,
                vision=traced.vision,
                text=text.settings,
                builds=tuple(builds),
                files={path.name: _describe(path) for path in sorted(staging.iterdir())},
            )
            (staging / manifest.MANIFEST_FILE).write_text(described.model_dump_json(), "utf-8")
    return output


def _trace(
    graphs: VisionLanguageModel, recipe: manifest.ImageRecipe, target: Target, weight_bits: int
) -> _Traced:
    language = Tracer("language", target.isa, weight_bits)
    vision = Tracer("vision", target.isa, max(weight_bits, 8))
    row_width = graphs.decoder.width * len(graphs.tower.features)
    return _Traced(
        trace_language(language, graphs.decoder, row_width),
        trace_vision(vision, graphs.tower, recipe, graphs.image_token),
        (language, vision),
    )


def _build(
    traced: _Traced,
    target: Target,
    staging: Path,
    emit_mlir: Path | None,
    cache: Path | None,
    progress: Progress,
) -> manifest.Build:
    files = {}
    for module in traced.modules:
        stem = f"{module.name}.{target.name}"
        files[module.name] = f"{stem}.vmfb"
        with progress.phase(f"Compile {files[module.name]}"):
            linked = module.link()
            if emit_mlir:
                emit_mlir.mkdir(parents=True, exist_ok=True)
                for entry, stablehlo in module.functions.items():
                    (emit_mlir / f"{stem}.{entry}.stablehlo.mlir").write_text(stablehlo, "utf-8")
                (emit_mlir / f"{stem}.linked.mlir").write_text(linked, "utf-8")
            output = staging / files[module.name]
            if compile_cached(linked, target, output, module.name == "language", cache):
                progress.note(f"{output.name} comes from the module cache")
    return manifest.Build(
        target=target.name, architecture=target.architecture, features=target.features, **files
    )


def _describe(path: Path) -> manifest.File:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return manifest.File(size=path.stat().st_size, sha256=digest)
