"""Register transforms, and run the ones that the settings list."""

import difflib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, get_type_hints, overload

import pydantic
from torch.fx import Graph
from torch.fx.node import map_arg

from autodeploy.configs.schema import Config
from autodeploy.errors import ConfigError
from autodeploy.transforms.graph import value
from autodeploy.transforms.program import Program

Function = TypeVar("Function", bound=Callable[..., int])
Names = str | tuple[str, ...]

_SIDES = "before", "after"


@dataclass(frozen=True)
class Transform:
    function: Callable[..., int]
    options: type[pydantic.BaseModel]
    before: tuple[str, ...]
    after: tuple[str, ...]
    last: bool


@dataclass(frozen=True)
class Stage:
    """A transform with its validated options."""

    name: str
    function: Callable[..., int]
    options: dict[str, Any]


class _Move(NamedTuple):
    """A transform's `before` or `after` in the settings."""

    name: str
    side: str
    anchor: str

    def holds(self, order: list[str]) -> bool:
        return (order.index(self.name) > order.index(self.anchor)) == (self.side == "after")


class _Common(pydantic.BaseModel, extra="forbid"):
    """The options that every transform takes."""

    enabled: bool = True
    before: str | None = None
    after: str | None = None


_registered: dict[str, Transform] = {}


@overload
def transform(function: Function, /) -> Function: ...
@overload
def transform(*, before: Names = (), after: Names = (), last: bool = False) -> Callable[[Function], Function]: ...
def transform(function: Any = None, /, *, before: Names = (), after: Names = (), last: bool = False) -> Any:
    """Register `function(program, **options) -> number of matches` under its own name.

    Its annotated parameters are its options in YAML. `before` and `after` name transforms that it must precede or
    follow wherever both are enabled. With `last`, it follows even those that later layers of settings add.
    """

    def register(function: Function) -> Function:
        name = function.__name__
        earlier = _registered.get(function.__name__)
        if earlier and earlier.function.__module__.startswith("autodeploy.transforms."):
            raise ConfigError(f"{name} is a built-in transform. Give the one in {function.__module__} another name.")
        hints = get_type_hints(function)
        fields: dict[str, Any] = {
            option.name: (hints.get(option.name, Any), ... if option.default is option.empty else option.default)
            for option in list(inspect.signature(function).parameters.values())[1:]
        }
        options = pydantic.create_model(name, __base__=_Common, **fields)
        _registered[name] = Transform(function, options, _as_tuple(before), _as_tuple(after), last)
        return function

    return register(function) if function else register


def registered() -> dict[str, Transform]:
    return dict(_registered)


def _as_tuple(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def stages(config: Config) -> list[Stage]:
    """The enabled transforms in order. Any mistake in the settings shows here, before a model is read."""
    options = {name: _validate(name, config) for name in config.transforms}
    moves = [_Move(name, side, anchor) for name in options for side in _SIDES if (anchor := options[name].pop(side))]
    listed = sorted(options, key=lambda name: _registered[name].last)
    order = [name for name in _moved(listed, moves, config) if options[name].pop("enabled")]
    for name in order:
        pairs = [(name, later) for later in _registered[name].before] + [(e, name) for e in _registered[name].after]
        for first, second in pairs:
            if first in order and second in order and order.index(first) > order.index(second):
                raise ConfigError(f"{first} must run before {second}. Set transforms.{first}.before to {second}.")
    return [Stage(name, _registered[name].function, options[name]) for name in order]


def _moved(order: list[str], moves: list[_Move], config: Config) -> list[str]:
    """A move may take an earlier one's anchor away, so those that it undoes are made again."""
    undone = moves
    for _ in range(len(moves) + 1):
        for name, side, anchor in undone:
            order.remove(name)
            if anchor not in order:
                raise _unknown(
                    config, f"transforms.{name}.{side}", f"{anchor} is not another listed one", anchor, order
                )
            order.insert(order.index(anchor) + (side == "after"), name)
        if not (undone := [move for move in moves if not move.holds(order)]):
            return order
    path = f"transforms.{undone[0].name}.{undone[0].side}"
    raise ConfigError(f"{config.origin(path)}: {path} contradicts another before or after. Remove one of them.")


def _validate(name: str, config: Config) -> dict[str, Any]:
    path = f"transforms.{name}"
    if name not in _registered:
        raise _unknown(config, path, "no such transform is built in or registered by `plugins`", name, _registered)
    schema = _registered[name].options
    try:
        return dict(schema(**config.transforms[name]))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        key = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            raise _unknown(config, f"{path}.{key}", "no such option", key, schema.model_fields) from None
        raise ConfigError(f"{config.origin(f'{path}.{key}')}: {path}.{key}: {fault['msg']}.") from None


def _unknown(config: Config, path: str, problem: str, word: str, valid: Iterable[str]) -> ConfigError:
    nearest = difflib.get_close_matches(word, list(valid), n=1, cutoff=0)
    return ConfigError(f"{config.origin(path)}: {path}: {problem}. Did you mean {nearest[0]}?")


def run(stage: Stage, program: Program) -> None:
    for node in program.graph.nodes:
        node.meta.pop("replaces", None)  # `replace` notes these for one transform
    matches = stage.function(program, **stage.options)
    if not isinstance(matches, int):
        raise ConfigError(f"The transform {stage.name} must return its number of matches, not {matches!r}.")
    program.matches[stage.name] = matches
    _remove_dead_nodes(program.graph)
    try:
        program.graph.lint()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"The transform {stage.name} leaves a broken graph. {cause} Fix or disable it.") from None
    for node in program.graph.nodes:
        if node.op == "call_function" and "val" not in node.meta:  # inserted with torch.fx's own methods
            node.meta["val"] = node.target(*map_arg(node.args, value), **map_arg(node.kwargs, value))


def _remove_dead_nodes(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        writes = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        if not node.users and node.op not in ("placeholder", "output") and not writes:
            graph.erase_node(node)
