"""One request from its first byte to its last, ended at once if the client goes away."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from vlmc.engine.request import Event, Request
from vlmc.results import Generation
from vlmc.server.connections import read_body, unless
from vlmc.server.metrics import Metrics
from vlmc.server.openai.errors import ApiError
from vlmc.server.openai.prepare import PreparedRequest
from vlmc.server.openai.responses import Json
from vlmc.server.worker import EngineWorker

KEEP_ALIVE_SECONDS = 2.0
_DISCONNECTED = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class RequestHandler(Response):
    def __init__(
        self,
        worker: EngineWorker,
        metrics: Metrics,
        prepare: Callable[[bytes], Awaitable[PreparedRequest]],
    ) -> None:
        super().__init__()
        self._worker, self._metrics, self._prepare = worker, metrics, prepare
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, status, limits = send, 200, self._worker.engine.prompts.limits
        try:
            with self._worker.admission():
                body = await read_body(HttpRequest(scope, receive), limits.body_bytes)
                whole = await unless(receive(), ClientDisconnect(), self._answer(body))
            if whole is not None:
                await JSONResponse(whole)(scope, receive, send)
        except ClientDisconnect:
            status = _DISCONNECTED
        except Exception as error:
            api_error = ApiError.of(error)
            status = api_error.status
            if self._is_streaming:
                await self._emit(api_error.body())
            else:
                await api_error.response()(scope, receive, send)
        self._metrics.count_request(status)
        if self._is_streaming:
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _answer(self, body: bytes) -> Json | None:
        """The whole response, unless it was streamed."""
        started, loop = time.perf_counter(), asyncio.get_running_loop()
        prepared = await self._prepare(body)
        events: asyncio.Queue[Event] = asyncio.Queue()

        def listen(event: Event) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        tokenizer, response = self._worker.engine.prompts.tokenizer, prepared.response
        request = Request(
            prepared.prompt, prepared.sampling, tokenizer, listen, started, prepared.constraint
        )
        kept: list[Json] = []
        with self._worker.running(request):
            if prepared.body.stream:
                await self._send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
                self._is_streaming = True
            choices, event = response.opening(), None
            while True:
                for choice in choices:
                    if self._is_streaming:
                        await self._emit(response.chunk(choice))
                    else:
                        kept.append(choice)
                if isinstance(event, Generation):
                    break
                event = await self._next(events)
                if isinstance(event, Exception):
                    raise event
                choices = response.choices(event)
        self._metrics.count_result(event)
        if not self._is_streaming:
            return response.whole(kept, event)
        if prepared.body.stream_options.include_usage:
            await self._emit(response.usage_chunk(event))
        return None

    async def _next(self, events: asyncio.Queue[Event]) -> Event:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    return await events.get()
            if self._is_streaming:
                await self._write(": keep-alive")

    async def _emit(self, data: Json) -> None:
        await self._write(f"data: {json.dumps(data, separators=(',', ':'))}")

    async def _write(self, line: str) -> None:
        body = f"{line}\n\n".encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": True})
