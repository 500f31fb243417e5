"""What this machine's CPU and operating system support."""

import os
import platform
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
# How Linux and macOS spell the features that LLVM spells otherwise.
_LLVM_NAMES = {
    "abm": "lzcnt",
    "asimd": "neon",
    "asimddp": "dotprod",
    "avx1.0": "avx",
    "avx512_vnni": "avx512vnni",
    "bmi1": "bmi",
    "feat_dotprod": "dotprod",
    "pni": "sse3",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
}


def architecture() -> str:
    machine = platform.machine().lower()
    return _ARCHITECTURES.get(machine, machine)


@cache
def features() -> frozenset[str]:
    """The system's own list, which leaves out what the CPU has but the system does not enable."""
    if platform.system() == "Darwin":
        command = ["/usr/sbin/sysctl", "machdep.cpu", "hw.optional"]
        names = parse_sysctl(subprocess.run(command, capture_output=True, text=True).stdout)
    else:
        cpuinfo = Path("/proc/cpuinfo")
        names = parse_cpuinfo(cpuinfo.read_text() if cpuinfo.exists() else "")
    return names | {"neon"} if architecture() == "aarch64" else names


def parse_cpuinfo(text: str) -> frozenset[str]:
    fields = (line.partition(":") for line in text.splitlines())
    cores = [set(value.split()) for key, _, value in fields if key.strip() in ("flags", "Features")]
    return _as_llvm(set.intersection(*cores) if cores else ())


def parse_sysctl(text: str) -> frozenset[str]:
    names = []
    for key, _, value in (line.lower().partition(":") for line in text.splitlines()):
        if key.endswith("features"):
            names += value.split()
        elif key.startswith("hw.optional.") and value.strip() == "1":
            names.append(key.rpartition(".")[2])
    return _as_llvm(names)


def missing(wanted_architecture: str, wanted_features: Iterable[str]) -> list[str]:
    if wanted_architecture != architecture():
        return [f"the {wanted_architecture} architecture"]
    return [feature for feature in wanted_features if feature not in features()]


def default_threads() -> int:
    """One for each physical core that this process may use, within its cgroup's CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = {
        _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(len(cores), -(-int(quota) // int(period))) if quota.isdigit() else len(cores)


def _as_llvm(names: Iterable[str]) -> frozenset[str]:
    return frozenset(_LLVM_NAMES.get(name, name) for name in names)


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
