"""One request from its first byte to its last, ended at once if the client goes away."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from vlmc.job import Event, Job
from vlmc.results import Generation
from vlmc.server.connections import read_body, unless
from vlmc.server.metrics import Metrics
from vlmc.server.problems import Problem
from vlmc.server.replies import Json
from vlmc.server.service import Service
from vlmc.server.tasks import Task

KEEP_ALIVE_SECONDS = 2.0
_DISCONNECTED = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange(Response):
    def __init__(
        self, service: Service, metrics: Metrics, read_task: Callable[[bytes], Awaitable[Task]]
    ) -> None:
        super().__init__()
        self._service, self._metrics, self._read_task = service, metrics, read_task
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, status, limits = send, 200, self._service.engine.prompts.limits
        try:
            with self._service.admission():
                body = await read_body(Request(scope, receive), limits.body_bytes)
                whole = await unless(receive(), ClientDisconnect(), self._answer(body))
            if whole is not None:
                await JSONResponse(whole)(scope, receive, send)
        except ClientDisconnect:
            status = _DISCONNECTED
        except Exception as error:
            problem = Problem.of(error)
            status = problem.status
            if self._is_streaming:
                await self._emit(problem.body())
            else:
                await problem.response()(scope, receive, send)
        self._metrics.count_request(status)
        if self._is_streaming:
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _answer(self, body: bytes) -> Json | None:
        """The whole reply, unless it was streamed."""
        started, loop = time.perf_counter(), asyncio.get_running_loop()
        task = await self._read_task(body)
        events: asyncio.Queue[Event] = asyncio.Queue()

        def listen(event: Event) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        tokenizer, reply = self._service.engine.prompts.tokenizer, task.reply
        job = Job(task.prompt, task.sampling, tokenizer, listen, started, task.constraint)
        kept: list[Json] = []
        with self._service.running(job):
            if task.request.stream:
                await self._send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
                self._is_streaming = True
            choices, event = reply.opening(), None
            while True:
                for choice in choices:
                    if self._is_streaming:
                        await self._emit(reply.chunk(choice))
                    else:
                        kept.append(choice)
                if isinstance(event, Generation):
                    break
                event = await self._next(events)
                if isinstance(event, Exception):
                    raise event
                choices = reply.choices(event)
        self._metrics.count_result(event)
        if not self._is_streaming:
            return reply.whole(kept, event)
        if task.request.stream_options.include_usage:
            await self._emit(reply.usage_chunk(event))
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
