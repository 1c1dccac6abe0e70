"""The application that `serve run` or `serve deploy` puts on a Ray cluster."""

from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt
from ray import serve
from starlette.types import ASGIApp

from autodeploy.configs.layers import load_config
from autodeploy.configs.schema import ServerConfig
from autodeploy.replicas.gateway import create_gateway
from autodeploy.replicas.replica import replicas
from autodeploy.server.access import guarded, read_api_key
from autodeploy.server.exchange import with_exchanges
from autodeploy.server.root_path import also_under


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None  # optional if the settings name one
    replicas: PositiveInt = 1
    served_model_name: str | list[str] | None = None
    max_queue: PositiveInt | None = None
    config: str | list[str] | None = None
    settings: dict[str, Any] = {}


@serve.ingress()
class Gateway:
    def __init__(self, handle: Any, api_key: str | None, max_requests: int, settings: ServerConfig) -> None:
        routes = guarded(create_gateway(handle, max_requests), api_key, settings.allowed_origins, hosts=None)
        self._app = also_under(settings.root_path, with_exchanges(routes))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app


def build(args: Arguments) -> Any:
    """Whoever builds this may have no GPU, so replicas reserve GPUs unless `device` is cpu."""
    own = args.model_dump(include={"served_model_name", "max_queue"}, exclude_none=True)
    config = load_config(args.model, args.config, args.settings | {f"server.{key}": own[key] for key in own})
    most = args.replicas * config.server.max_queue
    engines = replicas(
        config.model_location,
        config,
        count=args.replicas,
        cpus=config.world_size,
        on_gpus=config.device != "cpu",
    )
    gateway = serve.deployment(Gateway, max_ongoing_requests=2 * most, logging_config={"enable_access_log": False})
    return gateway.bind(engines, read_api_key(None), most, config.server)
