"""autodeploy plan"""

from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from autodeploy.cli.options import AsJson, Target
from autodeploy.cli.terminal import print_json, print_table
from autodeploy.errors import ConfigError

if TYPE_CHECKING:
    from autodeploy.planner import Plan

_REPORTED = (
    "dtype",
    "memory",
    "weight_bytes",
    "working_bytes",
    "max_seq_len",
    "longest_context",
    "request_len",
    "pools",
)


def plan(
    target: Target,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Plan for a GPU of this size, such as 80GiB, not for this device."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show how memory divides between weights and KV pools. Downloads no weights."""
    size = None if memory is None else _parse_size(memory)
    from autodeploy import planner

    result = planner.plan(target.model, target.config, size)
    limit = min(range(len(result.pools)), key=lambda index: result.pools[index]["concurrent_requests"])
    device = "cuda" if size else result.device  # a GPU that is not here is planned on the CPU
    if as_json:
        print_json({"device": device, **{name: getattr(result, name) for name in _REPORTED}, "limiting_pool": limit})
    else:
        _print_plan(result, device, limit)


def _parse_size(text: str) -> int:
    try:
        # A bare 80 would be bytes, which nobody means.
        if text.strip()[-1:].isalpha() and (size := TypeAdapter(ByteSize).validate_python(text)):
            return int(size)
    except ValidationError:
        pass
    raise ConfigError(f"--memory takes a size with its unit, such as 80GiB or 24GB, not {text!r}.")


def _size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")


def _print_plan(plan: "Plan", device: str, limit: int) -> None:
    concurrent = plan.pools[limit]["concurrent_requests"]
    print_table(
        [
            ("Device", device if plan.memory is None else f"{device}, {_size(plan.memory)} free"),
            ("Weights", f"{_size(plan.weight_bytes)}, {plan.dtype}"),
            ("Working memory", _size(plan.working_bytes)),
            ("KV cache", _size(sum(pool["bytes"] for pool in plan.pools))),
            ("max_seq_len", f"{plan.max_seq_len:,} tokens"),
            ("Longest context", f"{plan.longest_context:,} tokens"),
            ("Concurrent requests", f"{concurrent:,} of {plan.request_len:,} tokens each"),
        ]
    )
    print()
    print_table(
        [
            (
                f"{pool['kind']} {pool['window']:,}" if pool["window"] else pool["kind"],
                pool["layers"],
                f"{_size(pool['bytes_per_state'])} a state" if "snapshots" in pool else _size(pool["bytes_per_token"]),
                f"{pool['share']:.1%}",
                _size(pool["bytes"]),
                f"{pool['snapshots']:,} snapshots" if "snapshots" in pool else f"{pool['tokens']:,}",
                f"{pool['concurrent_requests']:,}" + (" (limit)" if index == limit else ""),
            )
            for index, pool in enumerate(plan.pools)
        ],
        header=("Pool", "Layers", "Per token", "Share", "Memory", "Tokens", "Requests"),
    )
