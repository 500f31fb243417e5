"""Builds OpenAI's response objects, whole and as chunks, from a request's events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from vlmc.engine.request import Logprobs, TextDelta
from vlmc.results import Generation
from vlmc.server.openai.output_parser import Delta, OutputParser

Json = dict[str, Any]
TokenBytes = Callable[[int], bytes]


class ResponseBuilder(ABC):
    """A whole response is made from the same choices as a stream, so the two cannot differ."""

    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, token_bytes: TokenBytes) -> None:
        identity = f"{self.prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._token_bytes = token_bytes

    def opening(self) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def choices(self, event: TextDelta | Generation) -> Iterator[Json]: ...

    @abstractmethod
    def _merge(self, choices: Sequence[Json]) -> Json: ...

    def chunk(self, choice: Json) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [_complete(choice)]}

    def usage_chunk(self, result: Generation) -> Json:
        return self._head | {"object": self.chunk_object, "choices": []} | _figures(result)

    def whole(self, choices: Sequence[Json], result: Generation) -> Json:
        ending = {
            key: choices[-1][key] for key in ("finish_reason", "choices") if key in choices[-1]
        }
        choice = _complete(self._merge(choices) | ending)
        return self._head | {"object": self.whole_object, "choices": [choice]} | _figures(result)

    def _token(self, token: int, logprob: float) -> Json:
        raw = self._token_bytes(token)
        return {"token": raw.decode(errors="replace"), "logprob": logprob, "bytes": list(raw)}


class ChatResponseBuilder(ResponseBuilder):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, token_bytes: TokenBytes, parser: OutputParser) -> None:
        super().__init__(model, token_bytes)
        self._parser = parser

    def opening(self) -> Iterator[Json]:
        yield {"delta": {"role": "assistant", "content": ""}}

    def choices(self, event: TextDelta | Generation) -> Iterator[Json]:
        if isinstance(event, Generation):
            yield from ({"delta": delta} for delta in self._parser.finish())
            called = self._parser.calls and event.finish_reason == "stop"
            reason = "tool_calls" if called else event.finish_reason
            labels = {"choices": event.choices} if event.choices else {}
            yield {"delta": {}, "finish_reason": reason} | labels
            return
        choices: list[Json] = [{"delta": delta} for delta in self._parser.feed(event.text)]
        if event.logprobs:
            choices = choices or [{"delta": {}}]
            choices[0]["logprobs"] = {"content": [self._logprobs(event.logprobs)]}
        yield from choices

    def _logprobs(self, logprobs: Logprobs) -> Json:
        top = [self._token(*other) for other in logprobs.top]
        return self._token(logprobs.token, logprobs.logprob) | {"top_logprobs": top}

    def _merge(self, choices: Sequence[Json]) -> Json:
        deltas: list[Delta] = [choice["delta"] for choice in choices]
        content, reasoning = (
            "".join(delta.get(key, "") for delta in deltas)
            for key in ("content", "reasoning_content")
        )
        message: Json = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls := [call for delta in deltas for call in delta.get("tool_calls", ())]:
            unnumbered = [{k: v for k, v in call.items() if k != "index"} for call in calls]
            message |= {"content": content or None, "tool_calls": unnumbered}
        return {"message": message, "logprobs": _joined_logprobs(choices)}


class CompletionResponseBuilder(ResponseBuilder):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _offset = 0

    def choices(self, event: TextDelta | Generation) -> Iterator[Json]:
        if isinstance(event, Generation):
            yield {"text": "", "finish_reason": event.finish_reason}
            return
        choice: Json = {"text": event.text}
        if logprobs := event.logprobs:
            top = {self._token(*other)["token"]: other[1] for other in reversed(logprobs.top)}
            choice["logprobs"] = {
                "tokens": [self._token(logprobs.token, logprobs.logprob)["token"]],
                "token_logprobs": [logprobs.logprob],
                "top_logprobs": [top],
                "text_offset": [self._offset],
            }
        self._offset += len(event.text)
        yield choice

    def _merge(self, choices: Sequence[Json]) -> Json:
        text = "".join(choice["text"] for choice in choices)
        return {"text": text, "logprobs": _joined_logprobs(choices)}


def _complete(choice: Json) -> Json:
    return {"index": 0, "logprobs": None, "finish_reason": None} | choice


def _joined_logprobs(choices: Sequence[Json]) -> Json | None:
    parts = [choice["logprobs"] for choice in choices if "logprobs" in choice]
    return {key: [x for part in parts for x in part[key]] for key in parts[0]} if parts else None


def _figures(result: Generation) -> Json:
    fields = asdict(result)
    return {key: fields[key] for key in ("usage", "timings", "images", "notices")}
