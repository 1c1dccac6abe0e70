"""Define an op in three parts: a torch reference, a fake for shapes, and a CUDA path.

This uses torch.library's low-level interface because `custom_op` costs tens of microseconds a call.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

Function = TypeVar("Function", bound=Callable[..., Any])

log = logging.getLogger("autodeploy")
_library = torch.library.Library("autodeploy", "FRAGMENT")

references: dict[OpOverload, Callable[..., Any]] = {}
cuda_paths: dict[OpOverload, Callable[..., Any]] = {}

_announced: set[tuple[OpOverload, str]] = set()
_recorded_reasons: ContextVar[list[str] | None] = ContextVar("recorded_reasons", default=None)


def op(*, mutates: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], OpOverload]:
    """Turn a torch function into torch.ops.autodeploy.<its name>. It runs wherever no other path does."""

    def define(reference: Callable[..., Any]) -> OpOverload:
        name = reference.__name__
        _library.define(name + torch.library.infer_schema(reference, mutates_args=mutates))
        _library.impl(name, reference, "CompositeExplicitAutograd")
        defined = getattr(torch.ops.autodeploy, name).default
        references[defined] = reference
        return defined

    return define


def fake(target: OpOverload) -> Callable[[Function], Function]:
    """Register the function that gives `target`'s result shapes without computing anything."""

    def register(function: Function) -> Function:
        torch.library.register_fake(target, function, lib=_library)
        return function

    return register


def cuda(target: OpOverload) -> Callable[[Function], Function]:
    """Register `target`'s CUDA path.

    It must work on meta tensors too. That is how its kernels are compiled ahead of time, and how it describes itself
    to the planner (see dry_run.py). For a case that its kernels do not cover, it calls `torch_path`.
    """

    def register(function: Function) -> Function:
        _library.impl(target, function, "CUDA")
        cuda_paths[target] = function
        return function

    return register


def torch_path(target: OpOverload, reason: str) -> Callable[..., Any]:
    """The reference, for a CUDA path whose kernel does not cover a case. Says so once, unless a plan has."""
    if (recorded := _recorded_reasons.get()) is not None:
        recorded.append(reason)
    elif (target, reason) not in _announced:
        log.warning("%s takes the slower torch path: %s.", target.name(), reason)
    _announced.add((target, reason))
    return references[target]


@contextmanager
def recording_torch_paths() -> Iterator[list[str]]:
    """In this thread, `torch_path` adds its reason to the list in place of the log."""
    reasons: list[str] = []
    token = _recorded_reasons.set(reasons)
    try:
        yield reasons
    finally:
        _recorded_reasons.reset(token)
