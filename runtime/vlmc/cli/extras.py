"""Loads the packages of an optional extra, only when its command is called."""

import importlib
from types import ModuleType

from vlmc.errors import VlmcError


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise VlmcError(
            f"`vlmc {extra}` needs {error.name}; install vlmc with its extra: vlmc[{extra}]"
        ) from None
