"""What every command takes: the model, settings files, and a flag for each top-level setting."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

import typer

from autodeploy.configs.layers import load_config
from autodeploy.configs.schema import Config
from autodeploy.configs.yaml_file import parse_yaml
from autodeploy.errors import ConfigError

if TYPE_CHECKING:
    from autodeploy.llm import LLM

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Target:
    """The model that a command acts on, and its settings."""

    model: str
    files: list[str]
    overrides: dict[str, Any]
    config: Config

    def start(self) -> "LLM":
        from autodeploy.llm import LLM

        return LLM(self.model, config=self.files, **self.overrides)


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a Target, with the options that describe one."""

    @functools.wraps(command)
    def run(model: str, files: list[str] | None, assignments: list[str] | None, **options: Any) -> None:
        flags = {name: options.pop(name) for name in Config.model_fields}
        overrides = {name: _value(name, given) for name, given in flags.items() if given is not None}
        for assignment in assignments or []:
            key, equals, text = assignment.partition("=")
            if not (key and equals):
                raise ConfigError(f"--set takes KEY=VALUE, such as kv_cache_config.max_tokens=64, not {assignment!r}.")
            key = key.strip()
            # Taken out first, so that the order given is the order applied.
            if isinstance(overrides.pop(key, None), dict):
                raise ConfigError(f"{key} is given twice. Set its keys one by one, as --set {key}.KEY=VALUE.")
            overrides[key] = _value(key, text)
        command(Target(model, files or [], overrides, load_config(model, files, overrides)), **options)

    own = list(inspect.signature(command).parameters.values())[1:]
    model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")]
    absent = "" if any(each.name == "registry" for each in own) else inspect.Parameter.empty  # it stands in for MODEL
    parameters = [
        inspect.Parameter("model", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=absent, annotation=model),
        *own,
        _option("files", list[str], "--config", "FILE", "A YAML file of settings. Repeatable; later ones win."),
        _option("assignments", list[str], "--set", "KEY=VALUE", "Any setting, by its dotted key. Repeatable."),
        *map(_setting_option, Config.model_fields),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _value(key: str, given: Any) -> Any:
    """A value is YAML, except that a revision such as 1234567 stays text."""
    if not isinstance(given, str) or (key == "revision" and given != "null"):
        return given
    return parse_yaml(given, f"the argument for {key}").data


def _setting_option(name: str) -> inspect.Parameter:
    field = Config.model_fields[name]
    dashed, meaning = name.replace("_", "-"), field.description
    if field.annotation is bool:
        return _option(name, bool, f"--{dashed}/--no-{dashed}", None, meaning)
    if get_origin(field.annotation) is list:
        return _option(name, list[str], f"--{dashed}", "TEXT", f"{meaning} Repeatable.")
    choices = [choice for choice in get_args(field.annotation) if isinstance(choice, str)]
    return _option(name, str, f"--{dashed}", "VALUE", f"{meaning} One of {', '.join(choices)}." if choices else meaning)


def _option(name: str, kind: Any, flag: str, metavar: str | None, meaning: str | None) -> inspect.Parameter:
    option = typer.Option(flag, metavar=metavar, help=meaning, show_default=False)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
