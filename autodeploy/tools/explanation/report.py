"""What each transform did, what is left, and what the deployment fixes ahead of time."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from torch.fx import Node

from autodeploy.compiler.compiler import Rewrite, rewrites
from autodeploy.compiler.planner import Plan
from autodeploy.compiler.verify.changes import operations
from autodeploy.compiler.verify.verdict import Verdict, verify
from autodeploy.custom_ops.attention.cached_attention import cached_attention
from autodeploy.custom_ops.attention.latent_attention import latent_attention
from autodeploy.custom_ops.attention.layer import pinned_length
from autodeploy.custom_ops.launch.kernel import planning_for
from autodeploy.model.task import Task
from autodeploy.runtime import encoder_batch
from autodeploy.runtime.buckets import Buckets
from autodeploy.runtime.devices import running_on
from autodeploy.tools.explanation.nodes import is_free, is_ours, op_name
from autodeploy.transforms.generate.generate_kernels import GATHERED
from autodeploy.transforms.graph import argument, value
from autodeploy.transforms.program import Program


@dataclass(frozen=True)
class Report:
    plan: Plan
    rewrites: list[Rewrite]
    facts: dict[str, Any]  # as `explain --json` prints them

    def fixed(self) -> list[tuple[str, str]]:
        """The pinned lengths and the graph buckets, in words."""
        rows = []
        buckets = self.facts["graph_buckets"]
        for pin in self.facts["pinned_lengths"]:
            length = (
                f"{pin['max_kv_len']:,} tokens" if pin["max_kv_len"] else "none: a contiguous cache keeps its length"
            )
            rows.append(
                ("Pinned length", f"{length}, in {pin['layers']} {'sliding' if pin['window'] else 'full'} layers")
            )
        rows.append(("CUDA graphs", f"off: {buckets['off']}" if buckets["off"] else "on"))
        sizes = {"Batch sizes": buckets["batch_sizes"], "Token counts": buckets["num_tokens"]}
        return rows + [(name, " ".join(map(str, counts))) for name, counts in sizes.items() if counts]


def report(plan: Plan) -> Report:
    program = plan.program
    config = plan.config
    with running_on(program.device), planning_for(program.gpu):
        history = list(rewrites(plan.source, config, program.device, program.max_seq_len))
        verdicts = [verify(each.before, each.after, plan.source) if config.verify else None for each in history]
    facts = {
        "model": plan.source.files.name,
        "device": "cuda" if plan.memory and plan.device == "cpu" else plan.device,  # a GPU that is not here
        "dtype": plan.dtype,
        "max_seq_len": plan.max_seq_len,
        "transforms": list(map(_transform, history, verdicts)),
        "unfused": _unfused(program),
        "generated": _generated(program),
        "slow_paths": plan.slow_paths,
        "pools": plan.pools,
        "pinned_lengths": _pinned_lengths(program),
        "graph_buckets": _buckets(plan),
    }
    return Report(plan, history, facts)


def _transform(rewrite: Rewrite, verdict: Verdict | None) -> dict[str, Any]:
    return {
        "name": rewrite.stage.name,
        "matches": rewrite.after.matches[rewrite.stage.name],
        "nodes_before": len(_computing(rewrite.before)),
        "nodes_after": len(_computing(rewrite.after)),
        "seconds": rewrite.seconds,
        "verify": verdict and asdict(verdict),
    }


def _computing(program: Program) -> list[Node]:
    return [node for node in operations(program.graph) if not is_free(node)]


def _unfused(program: Program) -> list[dict[str, Any]]:
    """The ops that still launch one of torch's kernels, the commonest first."""
    left: dict[str, list[Node]] = defaultdict(list)
    for node in _computing(program):
        if not is_ours(node):
            left[op_name(node)].append(node)
    return [
        {"op": op, "count": len(nodes), "sources": sorted({x.meta["source"] for x in nodes if x.meta.get("source")})}
        for op, nodes in sorted(left.items(), key=lambda item: -len(item[1]))
    ]


def _generated(program: Program) -> list[dict[str, Any]]:
    """The generated kernels by the ops that they hold, the commonest first."""
    kernels = Counter(
        (tuple(target.__name__.partition(".")[0] for target in node.meta[GATHERED]), node.meta["source"])
        for node in program.graph.nodes
        if GATHERED in node.meta
    )
    return [{"ops": list(ops), "count": count, "source": source} for (ops, source), count in kernels.most_common()]


def _pinned_lengths(program: Program) -> list[dict[str, Any]]:
    """None stands for a contiguous cache, which keeps its true length because its strides depend on it."""
    paged = program.kv_cache_config.layout == "paged"
    pinned: Counter[tuple[int, int | None]] = Counter()
    for node in program.calls(cached_attention, latent_attention):
        window = argument(node, "window")
        length = pinned_length(value(argument(node, "table")), program.tokens_per_block, window)
        pinned[window, length if paged else None] += 1
    return [{"window": window, "layers": count, "max_kv_len": length} for (window, length), count in pinned.items()]


def _buckets(plan: Plan) -> dict[str, Any]:
    """The sizes that a GPU captures, and why none is captured here, if none is."""
    config = plan.config
    graphs = plan.config.cuda_graph_config
    off = None
    if graphs is None:
        off = "cuda_graph_config is null"
    elif not plan.program.capturable:
        off = "a transform has set program.capturable to False"
    elif plan.memory is None:
        off = "this is a CPU; the sizes are a GPU's"
    if graphs and plan.source.task is not Task.GENERATE:
        captured = encoder_batch.buckets(graphs, config.max_batch_size, config.max_num_tokens, plan.max_seq_len)
        batch_sizes = sorted({x.batch_size for x in captured})
        tokens = sorted({x.num_tokens for x in captured})
    else:
        buckets = Buckets(graphs, config.max_batch_size, config.max_num_tokens)
        batch_sizes = buckets.batch_sizes
        tokens = buckets.num_tokens
    return {"batch_sizes": batch_sizes, "num_tokens": tokens, "off": off}
