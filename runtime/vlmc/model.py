"""The Python API."""

import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Self, TypedDict, Unpack

from vlmc.artifact import open_artifact
from vlmc.engine import Engine
from vlmc.errors import VlmcError
from vlmc.job import Event, Job, Piece
from vlmc.limits import Limits
from vlmc.messages import Message, read_messages
from vlmc.results import Generation
from vlmc.sampling import choose_sampling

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
    """The answer's pieces, which join to `result.text`. Closing it early ends the request."""

    def __init__(self, engine: Engine, job: Job, events: deque[Event]) -> None:
        self._engine, self._job, self._events = engine, job, events
        self._result: Generation | None = None
        self.notices = [notice for image in job.prompt.images for notice in image.notices]
        engine.submit(job)

    def __next__(self) -> str:
        while self._result is None and not self._job.cancelled:
            if not self._events:
                self._engine.step()
            elif isinstance(event := self._events.popleft(), Piece):
                return event.text
            elif isinstance(event, Generation):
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
        self._job.cancelled = True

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
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unknown option {min(unknown)!r}")
        budget, think = options.pop("max_image_tokens", None), options.pop("think", False)
        if budget is not None and (not isinstance(budget, int) or budget < 1):
            raise VlmcError("max_image_tokens must be a whole number, at least 1")
        if options.get("max_tokens") is None:
            options["max_tokens"] = DEFAULT_MAX_TOKENS
        sampling = choose_sampling(engine.manifest.text.sampling, **options)
        prompt = engine.prompts.from_chat(read_messages(messages), budget, bool(think))
        events: deque[Event] = deque()
        job = Job(prompt, sampling, engine.prompts.tokenizer, events.append, started)
        return Stream(engine, job, events)


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    context: int | None = None,
    limits: Limits | None = None,
    speculate: bool = True,
) -> Model:
    """Open an artifact: a folder, a packed file, or a hub id."""
    return Model(Engine(open_artifact(path), threads, context, limits=limits, speculate=speculate))
