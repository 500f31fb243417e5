"""Time per kernel, from the profiler in IREE's own tools; its Python bindings have none."""

import json
import subprocess
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path

from vlmc.artifact import Artifact
from vlmc.errors import VlmcError
from vlmc.manifest import WEIGHTS_FILE, WEIGHTS_SCOPE, WORKER_STACK_BYTES, Entry, Tensor

_ELEMENTS = {"float16": "f16", "float32": "f32", "int32": "i32"}


def profile_kernels(artifact: Artifact, threads: int) -> dict[str, dict[str, float]]:
    """Seconds by kernel for a decode step, a prefill chunk and a block of the tower."""
    build, language = artifact.runnable_build(), artifact.manifest.language
    # The tool allocates one page and one slot, so every row of the page table is page 0.
    state = [
        tensor.model_copy(update={"shape": (1, *tensor.shape)})
        for layer in language.layers
        for tensor in layer.tensors
    ]
    decode, prefill = language.buckets[0], language.buckets[-1]
    step = {"wanted_live": 1, "cache_index": min(255, language.context - 1)}
    tower = artifact.manifest.vision.buckets[:2][-1]
    works = {
        "decode step": (build.language, decode.tokens, state, step | {"live": 1}),
        f"prefill of {prefill.rows} rows": (
            build.language,
            prefill.tokens,
            state,
            step | {"live": prefill.rows},
        ),
        f"tower block of {tower.rows} patches": (
            build.vision,
            tower.stages[1],
            [],
            {"live": tower.rows, "hidden": 1},
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        weights = artifact.path / WEIGHTS_FILE
        if artifact.path.is_file():  # the tool cannot read inside an archive
            (weights := Path(folder, WEIGHTS_FILE)).write_bytes(artifact.map(WEIGHTS_FILE))
        return {
            work: _kernel_seconds(artifact.read(module), weights, entry, pools, fills, threads)
            for work, (module, entry, pools, fills) in works.items()
        }


def _kernel_seconds(
    module: bytes,
    weights: Path,
    entry: Entry,
    state: Sequence[Tensor],
    fills: Mapping[str, int],
    threads: int,
) -> dict[str, float]:
    """Seconds in each kernel for one call of `entry`, whose inputs hold `fills` or zeros."""
    inputs = [_input_flag(tensor, fills.get(tensor.name, 0)) for tensor in (*entry.inputs, *state)]
    with tempfile.TemporaryDirectory() as folder:
        code, recording = Path(folder, "module.vmfb"), Path(folder, "profile")
        code.write_bytes(module)
        _run_tool(
            "iree-benchmark-module",
            "--device=local-task",
            f"--task_topology_group_count={threads}",
            f"--task_worker_stack_size={WORKER_STACK_BYTES}",
            f"--module={code}",
            f"--parameters={WEIGHTS_SCOPE}={weights}",
            f"--function={entry.function.partition('.')[2]}",
            "--benchmark_min_time=0.5s",
            "--device_profiling_mode=host-execution,executable-metadata",
            f"--device_profiling_output={recording}",
            *inputs,
        )
        report = _run_tool("iree-profile", "statistics", "--format=jsonl", str(recording))
    rows = [json.loads(line) for line in report.splitlines()]
    kernels = [row for row in rows if row.get("row_type") == "host_execution_function"]
    calls = min(row["sample_count"] for row in kernels)  # some kernel of each entry runs once
    seconds: Counter[str] = Counter()
    for row in kernels:
        seconds[row["function_name"]] += row["total_duration_ns"]
    return {name: total / calls / 1e9 for name, total in seconds.most_common()}


def _input_flag(tensor: Tensor, fill: int) -> str:
    values = str(fill)
    if tensor.name == "windows":  # of 64 patches; an empty one would not be valid
        values = " ".join(f"{row & -64} {(row & -64) + 64}" for row in range(tensor.shape[0]))
    return f"--input={'x'.join(map(str, tensor.shape))}x{_ELEMENTS[tensor.dtype]}={values}"


def _run_tool(name: str, *arguments: str) -> str:
    tool = str(files("iree._runtime_libs") / name)
    result = subprocess.run([tool, *arguments], capture_output=True, text=True, check=False)
    if result.returncode:
        raise VlmcError(f"{name} failed: {result.stderr.strip()[-300:]}")
    return result.stdout
