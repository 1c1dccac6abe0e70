"""Serve replicas on a local Ray. The gateway runs in this process, so it listens and stops as a single server does."""

import logging
import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from starlette.types import ASGIApp

from autodeploy.configs.schema import Config
from autodeploy.errors import AutoDeployError, ConfigError
from autodeploy.replicas.local import local_ray, prepare_worker
from autodeploy.runtime.devices import choose_device
from autodeploy.server.run import end_on_sigterm, listen, serve_http

log = logging.getLogger("autodeploy")


class _Replicas:
    """The server's backend. Ray watches each replica's health, and replaces those that fail."""

    def __init__(self, application: Any, logs: Path, max_requests: int) -> None:
        self._application = application
        self._logs = logs
        self._max_requests = max_requests

    def load(self, enter_stage: Callable[[str], None]) -> ASGIApp:
        from autodeploy.replicas.gateway import create_gateway

        enter_stage("starting the replicas")
        log.info("Starting the replicas. Their logs are in %s.", self._logs)
        return create_gateway(_deploy(self._application, self._logs), self._max_requests)

    def has_failed(self) -> bool:
        return False

    def silent_seconds(self) -> float:
        return 0

    def give_up(self) -> None:
        """The server then closes the connections, which aborts their requests."""


def run(model: str, config: Config, api_key: str | None, count: int) -> None:
    if not find_spec("ray"):
        raise ConfigError("--replicas needs Ray Serve. Install the extra: pip install '.[ray]' in the clone.")
    end_on_sigterm()
    gpus = _gpus(config, count)
    cpus = max(1, torch.get_num_threads() // count)
    with listen(config.server) as listener, local_ray(cpus * count, gpus) as logs:
        end_on_sigterm()  # Ray has put in a handler of its own
        from autodeploy.replicas.replica import replicas

        prepare = partial(prepare_worker, Path.cwd())
        application = replicas(model, config, count=count, cpus=cpus, on_gpus=bool(gpus), prepare=prepare)
        backend = _Replicas(application, logs, count * config.server.max_queue)
        serve_http(backend, listener, model, config.server, api_key)


def _gpus(config: Config, count: int) -> int:
    if choose_device(config.device).type == "cpu":
        return 0
    if (needed := count * config.world_size) > torch.cuda.device_count():
        raise ConfigError(
            f"{count} replicas with world_size {config.world_size} need {needed} GPUs, "
            f"but torch sees {torch.cuda.device_count()}. Lower --replicas."
        )
    return needed


def _deploy(application: Any, logs: Path) -> Any:
    from ray import serve

    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    serve.start(proxy_location="Disabled")
    try:
        handle = serve.run(application, route_prefix=None)
    except RuntimeError:
        # Serve keeps only the text of the replica's traceback.
        text = serve.status().applications["default"].deployments["Replica"].message
        *before, cause = re.split(r"^autodeploy\.errors\.\w+: ", text, flags=re.MULTILINE)
        raise AutoDeployError(cause.strip() if before else f"{text}\nThe replicas' logs are in {logs}.") from None
    for level, notice in handle.notices.remote().result():
        log.log(level, "%s", notice)
    return handle
