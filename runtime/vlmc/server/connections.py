"""A client's side of a request: its key, its body, and its going away."""

import asyncio
import secrets
from collections.abc import Awaitable
from typing import TypeVar

from starlette.requests import Request

from vlmc.server.openai.errors import ApiError

T = TypeVar("T")
_BODY_SECONDS = 120


def authorize(request: Request, api_key: str | None) -> None:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    given = key.encode("latin-1") if scheme.lower() == "bearer" else b""
    if api_key and not secrets.compare_digest(given, api_key.encode()):
        raise ApiError(401, "the API key is missing or wrong")


async def read_body(request: Request, limit: int) -> bytes:
    """After this, the only message left to receive is the disconnect."""
    too_large = ApiError(413, f"the body is larger than the limit of {limit:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {_BODY_SECONDS} s") from None
    return bytes(body)


async def unless(event: Awaitable[object], error: Exception, work: Awaitable[T]) -> T:
    """The result of `work`. If `event` comes first, the work is cancelled and `error` raised."""
    working, waiting = asyncio.ensure_future(work), asyncio.ensure_future(event)
    try:
        await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise error
    finally:
        working.cancel()
        waiting.cancel()
        await asyncio.wait([working])
