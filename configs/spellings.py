"""Turn a layer of settings, as people write it, into the names and forms of the schema."""

import logging
import os
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from autodeploy.configs.aliases import ALIASES, ALREADY_SO, NOT_NEEDED, Alias
from autodeploy.configs.refusals import refusal
from autodeploy.configs.schema import Config, Section, origin
from autodeploy.errors import ConfigError

log = logging.getLogger("autodeploy")

_FRACTION = "kv_cache_config.free_gpu_memory_fraction"
_THEIRS = ALIASES.keys() | ALREADY_SO.keys()


class Assignment(NamedTuple):
    """One top-level key of a file, or one argument."""

    key: str  # dotted, in our names
    value: Any
    written: str  # the key as the user spelt it
    lines: dict[str, str]  # from a dotted key as written to its origin

    def origin(self, key: str) -> str:
        """Where a dotted key in our names was set."""
        return origin(self.lines, self.written + key[len(self.key) :])

    def nested(self) -> dict[str, Any]:
        """As a layer of its own, with the short forms expanded."""
        value = self.value
        for part in reversed(self.key.split(".")):
            value = {part: value}
        return _spelt_out(value)


def assignments(settings: Mapping[Any, Any], lines: dict[str, str]) -> list[Assignment]:
    """The settings of one file, or all the arguments, in our names. Two spellings that disagree are refused."""
    found: list[Assignment] = []
    for key, value in settings.items():
        written = str(key)
        # vLLM's files spell a key as its flag.
        name = written.replace("-", "_") if written.islower() and "." not in written else written
        found += _in_our_names(Assignment(name, value, written, lines))
    for index, later in enumerate(found):
        for earlier in found[:index]:
            _check_agreement(earlier, later)
    return _with_one_memory_budget(found)


def _in_our_names(given: Assignment) -> Iterator[Assignment]:
    name = given.key
    value = given.value
    if name in ALIASES:
        if value is not None:
            yield _converted(given, ALIASES[name])
    elif name in NOT_NEEDED:
        if value:
            log.warning("%s is not needed: %s.", given.written, NOT_NEEDED[name])
    elif name in ALREADY_SO:
        if value is not None and value not in ALREADY_SO[name]:
            accepted = " or ".join(map(str, ALREADY_SO[name]))
            message = str(refusal(name)).replace("is not supported", f"can only be {accepted}", 1)
            raise ConfigError(f"{given.origin(name)}: {message}")
    elif (section := name.partition(".")[0]) in ALIASES:
        yield given._replace(key=ALIASES[section].setting + name[len(section) :])
    elif isinstance(value, Mapping) and (aliased := [key for key in value if f"{name}.{key}" in _THEIRS]):
        own = {key: inner for key, inner in value.items() if key not in aliased}
        if own or name in Config.model_fields:
            yield given._replace(value=own)
        for key in aliased:
            yield from _in_our_names(Assignment(f"{name}.{key}", value[key], f"{given.written}.{key}", given.lines))
    else:
        yield given


def _converted(given: Assignment, alias: Alias) -> Assignment:
    try:
        value = alias.convert(given.value) if alias.convert else given.value
    except ValueError as wanted:
        fault = f"{given.written} is {reprlib.repr(given.value)}, but should be {wanted}."
        raise ConfigError(f"{given.origin(given.key)}: {fault}") from None
    return given._replace(key=alias.setting, value=value)


def _check_agreement(first: Assignment, second: Assignment) -> None:
    """Under our own names the later argument wins, as `--set` does over a flag."""
    if first.key == first.written and second.key == second.written:
        return
    if _disagree(first.nested(), second.nested()):
        setting = max(first.key, second.key, key=len)
        raise ConfigError(
            f"{second.origin(second.key)}: {first.written} and {second.written} both set {setting}, "
            "and they disagree. Remove one."
        )


def _disagree(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return any(_disagree(first[key], second[key]) for key in first if key in second)
    # As text, since "2048" is 2048 and FP8 is fp8.
    return first != second and str(first).lower() != str(second).lower()


def _with_one_memory_budget(found: list[Assignment]) -> list[Assignment]:
    """vLLM's budget and TensorRT-LLM's size the same cache. The one in the later layer holds."""
    fractions = [each for each in found if _sets(each.nested(), _FRACTION)]
    if not fractions:
        return found
    if utilizations := [each for each in found if _sets(each.nested(), "gpu_memory_utilization")]:
        where = utilizations[0].origin("gpu_memory_utilization")
        raise ConfigError(f"{where}: gpu_memory_utilization and {_FRACTION} both size the cache. Remove one.")
    where = fractions[0].origin(_FRACTION)
    return [Assignment("gpu_memory_utilization", None, "", {"": where}), *found]


def _sets(layer: Any, key: str) -> bool:
    for part in key.split("."):
        layer = layer.get(part) if isinstance(layer, Mapping) else None
    return layer is not None


def _spelt_out(layer: dict[str, Any]) -> dict[str, Any]:
    """Expands the short forms. It precedes the merge, so that `name: false` keeps a transform's options."""
    layer = _without_empty_groups(layer, Config)
    if isinstance(graphs := layer.get("cuda_graph_config"), bool):
        layer["cuda_graph_config"] = {} if graphs else None
    if isinstance(plugins := layer.get("plugins", []), str | os.PathLike | None):
        layer["plugins"] = [plugins] if plugins else []
    if isinstance(transforms := layer.get("transforms"), Mapping):
        layer["transforms"] = {name: _transform_options(options) for name, options in transforms.items()}
    return layer


def _transform_options(options: Any) -> Any:
    if isinstance(options, bool):
        return {"enabled": options}
    return {} if options is None else options


def _without_empty_groups(layer: Mapping[str, Any], section: type[Section]) -> dict[str, Any]:
    """A heading whose lines are all commented out reads as null."""
    kept = {}
    sections = section.sections()
    for key, value in layer.items():
        if key in sections and isinstance(value, Mapping):
            kept[key] = _without_empty_groups(value, sections[key])
        elif value is not None or key not in section.groups():
            kept[key] = value
    return kept
