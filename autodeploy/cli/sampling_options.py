"""The flags that SamplingParams declares."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import typer

from autodeploy.core.sampling_params import SamplingParams


def with_sampling(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `params` with a flag for each field of SamplingParams that has a description."""
    types = get_type_hints(SamplingParams)
    fields = SamplingParams.__pydantic_fields__  # type: ignore[attr-defined]
    flags = [_flag(name, types[name], field.description) for name, field in fields.items() if field.description]

    @functools.wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        params = SamplingParams(**{flag.name: options.pop(flag.name) for flag in flags})
        command(*arguments, params=params, **options)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "params"]
    run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    return run


def _flag(name: str, kind: Any, meaning: str) -> inspect.Parameter:
    if get_origin(kind) is Sequence:
        kind = list[get_args(kind)[0]]  # type: ignore[misc]
        meaning += " Repeatable."
    option = typer.Option("--" + name.replace("_", "-"), help=meaning, show_default=False)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
