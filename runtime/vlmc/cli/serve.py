"""`vlmc serve`: the OpenAI-compatible server."""

import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import StrEnum
from ipaddress import ip_network
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from vlmc.artifact.store import cache_folder, open_model
from vlmc.backend import cores
from vlmc.cli import options
from vlmc.engine.capacity import plan_capacity
from vlmc.errors import VlmcError

if TYPE_CHECKING:  # the server's packages would slow the start of every other command
    from starlette.types import ASGIApp

    from vlmc.server.settings import Settings


_Serving = tuple["ASGIApp", Callable[[], bool]]  # the app, and whether its engine has died


class LogLevel(StrEnum):
    debug, info, warning, error = "debug", "info", "warning", "error"


def serve_command(
    artifact: options.ModelName = None,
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
    mmproj: options.Mmproj = None,
    threads: options.Threads = None,
    context: options.Context = None,
    limit: options.LimitSettings = None,
    speculate: options.Speculate = True,
    max_image_tokens: Annotated[
        int | None, Option(min=1, help="The most tokens of an image, unless a request says.")
    ] = None,
    drain_seconds: Annotated[
        int, Option(min=0, help="How long running requests may go on after SIGTERM.")
    ] = 240,
    log_level: Annotated[
        LogLevel, Option(help="info logs every request, warning refusals, and error failures.")
    ] = LogLevel.info,
) -> None:
    """Serve an OpenAI-compatible API and a chat page."""
    from vlmc.server.http import HttpServer
    from vlmc.server.log_output import logging_to_stderr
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
        mmproj=mmproj,
        threads=threads,
        context=context,
        cache_tokens=cache_tokens,
        limits=options.read_limits(limit),
        speculate=speculate,
        max_queue=max_queue,
        image_networks=listed if allow_image_urls else None,
        max_image_tokens=max_image_tokens,
    )
    serving = (
        _replicated(settings, api_key, replicas, ray_address)
        if replicas
        else _single(settings, api_key)
    )
    with logging_to_stderr(log_level), _listen(host, port) as listener, serving as (app, is_dead):
        address = f"[{host}]" if ":" in host else host
        print(f"serving at http://{address}:{listener.getsockname()[1]}", file=sys.stderr)
        server = HttpServer(app, settings.limits.stall_seconds, drain_seconds, is_dead)
        # uvicorn raises the signal again once it has drained, and that is a clean end.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        status = 0
        try:
            server.run([listener])
        except KeyboardInterrupt:
            status = 128 + signal.SIGINT
    # A plain exit would wait for whatever a thread still does for a request that has gone.
    os._exit(1 if is_dead() else status)


@contextmanager
def _single(settings: "Settings", api_key: str | None) -> Iterator[_Serving]:
    app, worker = settings.start(api_key)
    yield app, lambda: worker.is_dead


@contextmanager
def _replicated(
    settings: "Settings", api_key: str | None, replicas: int, address: str | None
) -> Iterator[_Serving]:
    from vlmc.server.cluster.deploy import deployed

    # Bad artifacts and settings get their clear error here, and not inside Ray.
    opened = open_model(settings.artifact, settings.mmproj)
    plan_capacity(opened.manifest.language, settings.context, settings.cache_tokens)
    if address is None:
        opened.runnable_build()
    # Each host of a cluster downloads an artifact from the hub for itself.
    is_from_hub = settings.artifact and not Path(settings.artifact).exists()
    if not is_from_hub or opened.path.is_relative_to(cache_folder()):
        settings = replace(settings, artifact=str(opened.path.absolute()), mmproj=None)
    threads = settings.threads or max(1, cores.default_threads() // replicas)
    with deployed(replace(settings, threads=threads), replicas, address) as handles:
        from vlmc.server.cluster.front import Front

        yield Front(handles, settings, api_key), lambda: False  # Ray replaces a dead replica


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise VlmcError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    # Connections inherit this; without it each small reply waits for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
