"""The flags that no command declares: vLLM's and TensorRT-LLM's names, and dotted keys. Each becomes a `--set`."""

import json
from collections import deque
from collections.abc import Mapping

from autodeploy.configs.aliases import ALIASES, ALREADY_SO, FLAG_ALIASES, NOT_NEEDED, is_switch
from autodeploy.configs.refusals import refusal
from autodeploy.configs.schema import Config
from autodeploy.errors import ConfigError

# vLLM's take several values in a row. Ours are repeated.
_LISTS = ("--served-model-name", "--allowed-origins", "--allowed-hosts", "--lora-modules")
_LIST_SETTINGS = ("allowed_media_domains",)  # These are such lists too, and have no flag of ours.


def translated(arguments: list[str], takes_value: Mapping[str, bool], serves: bool) -> list[str]:
    """`takes_value` has the command's own flags. A flag that is nobody's stays, for the parser to refuse."""
    result: list[str] = []
    rest = deque(arguments)
    # Where MODEL has not come first, the word after a list's first value may be MODEL.
    has_model = bool(arguments) and not arguments[0].startswith("-")
    while rest and rest[0] != "--":
        word = rest.popleft()
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        flag = FLAG_ALIASES.get(flag, flag)
        if flag not in takes_value:
            assignment = _assignment(flag, value if equals else None, rest, serves, has_model)
            result += ["--set", assignment] if assignment else [word]
            continue
        result.append(flag + equals + value)
        if takes_value[flag] and not equals and rest:
            result.append(rest.popleft())
        if flag in _LISTS and has_model:
            result += [word for value in _further_values(rest) for word in (flag, value)]
    return [*result, *rest]


def _further_values(rest: deque[str]) -> list[str]:
    values = []
    while rest and not rest[0].startswith("-"):
        values.append(rest.popleft())
    return values


def _assignment(flag: str, value: str | None, rest: deque[str], serves: bool, has_model: bool) -> str | None:
    """KEY=VALUE for a flag that stands for a setting. It takes the value from `rest` if need be."""
    if not flag.startswith("--"):
        return None
    name = flag.removeprefix("--").replace("-", "_")
    if name.startswith("no_") and _is_accepted(name[3:], serves) and is_switch(name[3:]):
        return f"{name[3:]}=false"
    if not _is_accepted(name, serves):
        if message := refusal(name) or refusal(name.removeprefix("no_").partition(".")[0]):
            raise ConfigError(message)
        return None
    if value is None and is_switch(name):
        value = "true"
    if value is None and not rest:
        raise ConfigError(f"{flag} needs a value.")
    if value is None:
        value = rest.popleft()
    if name in _LIST_SETTINGS and serves and has_model and (more := _further_values(rest)):
        value = json.dumps([value, *more])
    return f"{name}={value}"


def _is_accepted(name: str, serves: bool) -> bool:
    section = name.partition(".")[0]
    if section in ALIASES:
        return serves or not ALIASES[section].setting.startswith("server.")
    return name in NOT_NEEDED or name in ALREADY_SO or section in Config.model_fields
