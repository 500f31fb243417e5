"""The Python API."""

import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Self, TypedDict, Unpack

from vlmc.artifact.reader import open_artifact
from vlmc.engine.engine import Engine
from vlmc.engine.request import Event, Request, TextDelta
from vlmc.engine.sampling import choose_sampling
from vlmc.errors import VlmcError
from vlmc.limits import Limits
from vlmc.prompt.messages import Message, read_messages
from vlmc.results import Generation

DEFAULT_MAX_TOKENS = 1024


class Options(TypedDict, total=False):
    """None, like leaving an option out, means its default."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    max_image_tokens: int | None
    think: bool


class Stream(Iterator[str]):
    """The answer in parts, which join to `result.text`. Closing it early ends the request."""

    def __init__(self, engine: Engine, request: Request, events: deque[Event]) -> None:
        self._engine, self._request, self._events = engine, request, events
        self._result: Generation | None = None
        self.notices = [notice for image in request.prompt.images for notice in image.notices]
        engine.submit(request)

    def __next__(self) -> str:
        while self._result is None and not self._request.cancelled:
            if not self._events:
                self._engine.step()
                continue
            event = self._events.popleft()
            if isinstance(event, TextDelta):
                return event.text
            if isinstance(event, Generation):
                self._result = event
            else:
                self.close()
                raise event
        raise StopIteration

    @property
    def result(self) -> Generation:
        """Runs the request to its end."""
        deque(self, maxlen=0)
        if self._result is None:
            raise VlmcError("the stream was closed before its answer was complete")
        return self._result

    def close(self) -> None:
        self._request.cancelled = True

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Model:
    """Made by `load`. Requests from several threads are batched."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def generate(self, messages: Sequence[Message], **options: Unpack[Options]) -> Generation:
        with self.stream(messages, **options) as stream:
            return stream.result

    def stream(self, messages: Sequence[Message], **options: Unpack[Options]) -> Stream:
        """Bad messages, images or options fail here, before anything runs."""
        started, engine = time.perf_counter(), self._engine
        engine.require_own_process()
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unknown option {min(unknown)!r}")
        budget, think = options.pop("max_image_tokens", None), options.pop("think", False)
        if budget is not None and (not isinstance(budget, int) or budget < 1):
            raise VlmcError("max_image_tokens must be a whole number, at least 1")
        if options.get("max_tokens") is None:
            options["max_tokens"] = DEFAULT_MAX_TOKENS
        sampling = choose_sampling(engine.manifest.text.sampling, **options)
        conversation = read_messages(messages, limits=engine.limits)
        prompt = engine.prompts.from_chat(conversation, budget, bool(think))
        events: deque[Event] = deque()
        request = Request(prompt, sampling, engine.prompts.tokenizer, events.append, started)
        return Stream(engine, request, events)


def load(
    path: str | os.PathLike[str] | None,
    *,
    threads: int | None = None,
    context: int | None = None,
    limits: Limits | None = None,
    speculate: bool = True,
) -> Model:
    """Open an artifact: a folder, a packed file or a hub id. None is the one under artifacts/."""
    artifact = open_artifact(path)
    return Model(
        Engine(artifact, threads=threads, context=context, limits=limits, speculate=speculate)
    )
