"""Runs an engine on its own thread, behind a bounded queue."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from vlmc.engine.engine import Engine
from vlmc.engine.request import Request
from vlmc.server.openai.errors import ApiError

_DEAD = "the engine has failed, and the server is stopping"


class EngineWorker:
    """Its methods belong to the event loop's thread."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine, self._max_queue = engine, max_queue
        self.is_dead = False
        self._admitted = 0
        self._stopping = False
        self._work = threading.Event()
        self._thread = threading.Thread(target=self._run, name="vlmc-engine", daemon=True)
        self._thread.start()

    @property
    def queue_depth(self) -> int:
        return max(self._admitted - self.engine.active, self.engine.queued)

    def health(self) -> dict[str, object]:
        return {
            "status": "failed" if self.is_dead else "ok",
            "active_sequences": self.engine.active,
            "queue_depth": self.queue_depth,
        }

    @contextmanager
    def admission(self) -> Iterator[None]:
        """Held from when a request's body has arrived until its answer is complete."""
        if self.is_dead:
            raise ApiError(503, _DEAD)
        if self.queue_depth >= self._max_queue:
            raise ApiError(429, f"{self._max_queue} requests are already waiting; try again soon")
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    @contextmanager
    def running(self, request: Request) -> Iterator[None]:
        self.engine.submit(request)
        self._work.set()
        if self.is_dead:
            raise ApiError(503, _DEAD)
        try:
            yield
        finally:
            request.cancel()

    def close(self) -> None:
        self._stopping = True
        self._work.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._work.clear()
                if not self.engine.step() and not self._stopping:
                    self._work.wait()
        except BaseException:
            logging.getLogger("vlmc").exception(_DEAD)
            self.is_dead = True
            self.engine.fail_all(ApiError(503, _DEAD))
