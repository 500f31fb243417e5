"""Runs compiled vision-language models on a CPU. These names are the whole public API."""

from vlmc.api import Model, Stream, load
from vlmc.errors import VlmcError
from vlmc.limits import Limits
from vlmc.results import Generation

__all__ = ["Generation", "Limits", "Model", "Stream", "VlmcError", "load"]
