"""Serve replicas on a local Ray. The gateway runs in this process, so it listens and stops as a single server does."""

import logging
import re
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from autodeploy.configs.schema import Config
from autodeploy.errors import AutoDeployError, ConfigError
from autodeploy.replicas.local import local_ray, prepare_worker
from autodeploy.runtime.devices import choose_device
from autodeploy.server.run import Options, end_on_sigterm, listen, serve_http

log = logging.getLogger("autodeploy")


def run(model: str, config: Config, options: Options, count: int) -> None:
    if not find_spec("ray"):
        raise ConfigError("--replicas needs Ray Serve. Install the extra: pip install '.[ray]' in the clone.")
    end_on_sigterm()
    gpus, cpus = _gpus(config, count), max(1, torch.get_num_threads() // count)
    with listen(options) as listener, local_ray(cpus * count, gpus) as logs:
        end_on_sigterm()  # Ray has put in a handler of its own
        from autodeploy.replicas.gateway import create_gateway
        from autodeploy.replicas.replica import replicas

        application = replicas(
            model,
            config,
            count=count,
            name=options.name,
            max_queue=options.max_queue,
            cpus=cpus,
            on_gpus=bool(gpus),
            prepare=partial(prepare_worker, Path.cwd()),
        )
        log.info("Starting the replicas. Their logs are in %s.", logs)
        handle = _deploy(application, logs)
        serve_http(create_gateway(handle, options.api_key, count * options.max_queue), listener, options)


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
