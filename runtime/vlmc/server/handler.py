"""One request from its first byte to its last, ended at once if the client goes away."""

import asyncio
import io
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from vlmc.engine.request import Event, Request, TextDelta
from vlmc.memory import Claim
from vlmc.results import Generation
from vlmc.server import access_log
from vlmc.server.connections import read_body, request_claim, unless
from vlmc.server.metrics import Metrics
from vlmc.server.openai.errors import ApiError
from vlmc.server.openai.prepare import PreparedRequest
from vlmc.server.openai.responses import Json
from vlmc.server.worker import EngineWorker

KEEP_ALIVE_SECONDS = 1.0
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
        prepare: Callable[[bytearray, Claim], Awaitable[PreparedRequest]],
    ) -> None:
        super().__init__()
        self._worker, self._metrics, self._prepare = worker, metrics, prepare
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._line, engine = send, access_log.line_of(scope), self._worker.engine
        status = 200
        try:
            with request_claim(engine.memory.requests) as claim:
                body = await read_body(HttpRequest(scope, receive), engine.limits, claim)
                with self._worker.admission():
                    whole = await unless(receive(), ClientDisconnect, self._answer(body, claim))
            if whole is None:
                await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
            else:
                await whole(scope, receive, send)
        except ClientDisconnect:
            status = self._line.status = access_log.DISCONNECTED
        except Exception as error:
            api_error = ApiError.of(error)
            status = api_error.status
            self._line.fail(api_error)
            if self._is_streaming:
                await send({"type": "http.response.body", "body": api_error.stream_ending()})
            else:
                await api_error.response()(scope, receive, send)
        self._metrics.count_request(status)

    async def _answer(self, body: bytearray, claim: Claim) -> Response | None:
        """The whole response, unless it was streamed."""
        started, loop = time.perf_counter(), asyncio.get_running_loop()
        prepared = await self._prepare(body, claim)
        events: asyncio.Queue[Event] = asyncio.Queue()

        def listen(event: Event) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        request, response = (
            prepared.request(self._worker.engine, listen, started),
            prepared.response,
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
                event = await self._next(events, request)
                choices = response.choices(event)
        self._metrics.count_result(event)
        self._line.count(event)
        if not self._is_streaming and prepared.sampling.top_logprobs is None:
            return JSONResponse(response.whole(kept, event))
        if not self._is_streaming:
            return await asyncio.to_thread(_large_response, response.whole(kept, event))
        if prepared.body.stream_options.include_usage:
            await self._emit(response.usage_chunk(event))
        return None

    async def _next(self, events: asyncio.Queue[Event], request: Request) -> TextDelta | Generation:
        event = None
        while event is None:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    event = await events.get()
            except TimeoutError:
                if self._is_streaming:
                    done = self._worker.engine.progress(request)
                    await self._write(f": progress {done:.2f}\n: keep-alive")
        if not isinstance(event, Exception):
            return event
        try:
            raise event
        finally:
            del event  # it refers to this frame, and the cycle would keep the request's memory

    async def _emit(self, data: Json) -> None:
        await self._write(f"data: {json.dumps(data, separators=(',', ':'))}")

    async def _write(self, line: str) -> None:
        body = f"{line}\n\n".encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": True})


def _large_response(content: Json) -> Response:
    """Log-probabilities run to megabytes. This encoder, unlike `dumps`, lets go of the GIL."""
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    text = io.StringIO()
    text.writelines(encoder.iterencode(content))
    return Response(text.getvalue(), media_type="application/json")
