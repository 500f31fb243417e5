"""The one address that clients see. It routes and relays; the replicas do all the rest."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from vlmc.errors import OverloadError
from vlmc.lanes import Lanes
from vlmc.memory import MemoryBudget
from vlmc.server.access_log import DISCONNECTED, line_of
from vlmc.server.cluster.routing import Affinities, affinity_keys
from vlmc.server.connections import authorize, read_body, request_claim, unless
from vlmc.server.openai.errors import ApiError
from vlmc.server.openai.requests import LARGE_BODY_BYTES, PARSING_BYTES
from vlmc.server.settings import Settings

_POLL_SECONDS, _SILENCE_SECONDS = 0.5, 1
_RUNNING_EACH = 32  # requests that a replica runs, beyond those that it queues
_RELAYED = ("type", "method", "path", "query_string")
_LOST = (RayError, RayServeException, TimeoutError)


@dataclass
class _Member:
    handle: Any
    in_flight: int = 0
    health: dict[str, Any] = field(default_factory=lambda: {"status": "ok"})
    went_down: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_up(self) -> bool:
        return not self.went_down.is_set()

    async def poll(self) -> None:
        pending = self.handle.health.remote()
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                self.health = await pending
        except _LOST:
            pending.cancel()
            self.health = {"status": "failed"}
        if self.health["status"] == "ok":
            self.went_down.clear()
        else:
            self.went_down.set()

    async def exchange(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        relayed: Scope = {key: scope[key] for key in _RELAYED} | {"headers": []}
        messages = self.handle.options(stream=True).exchange.remote(relayed, body)
        self.in_flight += 1
        try:
            # Serve holds calls for a dead replica until it is back. Once a call has been taken,
            # silence no longer counts: only the replica's death ends it.
            await unless(self.went_down.wait(), TimeoutError, anext(messages))
            async for message in messages:
                yield message
        finally:
            self.in_flight -= 1
            messages.cancel()


class Front:
    def __init__(self, handles: Sequence[Any], settings: Settings, api_key: str | None) -> None:
        self._members = [_Member(handle) for handle in handles]
        self._settings, self._api_key = settings, api_key
        self._affinities = Affinities()
        self._admitted = 0
        self._memory = MemoryBudget(settings.limits.memory_bytes)
        self._parsing = Lanes("route", 1, LARGE_BODY_BYTES)
        self._watchers: list[asyncio.Task[None]] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._watchers = self._watchers or [asyncio.create_task(_watch(m)) for m in self._members]
        request = Request(scope, receive)
        try:
            if scope["path"] == "/health":
                await (await self._health())(scope, receive, send)
            elif scope["path"] == "/metrics":
                await (await self._metrics(scope))(scope, receive, send)
            else:
                await self._forward(request, send)
        except (ApiError, OverloadError) as error:
            refusal = ApiError.of(error)
            line_of(scope).fail(refusal)
            await refusal.response()(scope, receive, send)
        except ClientDisconnect:
            line = line_of(scope)
            line.status = line.status or DISCONNECTED  # a finished response also reads as one

    async def _forward(self, request: Request, send: Send) -> None:
        if request.scope["path"].startswith("/v1"):
            authorize(request, self._api_key)
        with request_claim(self._memory.requests) as claim:
            body = bytes(await read_body(request, self._settings.limits, claim))
            if self._admitted >= len(self._members) * (self._settings.max_queue + _RUNNING_EACH):
                raise ApiError(429, "every replica's queue is full; try again soon")
            self._admitted += 1
            try:
                relay = self._relay(request.scope, body, send)
                await unless(request.receive(), ClientDisconnect, relay)
            finally:
                self._admitted -= 1

    def _affinity_keys(self, body: bytes) -> list[bytes]:
        with self._memory.decoding.wait_for(PARSING_BYTES * len(body)):
            return affinity_keys(body, self._settings.limits)

    async def _relay(self, scope: Scope, body: bytes, send: Send) -> None:
        """A request whose replica dies goes to another, unless its reply has begun."""
        parsing = self._parsing.submit(len(body), lambda: self._affinity_keys(body))
        keys, begun, line = await asyncio.wrap_future(parsing), asyncio.Event(), line_of(scope)

        async def relay(member: _Member) -> None:
            start = None
            async for message in member.exchange(scope, body):
                relayed = message.pop("log_line")
                line.status, line.fields = relayed.status, relayed.fields
                if message["type"] == "http.response.start":
                    start = message  # held back, so that a whole reply is all or nothing
                    continue
                if start and not begun.is_set():
                    begun.set()
                    await send(start)
                if not message.get("more_body"):
                    line.status = line.status or (start or {}).get("status")
                await send(message)

        for _ in self._members:
            loads = {n: member.in_flight for n, member in enumerate(self._members) if member.is_up}
            if not loads:
                break
            member = self._members[self._affinities.choose(keys, loads)]
            with suppress(*_LOST):
                return await relay(member)
            member.went_down.set()
            if begun.is_set():
                error = ApiError(503, "the replica failed during this answer")
                line.fail(error)
                return await send({"type": "http.response.body", "body": error.stream_ending()})
        raise ApiError(503, "no replica is running; try again soon")

    async def _health(self) -> Response:
        await asyncio.gather(*(member.poll() for member in self._members if member.is_up))
        replicas: list[dict[str, Any]] = [
            m.health if m.is_up else {"status": "failed"} for m in self._members
        ]
        up = sum(member.is_up for member in self._members)
        status = "ok" if up == len(replicas) else "degraded" if up else "failed"
        totals = {
            k: sum(r.get(k, 0) for r in replicas) for k in ("active_sequences", "queue_depth")
        }
        return JSONResponse({"status": status, **totals, "replicas": replicas}, 200 if up else 503)

    async def _metrics(self, scope: Scope) -> Response:
        merged = _Labelled()
        for number, member in enumerate(self._members):
            with suppress(*_LOST):
                parts = [m.get("body", b"") async for m in member.exchange(scope, b"")]
                merged.add(number, b"".join(parts).decode())
        return Response(generate_latest(merged), media_type=CONTENT_TYPE_LATEST)


class _Labelled(Collector):
    """Several replicas' metrics, told apart by a label."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, replica: int, text: str) -> None:
        for family in text_string_to_metric_families(text):
            label = {"replica": str(replica)}
            samples = [sample._replace(labels=sample.labels | label) for sample in family.samples]
            family.samples = []
            self._families.setdefault(family.name, family).samples += samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


async def _watch(member: _Member) -> None:
    while True:
        await member.poll()
        await asyncio.sleep(_POLL_SECONDS)
