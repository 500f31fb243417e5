"""A replica: the whole single-process server, called through Ray and not through a socket."""

import asyncio
import os
from collections.abc import AsyncIterator

import ray
from ray.serve._private import replica as serve_replica
from starlette.types import Message, Scope

from vlmc.server.access_log import line_of
from vlmc.server.settings import Settings


class Replica:
    def __init__(self, settings: Settings) -> None:
        _listen_only_on_the_nodes_address()
        self._app, self._worker = settings.start()

    async def exchange(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """A receipt, then a response's ASGI messages with the log line so far.

        Cancelling it is the client's disconnect.
        """
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        line = line_of(scope)
        running = asyncio.ensure_future(self._app(scope, incoming.get, outgoing.put))
        running.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            yield {"type": "taken"}
            while (message := await outgoing.get()) is not None:
                yield {**message, "log_line": line}
        finally:
            incoming.put_nowait({"type": "http.disconnect"})
            await running

    async def health(self) -> dict[str, object]:
        return self._worker.health() | {"pid": os.getpid()}

    async def check_health(self) -> None:
        """Ray Serve replaces a replica for which this raises."""
        if self._worker.is_dead:
            raise RuntimeError("the engine has failed")


def _listen_only_on_the_nodes_address() -> None:
    """Right after construction, Serve would open a port for each replica on every interface."""
    add_port, host = serve_replica.add_port_to_grpc_server, ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    serve_replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)
