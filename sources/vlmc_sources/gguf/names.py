"""Chooses among GGUF files by their names, so that only the chosen ones need download."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from vlmc.errors import VlmcError

ARCHITECTURES = (
    "llama",
    "qwen2",
    "qwen2vl",
    "qwen3vl",
    "qwen3vlmoe",
    "qwen35",
    "qwen35moe",
    "gemma4",
)
_DEFAULT_TAG = "Q4_K_M"  # as in llama.cpp
_MMPROJ_TAGS = ("F16", "BF16", "F32", "Q8_0")  # in order of preference
_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")


def require_supported(architecture: str, where: str) -> None:
    if architecture not in (*ARCHITECTURES, "clip"):
        supported = ", ".join(ARCHITECTURES)
        raise VlmcError(f"{where} has the architecture {architecture:.40}; vlmc reads {supported}")


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_mmproj(name: str) -> bool:
    return is_gguf(name) and "mmproj" in PurePosixPath(name).name.lower()


def model_stem(name: str) -> str:
    base = _SPLIT.sub("", PurePosixPath(name).name)
    return base[: -len(".gguf")] if is_gguf(base) else base


def split_files(name: str) -> list[str]:
    """All the files of which this is one."""
    if not (match := _SPLIT.search(name)):
        return [name]
    return [_SPLIT.sub(f"-{n:05}-of-{match[2]}", name) for n in range(1, int(match[2]) + 1)]


def choose_text(listing: Sequence[str], tag: str | None, where: str) -> str:
    models = sorted({split_files(name)[0] for name in listing if _is_text(name)})
    if not models:
        raise VlmcError(f"{where} has no GGUF file of a language model")
    if len(models) == 1 and not tag:
        return models[0]
    if len(chosen := _tagged(models, tag or _DEFAULT_TAG)) > 1:
        # Q4_K_M also ends UD-Q4_K_M, and of the two it means the plain one.
        chosen = [name for name in chosen if not _tagged([name], f"UD-{tag or _DEFAULT_TAG}")]
    if len(chosen) != 1:
        problem = f"has no single file of the type {tag}" if tag else "has several GGUF models"
        stems = ", ".join(map(model_stem, models))
        raise VlmcError(f"{where} {problem}; add :TYPE for one of {stems:.600}")
    return chosen[0]


def choose_mmproj(listing: Sequence[str], text: str, where: str) -> str:
    found = sorted(filter(is_mmproj, listing))
    if not found:
        raise VlmcError(
            f"{where} has no mmproj file, so {model_stem(text)} is text only; "
            "vlmc needs a vision-language model's mmproj too, so give it with --mmproj"
        )
    best = next((chosen for tag in _MMPROJ_TAGS if (chosen := _tagged(found, tag))), found)
    if len(best) > 1:
        raise VlmcError(f"{where} has {' and '.join(best):.400}; choose one with --mmproj")
    return best[0]


def _is_text(name: str) -> bool:
    base = PurePosixPath(name).name.lower()
    return (
        is_gguf(name) and not is_mmproj(name) and not re.search(r"^mtp-|^imatrix|imatrix\.", base)
    )


def _tagged(files: Sequence[str], tag: str) -> list[str]:
    ending = re.compile(rf"(^|[-._]){re.escape(tag)}$", re.IGNORECASE)
    return [name for name in files if ending.search(model_stem(name))]
