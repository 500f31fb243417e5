"""Time per kernel, from the profiler in IREE's own tools; its Python bindings have none."""

import json
import subprocess
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path

from vlmc.errors import VlmcError
from vlmc.manifest import WEIGHTS_SCOPE, WORKER_STACK_BYTES, Entry, Tensor

_ELEMENTS = {"float16": "f16", "float32": "f32", "int32": "i32"}


def kernel_seconds(
    module: bytes,
    weights: Path,
    entry: Entry,
    state: Sequence[Tensor],
    fills: Mapping[str, float],
    threads: int,
) -> dict[str, float]:
    """Seconds in each kernel for one call of `entry`, whose inputs hold `fills` or zeros."""
    inputs = [
        f"--input={'x'.join(map(str, t.shape))}x{_ELEMENTS[t.dtype]}={fills.get(t.name, 0)}"
        for t in (*entry.inputs, *state)
    ]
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


def _run_tool(name: str, *arguments: str) -> str:
    tool = str(files("iree._runtime_libs") / name)
    result = subprocess.run([tool, *arguments], capture_output=True, text=True, check=False)
    if result.returncode:
        raise VlmcError(f"{name} failed: {result.stderr.strip()[-300:]}")
    return result.stdout
