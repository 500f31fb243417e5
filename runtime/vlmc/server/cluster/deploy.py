"""Starts or joins a Ray cluster with nothing that reaches out, and deploys the replicas.

Two of the measures here reach into Ray's internals, which is why its version is pinned.
"""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from vlmc.errors import VlmcError, first_line
from vlmc.server.settings import Settings

_REQUESTS_IN_FLIGHT = 10_000  # a replica's own queue is the bound, and it answers 429


@contextmanager
def deployed(settings: Settings, replicas: int, address: str | None) -> Iterator[list[Any]]:
    """Yields a handle for each replica. Each is its own deployment, so that it can be chosen."""
    # Ray reads these on import, and its processes inherit them.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: loopback only
    try:
        import ray
        from ray import serve
    except ModuleNotFoundError:
        raise VlmcError("--replicas needs Ray; install vlmc with its extra: vlmc[ray]") from None
    from vlmc.server.cluster.replica import Replica

    quiet = {"log_level": "WARNING", "enable_access_log": False}
    deployment = serve.deployment(
        Replica,
        max_ongoing_requests=_REQUESTS_IN_FLIGHT,
        health_check_period_s=1,
        ray_actor_options={"num_cpus": settings.threads or 1},
        logging_config=quiet,
    )
    names = [f"vlmc-{secrets.token_hex(3)}-{number}" for number in range(replicas)]
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            _connect(address, replicas * (settings.threads or 1))
            serve.start(proxy_location="Disabled", logging_config=quiet)
            handles = []
            for name in names:
                if address is not None:  # a cluster of our own ends with us
                    stack.callback(serve.delete, name)
                handles.append(serve.run(deployment.bind(settings), name=name, route_prefix=None))
        except (ConnectionError, RuntimeError, ValueError) as error:
            cause = str(error).rpartition("VlmcError: ")[2]
            raise VlmcError(
                f"Ray could not start the replicas: {first_line(Exception(cause))}"
            ) from None
        yield handles


def _connect(address: str | None, cpus: int) -> None:
    import ray
    from ray._private.node import Node

    if address is not None:
        ray.init(address, logging_level=logging.WARNING)
        if (available := ray.cluster_resources().get("CPU", 0)) < cpus:
            raise VlmcError(f"the replicas need {cpus} CPUs, and the cluster has {available:g}")
        return
    # With usage statistics off and no dashboard, the dashboard's process would still ask the
    # cloud metadata addresses where it runs, and report that statistics are off.
    Node.start_api_server = lambda *args, **kwargs: None
    ray.init(
        "local",
        num_cpus=cpus,
        num_gpus=0,
        resources={"TPU": 0},  # detecting these asks a metadata address too
        include_dashboard=False,
        object_store_memory=1 << 30,
        logging_level=logging.WARNING,
    )
