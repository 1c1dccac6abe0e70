"""The application that `serve run` or `serve deploy` puts on a Ray cluster."""

from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt
from ray import serve
from starlette.types import ASGIApp

from autodeploy.configs.layers import load_config
from autodeploy.replicas.gateway import create_gateway
from autodeploy.replicas.replica import replicas
from autodeploy.server import limits
from autodeploy.server.api_key import read_api_key


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str
    replicas: PositiveInt = 1
    served_model_name: str | None = None
    max_queue: PositiveInt = limits.QUEUE
    config: str | list[str] | None = None
    settings: dict[str, Any] = {}


@serve.ingress()
class Gateway:
    def __init__(self, handle: Any, api_key: str | None, max_requests: int) -> None:
        self._app = create_gateway(handle, api_key, max_requests)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app


def build(args: Arguments) -> Any:
    """Whoever builds this may have no GPU, so replicas reserve GPUs unless `device` is cpu."""
    config, most = load_config(args.model, args.config, args.settings), args.replicas * args.max_queue
    engines = replicas(
        args.model,
        config,
        count=args.replicas,
        name=args.served_model_name or args.model,
        max_queue=args.max_queue,
        cpus=config.world_size,
        on_gpus=config.device != "cpu",
    )
    gateway = serve.deployment(Gateway, max_ongoing_requests=2 * most, logging_config={"enable_access_log": False})
    return gateway.bind(engines, read_api_key(None), most)
