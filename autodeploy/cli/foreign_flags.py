"""The flags that no command declares: vLLM's and TensorRT-LLM's names, and dotted keys. Each becomes a `--set`."""

from collections import deque
from collections.abc import Mapping

from autodeploy.configs.aliases import ALIASES, ALREADY_SO, FLAG_ALIASES, NOT_NEEDED, is_switch
from autodeploy.configs.refusals import refusal
from autodeploy.configs.schema import Config
from autodeploy.errors import ConfigError

# vLLM's take several values in a row. Ours are repeated.
_LISTS = ("--served-model-name", "--allowed-origins", "--allowed-hosts", "--lora-modules")


def translated(arguments: list[str], takes_value: Mapping[str, bool], serves: bool) -> list[str]:
    """`takes_value` has the command's own flags. A flag that is nobody's stays, for the parser to refuse."""
    result: list[str] = []
    rest = deque(arguments)
    while rest and rest[0] != "--":
        word = rest.popleft()
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        flag = FLAG_ALIASES.get(flag, flag)
        if flag not in takes_value:
            assignment = _assignment(flag, value if equals else None, rest, serves)
            result += ["--set", assignment] if assignment else [word]
            continue
        result.append(flag + equals + value)
        if takes_value[flag] and not equals and rest:
            result.append(rest.popleft())
        # Where MODEL has not come first, the next word may be MODEL.
        while flag in _LISTS and rest and not rest[0].startswith("-") and not arguments[0].startswith("-"):
            result += [flag, rest.popleft()]
    return [*result, *rest]


def _assignment(flag: str, value: str | None, rest: deque[str], serves: bool) -> str | None:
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
    return f"{name}={rest.popleft() if value is None else value}"


def _is_accepted(name: str, serves: bool) -> bool:
    section = name.partition(".")[0]
    if section in ALIASES:
        return serves or not ALIASES[section].setting.startswith("server.")
    return name in NOT_NEEDED or name in ALREADY_SO or section in Config.model_fields
