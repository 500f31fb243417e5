"""Turns a command's arguments into messages."""

import sys
from collections.abc import Sequence
from typing import Any

from vlmc.images.decode import read_bounded
from vlmc.limits import Limits

Part = dict[str, Any]


def opening(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def user_message(images: Sequence[Part], text: str) -> dict[str, Any]:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}]}


def image_parts(paths: Sequence[str], limits: Limits) -> list[Part]:
    name = "standard input"
    piped = read_bounded(sys.stdin.buffer, name, limits) if "-" in paths else None
    standard_input = {"type": "image", "image": piped, "name": name}
    return [standard_input if path == "-" else {"type": "image", "image": path} for path in paths]
