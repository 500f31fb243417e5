"""The phases that turn a checkpoint into an artifact."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from pydantic import ValidationError

from vlmc.artifact import manifest
from vlmc.artifact.formats import FORMAT_VERSION, dump_manifest, required_features
from vlmc.artifact.hub import checkpoint_folder, describe_source, model_name
from vlmc.errors import VlmcError, describe_invalid
from vlmc.progress import Progress
from vlmc_compiler.checkpoint.chat import read_text_assets
from vlmc_compiler.checkpoint.hf import read_source
from vlmc_compiler.codegen.iree import compile_cached
from vlmc_compiler.codegen.tracing import Tracer, trace_language, trace_vision
from vlmc_compiler.cpu.self_test import self_test
from vlmc_compiler.cpu.target import CpuTarget
from vlmc_compiler.staging import require_replaceable, staged
from vlmc_compiler.targets import choose_targets, runnable_targets
from vlmc_compiler.weights.file import stored_bytes, write_weights
from vlmc_compiler.weights.pack import Parameter
from vlmc_compiler.weights.recipe import Quant, QuantRecipe
from vlmc_graphs.families import read_model
from vlmc_graphs.model import VisionLanguageModel
from vlmc_graphs.readers.config import ModelError


@dataclass(frozen=True)
class _Traced:
    language: manifest.Language
    vision: manifest.Vision
    modules: Sequence[Tracer]

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {k: v for m in self.modules for k, v in m.calls.parameters.items()}

    @property
    def matrix_formats(self) -> dict[str, str]:
        return {name: p.layout.format.name for name, p in self.parameters.items() if p.layout}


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
    name = model_name(model)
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
            if target.needs_self_test and target in runnable_targets():
                with progress.phase(f"Test the {target.name} kernels on this CPU"):
                    self_test(target, quant)
            with progress.phase(f"Trace for {target.name}"):
                traced = _trace(graphs, recipe, target, quant)
            builds.append(_build(traced, target, staging, emit_mlir, module_cache, progress))
        total = sum(map(stored_bytes, traced.parameters.values()))
        with progress.phase("Pack weights", total) as advance:
            write_weights(staging / manifest.WEIGHTS_FILE, traced.parameters, advance)
        with progress.phase("Write manifest"):
            (staging / manifest.TOKENIZER_FILE).write_text(text.tokenizer, "utf-8")
            (staging / manifest.TEMPLATE_FILE).write_text(text.template, "utf-8")
            described = manifest.Manifest(
                format=FORMAT_VERSION,
                requires=required_features(traced.language, traced.vision),
                vlmc_version=version("vlmc"),
                iree_version=version("iree-base-compiler"),
                name=name,
                architecture=source.config.text("model_type"),
                source=describe_source(model, folder),
                quant=quant,
                language=traced.language,
                vision=traced.vision,
                text=text.settings,
                builds=tuple(builds),
                matrices={manifest.WEIGHTS_FILE: traced.matrix_formats},
                files={path.name: _describe(path) for path in sorted(staging.iterdir())},
            )
            (staging / manifest.MANIFEST_FILE).write_text(dump_manifest(described), "utf-8")
    return output


def _trace(
    graphs: VisionLanguageModel, recipe: manifest.ImageRecipe, target: CpuTarget, quant: Quant
) -> _Traced:
    formats = QuantRecipe(quant, len(graphs.decoder.layers))
    language = Tracer("language", target, formats)
    vision = Tracer("vision", target, formats.for_tower())
    row_width = graphs.decoder.width * len(graphs.tower.features)
    return _Traced(
        trace_language(language, graphs.decoder, row_width),
        trace_vision(vision, graphs.tower, recipe, graphs.image_token),
        (language, vision),
    )


def _build(
    traced: _Traced,
    target: CpuTarget,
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
        target=target.name,
        device=target.device,
        architecture=target.architecture,
        features=target.features,
        weights=manifest.WEIGHTS_FILE,
        **files,
    )


def _describe(path: Path) -> manifest.File:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return manifest.File(size=path.stat().st_size, sha256=digest)
