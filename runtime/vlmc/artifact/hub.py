"""Downloads from the Hugging Face Hub."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vlmc.errors import VlmcError, first_line

_TAG = r"(?::([\w.-]+))?"
_HUB_ID = re.compile(rf"(\w[\w.-]*/\w[\w.-]*){_TAG}(?:@([^:\s]+))?{_TAG}")

# Looking for an artifact in a checkpoint's repository finds nothing, which is no cause to warn.
logging.getLogger("huggingface_hub._snapshot_download").addFilter(
    lambda record: not record.getMessage().startswith("No files matched")
)


class HubId(NamedTuple):
    """owner/name, with perhaps :TYPE for one of its GGUF files, and @revision."""

    repository: str
    tag: str | None = None
    revision: str | None = None

    @classmethod
    def parse(cls, name: str) -> "HubId":
        match = _HUB_ID.fullmatch(name)
        assert match, "see is_hub_id"
        repository, tag, revision, later_tag = match.groups()
        return cls(repository, tag or later_tag, revision)


def is_hub_id(name: str) -> bool:
    """A name under a folder that exists here is a mistyped path, and stays off the network."""
    return bool(_HUB_ID.fullmatch(name)) and not Path(name.partition("/")[0]).is_dir()


def download(wanted: HubId, patterns: Sequence[str]) -> Path:
    """Gives the snapshot's folder. Offline, that is whatever the cache has of it."""
    from huggingface_hub import errors, snapshot_download

    repository, _, revision = wanted
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=[*patterns]))
    except errors.GatedRepoError:
        problem = "is gated; accept its terms on its hub page, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}; give a branch, a tag or a commit"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a hub repository; check its spelling or `hf auth login`"
    except Exception as error:  # each HTTP client has its own errors
        problem = f"cannot be downloaded; check the network or give a folder ({first_line(error)})"
    raise VlmcError(f"{repository} {problem}")


class Listing(NamedTuple):
    files: list[str]
    gguf_architecture: str | None  # if the hub has read one


def look_up(wanted: HubId) -> Listing | None:
    """None if the hub does not answer, for a caller that can go by the cache."""
    from huggingface_hub import model_info

    try:
        info = model_info(wanted.repository, revision=wanted.revision)
    except Exception:  # each HTTP client has its own errors
        return None
    files = [sibling.rfilename for sibling in info.siblings or ()]
    return Listing(files, (info.gguf or {}).get("architecture"))
