"""Keeps Ray from reaching out, and from listening where it need not.

Ray has no setting for two of these measures. They replace private functions, and are the reason
why its version is pinned.
"""

import logging
import os
from typing import Any


def set_environment(is_local: bool) -> None:
    """Before Ray is imported. Its processes inherit these."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if is_local:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: loopback only


def start_local_cluster(cpus: int, gpus: int = 0, **options: Any) -> None:
    import ray
    from ray._private.node import Node

    # With usage statistics off and no dashboard, the dashboard's process would still ask the
    # cloud metadata addresses where it runs.
    Node.start_api_server = lambda *args, **kwargs: None
    ray.init(
        "local",
        num_cpus=cpus,
        num_gpus=gpus,
        resources={"TPU": 0},  # detecting these asks a metadata address too
        include_dashboard=False,
        object_store_memory=1 << 30,
        logging_level=logging.WARNING,
        **options,
    )


def listen_only_on_the_nodes_address() -> None:
    """Right after a replica is constructed, Serve would open a port on every interface."""
    import ray
    from ray.serve._private import replica

    add_port, host = replica.add_port_to_grpc_server, ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)
