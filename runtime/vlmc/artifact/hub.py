"""Finds a model in a local folder or on the Hugging Face Hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from vlmc.artifact.manifest import Source
from vlmc.errors import VlmcError, first_line

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CHECKPOINT_FILES = ("*.json", "*.jinja", "merges.txt", "model*.safetensors")


def checkpoint_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists():
        raise VlmcError(f"{model} is a file; give the folder that holds config.json")
    if not is_hub_id(model):
        raise VlmcError(f"{model} is neither a folder nor a hub id (owner/name)")
    return download(model, _CHECKPOINT_FILES)


def describe_source(model: str, folder: Path) -> Source:
    """`folder` is what `checkpoint_folder` gave. No local path is recorded."""
    if Path(model).is_dir():
        return Source(kind="folder", name=model_name(model))
    return Source(kind="hub", name=model, revision=folder.name)  # a snapshot is named by its commit


def model_name(model: str) -> str:
    is_relative_name = model.rstrip("/").endswith(".")
    return Path(model).resolve().name if is_relative_name else Path(model).name


def is_hub_id(name: str) -> bool:
    """A name under a folder that exists here is a mistyped path, and stays off the network."""
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).parent.is_dir()


def download(repository: str, patterns: Sequence[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=list(patterns)))
    except errors.GatedRepoError:
        problem = "is gated; accept its terms on its hub page, then run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a hub repository; check its spelling or `hf auth login`"
    except Exception as error:  # each HTTP client has its own errors
        problem = f"cannot be downloaded; check the network or give a folder ({first_line(error)})"
    raise VlmcError(f"{repository} {problem}")
