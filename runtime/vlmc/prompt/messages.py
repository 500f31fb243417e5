"""Reads chat messages, in the OpenAI or the transformers spelling, into one checked form."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from PIL import Image

from vlmc.bounded_json import JsonReader
from vlmc.errors import VlmcError
from vlmc.images.decode import ImageSource
from vlmc.limits import Limits

Message = Mapping[str, Any]
_ROLES = {"system", "developer", "user", "assistant", "tool"}
_DETAILS = (None, "auto", "low", "high")


@dataclass(frozen=True)
class Url:
    text: str


@dataclass(frozen=True)
class ImagePart:
    source: ImageSource | Url
    name: str  # for errors and notices
    low_detail: bool = False


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]  # as templates want them: content is always a list of parts
    images: list[ImagePart]


def read_messages(
    messages: Sequence[Message], allow_files: bool = True, limits: Limits | None = None
) -> Conversation:
    limits = limits or Limits()
    if not isinstance(messages, list | tuple) or not messages:
        raise VlmcError("messages must be a list of at least one message")
    if len(messages) > limits.messages:
        raise VlmcError(f"there are {len(messages):,} messages; the limit is {limits.messages:,}")
    conversation, arguments = Conversation([], []), JsonReader(limits)
    for number, message in enumerate(messages):
        where = f"messages[{number}]"
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str) or role not in _ROLES:
            raise VlmcError(f"{where} needs a role, one of {', '.join(sorted(_ROLES))}")
        if message.get("audio") is not None:
            raise VlmcError(f"{where} has audio, which vlmc does not take")
        parts = _read_content(message.get("content"), where, conversation.images, allow_files)
        read: dict[str, Any] = {"role": "system" if role == "developer" else role, "content": parts}
        if message.get("tool_calls"):
            read["tool_calls"] = _read_tool_calls(message["tool_calls"], where, arguments)
        if isinstance(reasoning := message.get("reasoning_content"), str):
            read["reasoning_content"] = reasoning
        conversation.messages.append(read)
    if (count := len(conversation.images)) > limits.images:
        raise VlmcError(f"the request has {count} images; the limit is {limits.images}")
    return Conversation(list(_join_system_messages(conversation.messages)), conversation.images)


def _join_system_messages(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Many templates read one system message only, and only its first part."""
    for role, adjacent in groupby(messages, lambda message: message["role"]):
        if role != "system":
            yield from adjacent
            continue
        group = list(adjacent)
        parts = [part for message in group for part in message["content"]]
        if all(part["type"] == "text" for part in parts):
            parts = [{"type": "text", "text": "\n\n".join(part["text"] for part in parts)}]
        yield group[-1] | {"content": parts}


def _read_content(
    content: object, where: str, images: list[ImagePart], allow_files: bool
) -> list[dict[str, str]]:
    if content is None or content == [] or isinstance(content, str):
        content = [{"type": "text", "text": content or ""}]
    if not isinstance(content, list | tuple):
        raise VlmcError(f"{where}.content must be a string or a list of parts")
    parts = []
    for number, part in enumerate(content):
        name = f"{where}.content[{number}]"
        if not isinstance(part, Mapping):
            raise VlmcError(f"{name} must be an object with a type")
        kind = str(part.get("type"))[:32]
        if kind == "text" and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
        elif kind in ("image", "image_url"):
            images.append(_read_image(part, name, allow_files))
            parts.append({"type": "image"})
        elif medium := next((m for m in ("audio", "video") if m in kind), None):
            raise VlmcError(f"{name} is {medium}, which vlmc does not take")
        elif kind == "text":
            raise VlmcError(f"{name}.text must be a string")
        else:
            raise VlmcError(f"{name} has type {kind!r:.40}; use text, image or image_url")
    return parts


def _read_image(part: Mapping[str, Any], name: str, allow_files: bool) -> ImagePart:
    detail = part.get("detail")
    url: Any = part.get("image_url", part.get("url"))
    if isinstance(url, Mapping):
        detail = url.get("detail", detail)
        url = url.get("url")
    if detail not in _DETAILS:
        raise VlmcError(f"{name} has an unknown detail; use auto, low or high")
    if isinstance(url, str):
        return ImagePart(Url(url), name, detail == "low")
    source = part.get("image", part.get("path"))
    if not allow_files or not isinstance(source, str | os.PathLike | bytes | Image.Image):
        wanted = "an image (a path, bytes or a PIL image) or " if allow_files else ""
        raise VlmcError(f"{name} needs {wanted}an image_url")
    if isinstance(source, str) and source[:8].lower().startswith(("data:", "http://", "https://")):
        return ImagePart(Url(source), name, detail == "low")
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
    return ImagePart(source, str(part.get("name", name)), detail == "low")


def _read_tool_calls(calls: Any, where: str, reader: JsonReader) -> list[dict[str, Any]]:
    def parse(arguments: object) -> object:
        if not isinstance(arguments, str):
            return arguments
        return reader.read(arguments or "{}", f"{where}.tool_calls")

    try:
        functions = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        parsed = [(name, parse(arguments)) for name, arguments in functions]
    except (TypeError, KeyError, ValueError):
        parsed = []
    if not parsed or not all(isinstance(n, str) and isinstance(a, dict) for n, a in parsed):
        raise VlmcError(f"{where}.tool_calls must be functions with a name and JSON arguments")
    return [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in parsed]
