"""Several answers to one prompt, which is computed once."""

import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from vlmc.engine.engine import Engine
from vlmc.engine.request import Constraint, Event, Request, TextDelta
from vlmc.engine.sampling import SamplingParams
from vlmc.prompt.prepared import PreparedPrompt

AT_ONCE = 8  # fewer than the cache has snapshots, so that the prompt's own is never evicted

Variant = tuple[SamplingParams, Constraint | None]


class Siblings(Request):
    """It is the first answer's request, and starts the others once the prompt is in the cache."""

    def __init__(
        self,
        engine: Engine,
        prompt: PreparedPrompt,
        count: int,
        variant: Callable[[int], Variant],
        listener: Callable[[int, Event], None],
        started: float,
    ) -> None:
        """`variant` and `listener` get each answer's number."""
        prompt = replace(prompt, is_shared=count > 1)
        self._engine, self._variant, self._report = engine, variant, listener
        self._waiting = deque(range(1, count))
        self._others: dict[int, Request] = {}
        sampling, constraint = variant(0)
        # Weakly, since a cycle would keep the prompt's images until the next collection.
        hear = partial(Siblings._hear, weakref.proxy(self), 0)
        super().__init__(prompt, sampling, engine.prompts.tokenizer, hear, started, constraint)

    def cancel(self) -> None:
        super().cancel()
        for request in list(self._others.values()):
            request.cancel()
        self._others.clear()

    def _hear(self, number: int, event: Event) -> None:
        if self.cancelled:
            return
        self._report(number, event)
        if isinstance(event, Exception):
            self.cancel()
            return
        if not isinstance(event, TextDelta):
            self._others.pop(number, None)
        while self._waiting and len(self._others) < AT_ONCE:
            self._start(self._waiting.popleft())

    def _start(self, number: int) -> None:
        sampling, constraint = self._variant(number)
        tokenizer, hear = self._engine.prompts.tokenizer, partial(self._hear, number)
        request = Request(self.prompt, sampling, tokenizer, hear, time.perf_counter(), constraint)
        self._others[number] = request
        self._engine.submit(request)
        if self.cancelled:  # from another thread, meanwhile
            request.cancel()
