"""Failures as OpenAI's API reports them."""

import json
import logging
from dataclasses import dataclass
from typing import Any

from starlette.responses import JSONResponse

from vlmc.errors import EngineError, OverloadError, QuotingError, VlmcError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


@dataclass
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    cause: str | None = None  # for the log, if the message may quote the request

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, OverloadError):
            return cls(429, str(error))
        if isinstance(error, EngineError):
            return cls(500, str(error))
        if isinstance(error, VlmcError):
            return cls(
                400, str(error), cause=error.cause if isinstance(error, QuotingError) else None
            )
        logging.getLogger("vlmc").error("a request failed", exc_info=error)
        return cls(500, f"the request failed with {type(error).__name__}; see the server's log")

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        # A message may quote a client's text, which need not be valid Unicode.
        message, param = (
            text and text.encode(errors="replace").decode() for text in (self.message, self.param)
        )
        kind = _TYPES.get(self.status, usual)
        return {"error": {"message": message, "type": kind, "param": param, "code": None}}

    def response(self) -> JSONResponse:
        headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}
        return JSONResponse(self.body(), self.status, headers.get(self.status))

    def stream_ending(self) -> bytes:
        """For a response that has begun."""
        return f"data: {json.dumps(self.body())}\n\ndata: [DONE]\n\n".encode()
