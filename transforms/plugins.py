"""Import the user's modules, which register their transforms as they load."""

import importlib
import importlib.util
import logging
import sys
from collections import defaultdict
from pathlib import Path

from autodeploy.configs.schema import Config
from autodeploy.errors import ConfigError
from autodeploy.transforms.pipeline import registered

log = logging.getLogger("autodeploy")

_brought: defaultdict[str, set[str]] = defaultdict(set)  # the transforms that importing each plugin registered


def load_plugins(config: Config) -> None:
    for plugin in config.plugins:
        before = registered()
        try:
            if plugin.endswith(".py"):
                _import_file(Path(plugin))
            else:
                importlib.import_module(plugin)
        except Exception as error:
            raise ConfigError(
                f"{config.origin('plugins')}: the plugin {plugin} cannot be imported "
                f"({type(error).__name__}: {error}). Give an importable module or the path of a .py file."
            ) from error
        # A module that the user's program had imported already registers nothing now.
        _brought[plugin] |= {
            name
            for name, transform in registered().items()
            if transform is not before.get(name) or f"{transform.function.__module__}.".startswith(f"{plugin}.")
        }


def note_unlisted_transforms(config: Config) -> None:
    """Registering a transform does not run it, which is easy to miss."""
    for plugin in config.plugins:
        for name in sorted(_brought[plugin] - config.transforms.keys()):
            log.warning(
                "The plugin %s registers the transform %s, which does not run, since `transforms` does not name it. "
                "Set transforms.%s to true to run it, or to false to end this notice.",
                plugin,
                name,
                name,
            )


def _import_file(path: Path) -> None:
    # Under a name of its own: the user's file may well be called transforms.py.
    name = f"autodeploy_plugin_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path.expanduser())
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
