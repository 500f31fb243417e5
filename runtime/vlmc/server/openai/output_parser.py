"""Sorts a streamed answer into reasoning, content and tool calls."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from vlmc.engine.detokenizer import open_ending
from vlmc.prompt.builder import THOUGHT_END
from vlmc.server.openai.requests import Function

_CALL_START, _CALL_END = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"<function=([^>]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)

Delta = dict[str, Any]


class OutputParser:
    """Its deltas add up to the same message however the text is cut up."""

    def __init__(
        self,
        thinking: bool = False,
        functions: Sequence[Function] = (),
        is_one_call: bool = False,
        several_calls: bool = True,
    ) -> None:
        self._functions = {function.name: function for function in functions}
        self._after_thought = "bare call" if is_one_call else "content"
        self._state = "thought" if thinking else self._after_thought
        self._several_calls = several_calls
        self._held = ""
        self._trims = False  # the blank lines after a thought or a call are layout
        self.calls = 0

    def feed(self, text: str) -> Iterator[Delta]:
        self._held += text
        while (mark := self._mark()) and mark in self._held:
            before, self._held = self._held.split(mark, 1)
            if self._state == "call":
                yield from self._call(before, _CALL_START + before + _CALL_END)
                self._state = "content"
            else:
                yield from self._say(before)
                self._trims = self._state == "thought" or self._trims
                self._state = self._after_thought if self._state == "thought" else "call"
        if self._state in ("thought", "content"):
            cut = open_ending(self._held, [mark] if mark else [])
            ready, self._held = self._held[:cut], self._held[cut:]
            yield from self._say(ready)

    def finish(self) -> Iterator[Delta]:
        if self._state in ("thought", "content"):
            yield from self._say(self._held)
        else:
            opening = _CALL_START if self._state == "call" else ""
            yield from self._call(self._held, opening + self._held)

    def _mark(self) -> str | None:
        if self._state == "content":
            return _CALL_START if self._functions else None
        return {"thought": THOUGHT_END, "call": _CALL_END}.get(self._state)

    def _say(self, text: str) -> Iterator[Delta]:
        if self._trims:
            text = text.lstrip()
        if text:
            self._trims = False
            yield {"reasoning_content" if self._state == "thought" else "content": text}

    def _call(self, body: str, written: str) -> Iterator[Delta]:
        """What does not parse as a call of an offered function stays text."""
        if (call := self._parse(body.strip())) is None:
            yield from self._say(written)
            return
        self._trims = True
        if self._several_calls or not self.calls:
            function = {"name": call[0], "arguments": json.dumps(call[1], ensure_ascii=False)}
            identity = {"index": self.calls, "id": f"call_{secrets.token_hex(12)}"}
            self.calls += 1
            yield {"tool_calls": [identity | {"type": "function", "function": function}]}

    def _parse(self, body: str) -> tuple[str, dict[str, Any]] | None:
        """Qwen3-VL writes a call as JSON, and Qwen3.5 as tags."""
        if (tags := _FUNCTION.fullmatch(body)) and tags[1] in self._functions:
            known = (self._functions[tags[1]].parameters or {}).get("properties")
            schemas = known if isinstance(known, dict) else {}
            pairs = _PARAMETER.findall(tags[2])
            return tags[1], {name: _typed(text, schemas.get(name)) for name, text in pairs}
        call = _json_or(body, None)
        if isinstance(call, dict) and str(call.get("name")) in self._functions:
            arguments = call.get("arguments", {})
            return (call["name"], arguments) if isinstance(arguments, dict) else None
        return None


def _typed(text: str, schema: object) -> object:
    """Tags do not quote strings, so only the schema can tell 7 from "7"."""
    options = [schema, *schema.get("anyOf", [])] if isinstance(schema, dict) else []
    types = [name for option in options for name in _type_names(option)]
    is_null = "null" in types and text in ("null", "None")
    if "string" in types and not is_null:
        return text
    return _json_or({"True": "true", "False": "false", "None": "null"}.get(text, text), text)


def _type_names(schema: object) -> list[object]:
    declared = schema.get("type") if isinstance(schema, dict) else None
    return declared if isinstance(declared, list) else [declared]


def _json_or(text: str, fallback: object) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return fallback
