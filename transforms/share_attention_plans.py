from collections.abc import Hashable

from torch.fx import Node

from autodeploy.custom_ops.attention.cached_attention import cached_attention
from autodeploy.custom_ops.attention.latent_attention import latent_attention
from autodeploy.custom_ops.attention.plan_attention import plan_attention
from autodeploy.transforms.graph import argument, call, value
from autodeploy.transforms.insert_cached_attention import obstacle
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program


@transform(after=("insert_cached_attention", "group_kv_pools", "fuse_rope", "fuse_latent_rope"))
def share_attention_plans(program: Program) -> int:
    """Layers with one block table and the same heads divide their work by one plan. Gives the number of plans."""
    plans: dict[Hashable, Node] = {}
    for node in program.calls(cached_attention, latent_attention):
        if argument(node, "backend") != "cuda" or argument(node, "selected") or obstacle(node):
            continue
        query, cache, *metadata = (argument(node, name) for name in ("query", "cache", "table", "decodes", "prefills"))
        options = _options(node)
        alike = *metadata, value(query).shape[1], value(cache).shape, *options.values()
        if alike not in plans:
            plans[alike] = call(node, plan_attention, query, cache, *metadata, **options)
        node.update_kwarg("plan", plans[alike])
    return len(plans)


def _options(node: Node) -> dict[str, int]:
    """Those of plan_attention. Latent attention is planned in its absorbed form."""
    options = {name: argument(node, name) for name in ("window", "chunk")}
    if node.target is latent_attention:
        rank = value(argument(node, "weight")).shape[2]
        return options | {"key_dim": value(argument(node, "cache")).shape[-1], "value_dim": rank}
    key_dim = value(argument(node, "query")).shape[-1]
    return options | {"key_dim": key_dim, "value_dim": argument(node, "value_dim"), "causal": argument(node, "causal")}
