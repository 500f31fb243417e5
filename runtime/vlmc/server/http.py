"""uvicorn, with a bound on how long a client or a drain can keep it waiting."""

import asyncio
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from vlmc.server.access_log import AccessLog
from vlmc.server.connections import failed_ending, refusal
from vlmc.server.errors import ApiError

_TICK_SECONDS = 0.1
_LAST_WORDS_SECONDS = 0.5  # for the requests that a drain cuts off to say so


class HttpServer(uvicorn.Server):
    """A signal, or a dead engine, starts the drain. A second signal ends it."""

    def __init__(
        self, app: ASGIApp, stall_seconds: int, drain_seconds: int, is_dead: Callable[[], bool]
    ) -> None:
        protocol = type("Connection", (_Connection,), {"stall_seconds": stall_seconds})
        logged = AccessLog(_EndingCleanly(app))
        config = uvicorn.Config(
            logged, http=protocol, ws="none", lifespan="off", log_config=None, access_log=False
        )
        super().__init__(config)
        self._drain_seconds, self._is_dead = drain_seconds, is_dead

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            self._drain_seconds = 0
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        if self._is_dead():
            self.should_exit, self._drain_seconds = True, 1
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining, started = asyncio.ensure_future(super().shutdown(sockets)), time.monotonic()
        while not draining.done() and time.monotonic() - started < self._drain_seconds:
            await asyncio.wait([draining], timeout=_TICK_SECONDS)
        for task in self.server_state.tasks:
            task.cancel()
        await asyncio.wait([draining], timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining


@dataclass(frozen=True)
class _EndingCleanly:
    """Tells a request that the drain has cut it off."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def watch(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await self.app(scope, receive, watch)
        except asyncio.CancelledError:
            error = ApiError(503, "the server is stopping")
            if has_begun:
                await send(failed_ending(scope, error))
            else:
                await refusal(scope, error)(scope, receive, send)


class _Connection(H11Protocol):
    """Drops a client that stops reading, or that never gets to the end of a request's headers."""

    stall_seconds: int

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that nothing is added while any is unsent
        self._state: object = None
        self._since = time.monotonic()
        self._watchdog = self.loop.call_soon(self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        super().connection_lost(exc)

    def _check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_served = self.cycle is not None and not self.cycle.response_complete
        state = unsent, self.cycle
        if state != self._state or (is_served and not unsent):
            self._state, self._since = state, time.monotonic()
        if time.monotonic() - self._since >= self.stall_seconds:
            self.transport.abort()
        else:
            self._watchdog = self.loop.call_later(self.stall_seconds / 4, self._check)

    def resume_writing(self) -> None:
        self._since = time.monotonic()
        super().resume_writing()
