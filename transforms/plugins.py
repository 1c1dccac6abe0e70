"""Import the user's modules, which register their transforms as they load."""

import importlib
import importlib.util
import sys
from pathlib import Path

from autodeploy.configs.schema import Config
from autodeploy.errors import ConfigError


def load_plugins(config: Config) -> None:
    for plugin in config.plugins:
        try:
            _import_file(Path(plugin)) if plugin.endswith(".py") else importlib.import_module(plugin)
        except Exception as error:
            raise ConfigError(
                f"{config.origin('plugins')}: the plugin {plugin} cannot be imported "
                f"({type(error).__name__}: {error}). Give an importable module or the path of a .py file."
            ) from error


def _import_file(path: Path) -> None:
    # Under a name of its own: the user's file may well be called transforms.py.
    name = f"autodeploy_plugin_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path.expanduser())
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
