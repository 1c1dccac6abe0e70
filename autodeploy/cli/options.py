"""What every command takes: the model, settings files, a flag for each top-level setting, and the log's options."""

import functools
import inspect
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand, TyperOption

from autodeploy.cli.foreign_flags import translated
from autodeploy.cli.logs import FORMATS, LEVELS, logs
from autodeploy.configs.layers import UserSettings
from autodeploy.configs.paths import is_path
from autodeploy.configs.schema import Config, ServerConfig
from autodeploy.configs.yaml_file import parse_yaml
from autodeploy.errors import AutoDeployError, ConfigError

if TYPE_CHECKING:
    from autodeploy.llm import LLM

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# Their values are not read as YAML, where a revision such as 1234567 is a number and a template is a mapping.
_TEXT = {"revision", "model", "base_model", "tokenizer", "chat_template", "registry_file", "host", "server.host"}
_SERVER_COMMANDS = ("serve", "config")


@dataclass(frozen=True)
class Target:
    """The model that a command acts on, and its settings."""

    argument: str | None  # MODEL, if it was given
    settings: UserSettings

    @functools.cached_property
    def config(self) -> Config:
        return self.settings.config(self.argument)

    @property
    def model(self) -> str:
        return self.config.model_location

    def start(self) -> "LLM":
        return start(self.config)


def start(config: Config) -> "LLM":
    from autodeploy.llm import LLM

    return LLM(config=config)


class Command(TyperCommand):
    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        options = [each for each in self.get_params(context) if isinstance(each, TyperOption)]
        takes_value = {flag: not each.is_flag for each in options for flag in (*each.opts, *each.secondary_opts)}
        context.meta["first_word"] = arguments[0] if arguments else None
        return super().parse_args(context, translated(arguments, takes_value, self.name in _SERVER_COMMANDS))


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a Target, with the options that describe one."""
    own = list(inspect.signature(command).parameters.values())[1:]
    fields = dict(Config.model_fields)
    if command.__name__ == "serve":
        fields |= {f"server.{name}": field for name, field in ServerConfig.model_fields.items()}
    # A command's own option, such as the --seed of `generate`, keeps its flag.
    fields = {key: field for key, field in fields.items() if all(key != each.name for each in own)}

    @functools.wraps(command)
    def run(
        context: typer.Context,
        first: str | None,
        files: list[str] | None,
        assignments: list[str] | None,
        log_level: str,
        log_format: str,
        **options: Any,
    ) -> None:
        flags = {key: options.pop(_parameter_name(key)) for key in fields}
        with logs(log_level, log_format), _errors_logged():
            settings = UserSettings(files, _overrides(flags, assignments or []))
            if first is not None and "texts" in options and settings.alone.model:
                others = bool(options["texts"])
                if not (options["source"] or (others and _names_a_model(first, context.meta["first_word"]))):
                    options["texts"] = [first, *(options["texts"] or [])]
                    first = None
            command(Target(first, settings), **options)

    model = typer.Argument(metavar="MODEL", help="A hub id or a folder. Optional if the settings name one.")
    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [
        inspect.Parameter("context", positional, annotation=typer.Context),
        inspect.Parameter("first", positional, default=None, annotation=Annotated[str | None, model]),
        *own,
        _option("files", list[str], "--config", "FILE", "A YAML file of settings. Repeatable; later ones win."),
        _option("assignments", list[str], "--set", "KEY=VALUE", "Any setting, by its dotted key. Repeatable."),
        _choice("log_level", LEVELS, "info", "The least that is logged."),
        _choice("log_format", FORMATS, "text", "json writes one object a line."),
        *(_setting_option(key, field) for key, field in fields.items()),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


@contextmanager
def _errors_logged() -> Iterator[None]:
    """In the log's format, so that a JSON log stays JSON to its last line."""
    try:
        yield
    except AutoDeployError as error:
        logging.getLogger("autodeploy").error("%s", error)
        raise typer.Exit(2) from None


def _names_a_model(word: str, first_word: str | None) -> bool:
    """Whether the first of several words is MODEL or a text, when the settings name a model too."""
    if os.path.isdir(word) or re.fullmatch(r"[\w.-]+/[\w.-]+", word):
        return True
    return not re.search(r"\s", word) and (word == first_word or is_path(word))


def _overrides(flags: dict[str, Any], assignments: list[str]) -> dict[str, Any]:
    overrides = {key: parse_value(key, given) for key, given in flags.items() if given is not None}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals):
            raise ConfigError(f"--set takes KEY=VALUE, such as kv_cache_config.max_tokens=64, not {assignment!r}.")
        key = key.strip()
        # Taken out first, so that the order given is the order applied.
        if isinstance(overrides.pop(key, None), dict):
            raise ConfigError(f"{key} is given twice. Set its keys one by one, as --set {key}.KEY=VALUE.")
        overrides[key] = parse_value(key, text)
    return overrides


def parse_value(key: str, given: Any) -> Any:
    """A flag's value is YAML."""
    if key == "lora_modules" and isinstance(given, list):
        return {name: path for text in given for name, path in _named_adapters(text).items()}
    if isinstance(given, list) and len(given) == 1 and given[0].startswith('["'):
        given = given[0]  # the whole list in JSON, as vLLM takes it
    if not isinstance(given, str) or (key in _TEXT and given != "null"):
        return given
    return parse_yaml(given, f"the argument for {key}").data


def _named_adapters(text: str) -> dict[str, Any]:
    """NAME=PATH, a mapping of names to paths, or vLLM's {"name": NAME, "path": PATH}."""
    name, equals, path = text.partition("=")
    given = parse_yaml(text, "the argument for lora_modules").data if text.startswith("{") else None
    if isinstance(given, dict):
        return {given["name"]: given["path"]} if given.keys() >= {"name", "path"} else given
    if not (name and equals and path):
        raise ConfigError(f"--lora-modules takes NAME=PATH, not {text!r}.")
    return {name: path}


def _parameter_name(key: str) -> str:
    return "setting_" + key.replace(".", "_")


def _setting_option(key: str, field: FieldInfo) -> inspect.Parameter:
    name = _parameter_name(key)
    dashed = key.rpartition(".")[2].replace("_", "-")
    meaning = field.description
    if field.annotation is bool:
        return _option(name, bool, f"--{dashed}/--no-{dashed}", None, meaning)
    if get_origin(field.annotation) is list or key in ("server.served_model_name", "lora_modules"):
        return _option(name, list[str], f"--{dashed}", "TEXT", f"{meaning} Repeatable.")
    if get_origin(field.annotation) is Literal:
        meaning = f"{meaning} One of {', '.join(get_args(field.annotation))}."
    return _option(name, str, f"--{dashed}", "VALUE", meaning)


def _option(name: str, kind: Any, flag: str, metavar: str | None, meaning: str | None) -> inspect.Parameter:
    option = typer.Option(flag, metavar=metavar, help=meaning, show_default=False)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _choice(name: str, choices: tuple[str, ...], default: str, meaning: str) -> inspect.Parameter:
    annotation = Annotated[Literal[choices], typer.Option(case_sensitive=False, help=meaning)]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
