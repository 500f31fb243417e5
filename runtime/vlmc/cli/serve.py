"""`vlmc serve`: the OpenAI-compatible server."""

import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from ipaddress import ip_network
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from vlmc.artifact.reader import open_artifact
from vlmc.backend import cores
from vlmc.cli import options
from vlmc.engine.engine import plan_capacity
from vlmc.errors import VlmcError

if TYPE_CHECKING:  # the server's packages would slow the start of every other command
    from starlette.types import ASGIApp

    from vlmc.server.settings import Settings


def serve_command(
    artifact: options.ArtifactName = None,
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
    replicas: Annotated[
        int | None, Option(min=1, help="Run this many engines on Ray Serve. Needs vlmc[ray].")
    ] = None,
    ray_address: Annotated[
        str | None, Option(help="An existing Ray cluster, such as auto. Default: a local one.")
    ] = None,
    threads: options.Threads = None,
    context: options.Context = None,
    limit: options.LimitSettings = None,
    speculate: options.Speculate = True,
) -> None:
    """Serve an OpenAI-compatible API and a chat page."""
    from vlmc.server.settings import Settings

    if api_key == "":
        raise VlmcError("--api-key is empty, which would let everyone in")
    if allow_image_network and not allow_image_urls:
        raise VlmcError("--allow-image-network needs --allow-image-urls")
    try:
        listed = [ip_network(network, strict=False) for network in allow_image_network or ()]
    except ValueError as error:
        raise VlmcError(f"--allow-image-network: {error}") from None
    if ray_address and not replicas:
        raise VlmcError("--ray-address needs --replicas")
    settings = Settings(
        artifact=artifact,
        threads=threads,
        context=context,
        cache_tokens=cache_tokens,
        limits=options.read_limits(limit),
        speculate=speculate,
        max_queue=max_queue,
        image_networks=listed if allow_image_urls else None,
    )
    serving = (
        _replicated(settings, api_key, replicas, ray_address)
        if replicas
        else _single(settings, api_key)
    )
    with _listen(host, port) as listener, serving as app:
        import uvicorn

        address = f"[{host}]" if ":" in host else host
        print(f"serving at http://{address}:{listener.getsockname()[1]}", file=sys.stderr)
        # uvicorn drains on SIGTERM and then raises the signal again; that is a clean end.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        lifespan: Literal["off", "on"] = "off" if replicas else "on"
        config = uvicorn.Config(app, log_level="warning", lifespan=lifespan, ws="none")
        uvicorn.Server(config).run([listener])


@contextmanager
def _single(settings: "Settings", api_key: str | None) -> Iterator["ASGIApp"]:
    from vlmc.server.app import create_app

    yield create_app(*settings.start(), api_key, settings.fetcher())


@contextmanager
def _replicated(
    settings: "Settings", api_key: str | None, replicas: int, address: str | None
) -> Iterator["ASGIApp"]:
    from vlmc.server.cluster.deploy import deployed

    # Bad artifacts and settings get their clear error here, and not inside Ray.
    opened = open_artifact(settings.artifact)
    plan_capacity(opened.manifest.language, settings.context, settings.cache_tokens)
    if address is None:
        opened.runnable_build()
    if settings.artifact is None or Path(settings.artifact).exists():
        settings = replace(settings, artifact=str(opened.path.absolute()))
    threads = settings.threads or max(1, cores.default_threads() // replicas)
    with deployed(replace(settings, threads=threads), replicas, address) as handles:
        from vlmc.server.cluster.front import Front

        yield Front(handles, settings, api_key)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise VlmcError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    # Connections inherit this; without it each small reply waits for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
