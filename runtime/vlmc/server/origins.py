"""Decides which web pages may use the server."""

from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from vlmc.errors import VlmcError
from vlmc.server.connections import refusal
from vlmc.server.errors import ApiError


def read_origin(text: str) -> str:
    """As a browser writes it."""
    origin = text.lower().removesuffix("/")
    scheme, _, host = origin.partition("://")
    if origin not in ("*", "null") and (not host or "/" in host or "*" in host):
        raise VlmcError(f"--cors-origin {text} is no origin, such as http://localhost:3000, nor *")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))


def guarding_origins(app: ASGIApp, allowed: Sequence[str]) -> ASGIApp:
    if allowed:
        app = CORSMiddleware(
            app,
            allow_origins=allowed,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("Retry-After",),
        )
    return _RefusingOthers(app, allowed)


@dataclass(frozen=True)
class _RefusingOthers:
    """CORS alone only hides the answer: a browser sends a plain POST without asking first."""

    app: ASGIApp
    allowed: Sequence[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["method"] not in ("GET", "HEAD") and not self._permits(Headers(scope=scope)):
            problem = "requests from this page's origin are not allowed; see --cors-origin"
            app = refusal(scope, ApiError(403, problem))
        await app(scope, receive, send)

    def _permits(self, headers: Headers) -> bool:
        origin = headers.get("origin")
        if origin is None or origin in self.allowed or "*" in self.allowed:
            return True
        # The browser's own word also holds behind a proxy that changes the Host header.
        if site := headers.get("sec-fetch-site"):
            return site == "same-origin"
        return origin.partition("://")[2] == headers.get("host")
