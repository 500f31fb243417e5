"""`vlmc serve`: the OpenAI-compatible server."""

import signal
import socket
import sys
from ipaddress import ip_network
from typing import Annotated

from typer import Option

from vlmc.artifact import Artifact, only_artifact
from vlmc.cli import options
from vlmc.engine import Engine
from vlmc.errors import VlmcError


def serve_command(
    artifact: options.ArtifactPath = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="VLMC_API_KEY", help="Require this bearer token under /v1.")
    ] = None,
    max_queue: Annotated[int, Option(min=1, help="Waiting requests before a 429.")] = 64,
    cache_tokens: Annotated[
        int | None, Option(help="The size of the KV cache. Default: the context, or 1 GiB if more.")
    ] = None,
    allow_image_urls: Annotated[
        bool, Option("--allow-image-urls", help="Fetch http and https images from public hosts.")
    ] = False,
    allow_image_network: Annotated[
        list[str] | None,
        Option(metavar="CIDR", help="A private network to fetch from. Repeatable."),
    ] = None,
    threads: options.Threads = None,
    context: options.Context = None,
    limit: options.LimitSettings = None,
) -> None:
    """Serve an OpenAI-compatible API and a chat page."""
    import uvicorn

    from vlmc.server.app import create_app
    from vlmc.server.fetch import Fetcher
    from vlmc.server.service import Service

    if api_key == "":
        raise VlmcError("--api-key is empty, which would let everyone in")
    if allow_image_network and not allow_image_urls:
        raise VlmcError("--allow-image-network needs --allow-image-urls")
    try:
        listed = [ip_network(network, strict=False) for network in allow_image_network or ()]
    except ValueError as error:
        raise VlmcError(f"--allow-image-network: {error}") from None
    limits, opened = options.read_limits(limit), Artifact(artifact or only_artifact())
    service = Service(Engine(opened, threads, context, cache_tokens, limits), max_queue)
    fetch = Fetcher(limits, listed) if allow_image_urls else None
    app = create_app(opened, service, api_key, fetch)
    with _listen(host, port) as listener:
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}"
        print(f"serving {opened.manifest.name} at {url}", file=sys.stderr)
        # uvicorn drains on SIGTERM and then raises the signal again; that is a clean end.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise VlmcError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    # Connections inherit this; without it each small reply waits for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
