"""Sends a request to the replica that already has its conversation or its image."""

import hashlib
from collections.abc import Mapping, Sequence

from cachetools import LRUCache

from vlmc.errors import VlmcError
from vlmc.limits import Limits
from vlmc.prompt.messages import Url, read_messages
from vlmc.server.openai.errors import ApiError
from vlmc.server.openai.requests import read_json

_REMEMBERED = 100_000


def affinity_keys(body: bytes | bytearray, limits: Limits) -> list[bytes]:
    """The conversation's opening, and then each image. A bad request has none."""
    try:
        fields = read_json(body, limits)
        if "messages" not in fields:
            return [_digest(str(fields["prompt"])[:1000])]
        conversation = read_messages(fields["messages"], allow_files=False, limits=limits)
    except (KeyError, ApiError, VlmcError):
        return []
    sources = (part.source for part in conversation.images)
    images = [_digest(source.text) for source in sources if isinstance(source, Url)]
    roles = [message["role"] for message in conversation.messages]
    opening = conversation.messages[: roles.index("user") + 1 if "user" in roles else None]
    shown = sum(part["type"] == "image" for message in opening for part in message["content"])
    return [_digest(repr((opening, images[:shown]))), *images]


class Affinities:
    def __init__(self) -> None:
        self._homes = LRUCache[bytes, int](_REMEMBERED)
        self._turn = 0

    def choose(self, keys: Sequence[bytes], loads: Mapping[int, int]) -> int:
        """`loads` has the requests in flight on each live replica. Ties take turns."""
        homes = (self._homes[key] for key in keys if self._homes.get(key) in loads)
        chosen = next(homes, None)
        if chosen is None:
            idlest = [number for number, load in loads.items() if load == min(loads.values())]
            if keys:  # a health check or a bad request takes no turn
                self._turn += 1
            chosen = idlest[self._turn % len(idlest)]
        for key in keys:
            self._homes[key] = chosen
        return chosen


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()[:16]
