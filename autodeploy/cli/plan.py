"""autodeploy plan"""

from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from autodeploy.cli.options import AsJson, Target
from autodeploy.cli.terminal import print_json, print_table
from autodeploy.errors import ConfigError

if TYPE_CHECKING:
    from autodeploy.compiler.planner import Plan

Memory = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Plan for a GPU with this much free, such as 80GiB. Without --gpu, an H100."),
]
GpuName = Annotated[
    str | None, typer.Option(metavar="CARD", help="Plan for this card, such as H100, A100, L4 or RTX4090.")
]
_REPORTED = (
    "device world_size dtype memory weight_bytes working_bytes max_seq_len longest_context request_len pools "
    "limiting_pool slow_paths quantization host_weight_bytes"
)


def plan(target: Target, gpu: GpuName = None, memory: Memory = None, as_json: AsJson = False) -> None:
    """Show how memory divides between weights and KV pools, and any slow paths. Downloads no weights."""
    result = make_plan(target, gpu, memory)
    if as_json:
        print_json({name: getattr(result, name) for name in _REPORTED.split()})
    else:
        print_plan(result)


def make_plan(target: Target, gpu: str | None, memory: str | None) -> "Plan":
    size = _parse_size(memory)
    from autodeploy.compiler import planner
    from autodeploy.custom_ops.launch.gpus import find_card

    card = None if gpu is None else find_card(gpu)
    return planner.plan(target.model, target.config, size, card=card)


def _parse_size(text: str | None) -> int | None:
    if text is None:
        return None
    try:
        # A bare 80 would be bytes, which nobody means.
        if text.strip()[-1:].isalpha() and (size := TypeAdapter(ByteSize).validate_python(text)):
            return int(size)
    except ValidationError:
        pass
    raise ConfigError(f"--memory takes a size with its unit, such as 80GiB or 24GB, not {text!r}.")


def _size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")


def print_plan(plan: "Plan") -> None:
    _print_memory(plan)
    if plan.program.gpu:
        print()
        print_table([("Slow path", line) for line in plan.slow_paths] or [("Slow paths", "none")])


def _print_memory(plan: "Plan") -> None:
    rows = [
        ("Device", plan.device if plan.memory is None else f"{plan.device}, {_size(plan.memory)} free"),
        ("Weights", f"{_size(plan.weight_bytes)}, {plan.dtype}"),
        *(("Quantization", line) for line in plan.quantization),
        ("Working memory", _size(plan.working_bytes)),
        ("KV cache", _size(sum(pool["bytes"] for pool in plan.pools))),
        ("max_seq_len", f"{plan.max_seq_len:,} tokens"),
        ("Longest context", f"{plan.longest_context:,} tokens"),
    ]
    if plan.host_weight_bytes:
        rows.insert(2, ("Weights on the host", _size(plan.host_weight_bytes)))
    if plan.world_size > 1:
        rows.insert(0, ("Ranks", f"{plan.world_size}; memory is for each of them"))
    if (limit := plan.limiting_pool) is None:
        print_table(rows)
        return
    concurrent = plan.pools[limit]["concurrent_requests"]
    print_table([*rows, ("Concurrent requests", f"{concurrent:,} of {plan.request_len:,} tokens each")])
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
