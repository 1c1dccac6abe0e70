"""A Ray of our own that neither listens nor calls beyond loopback.

Ray has no option for some of that, so this reaches into it. Each patch raises if its target is gone.
"""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import DEFAULT, patch

from autodeploy.errors import AutoDeployError


@contextmanager
def local_ray(cpus: int, gpus: int) -> Iterator[Path]:
    """Gives the folder of its logs. Ray reads its environment when it is imported, so that must not have happened."""
    os.environ |= {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and look for no outside address
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_SERVE_ENABLE_HA_PROXY": "0",  # these two would open ports beside ours, without the API key
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
        "RAY_worker_niceness": "0",  # at Ray's 15, any other busy process starves the engines
        "RAY_AUTH_MODE": "token",  # or any user of this machine could run code through it
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    import ray
    from ray._private.node import Node
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    if ray._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise AutoDeployError("Ray is already imported, so it cannot be kept on loopback. Use a process of its own.")
    try:
        with (
            # The API server asks cloud metadata servers where it runs, even with the dashboard and statistics off.
            patch.multiple(Node, start_api_server=DEFAULT, start_monitor=DEFAULT, start_log_monitor=DEFAULT),
            patch.object(ResourceAndLabelSpec, "_get_current_node_accelerator", return_value=(None, 0)),
            # Workers import from the folder that Ray starts in. The user's may be a checkpoint with .py files.
            chdir(Path(__file__).parents[2]),
        ):
            context = ray.init(
                "local",
                num_cpus=cpus,
                num_gpus=gpus,
                object_store_memory=256 << 20,  # only large bodies pass through it
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        yield Path(context.address_info["session_dir"], "logs")
    finally:
        ray.shutdown(wait_for_processes=True)


def prepare_worker(folder: Path) -> None:
    """Runs first in each replica. Serve is about to open a port for it, which would be on every interface."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
    os.chdir(folder)  # the model and plugins may be relative paths
