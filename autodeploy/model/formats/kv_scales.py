"""A checkpoint's calibrated scales for an FP8 cache, which bring its keys and values into FP8's range.

    attention(q, k, v) == attention(q * k_scale, k / k_scale, v / v_scale) * v_scale

So the scales are ordinary nodes of the graph, and the cache and its kernels know nothing of them.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from transformers import PreTrainedModel

from autodeploy.custom_ops.attention.attention import attention
from autodeploy.errors import CheckpointError
from autodeploy.model.formats.weight_format import REMEDY
from autodeploy.model.key_map import KeyMap
from autodeploy.transforms.graph import argument, call, value

aten = torch.ops.aten

KV_SCALE = ":kv_scale"  # The graph reads a scale by its key in the checkpoint and this ending.

_KEY = re.compile(r"\.(k|v|kv)_scale$")
_LAYER = re.compile(r".*?\.\d+\.")


class KvScales(NamedTuple):
    """The checkpoint's keys for one layer."""

    key: str
    value: str


def find_kv_scales(model: PreTrainedModel, keys: Collection[str]) -> dict[str, KvScales]:
    """By the start of the names in each layer that has them, such as `model.layers.3.`."""
    own = model.state_dict().keys()
    # Only a weight's name says whether the checkpoint adds or drops the model's prefix.
    layers = {_layer(key): _layer(name) for name, key in KeyMap(model, keys).direct.items() if name in own}
    found: dict[str, dict[str, str]] = {}
    for key in sorted(keys):
        if (match := _KEY.search(key)) and key not in own and (layer := layers.get(_layer(key))):
            found.setdefault(layer, {}).update(dict.fromkeys(match[1], key))
    for scales in found.values():
        if len(scales) == 1:
            raise CheckpointError(f"The weights have {scales.popitem()[1]}, but not the other of k_scale and v_scale.")
    return {layer: KvScales(scales["k"], scales["v"]) for layer, scales in found.items()}


def checked_scale(key: str, stored: Tensor) -> Tensor:
    """The nearest power of two above, so that scaling rounds nothing. Of a scale for each head, the largest serves."""
    if not stored.numel() or not (stored.float() > 0).all():
        raise CheckpointError(f"{key} is not a positive scale. {REMEDY}")
    return stored.float().max().log2().ceil().exp2()


def scale_attention(graph: Graph, scales: dict[str, KvScales]) -> None:
    for node in graph.find_nodes(op="call_function", target=attention) if scales else ():
        if not (layer := scales.get(_layer(_nearest_weight(argument(node, "key"))))):
            continue
        key_scale, value_scale = (_read(node, key) for key in layer)
        query, key, values = node.args[:3]
        node.update_arg(0, call(node, aten.mul.Tensor, query, key_scale))
        node.update_arg(1, call(node, aten.div.Tensor, key, key_scale))
        node.update_arg(2, call(node, aten.div.Tensor, values, value_scale))
        result = call(node.next, aten.mul.Tensor, node, value_scale)
        node.replace_all_uses_with(result, delete_user_cb=lambda user: user is not result)  # noqa: B023


def _layer(name: str) -> str:
    match = _LAYER.match(name)
    return match[0] if match else ""


def _nearest_weight(start: Node) -> str:
    """The name of the first weight within any layer on the way back from `start`."""
    waiting = [start]
    seen = {start}
    for node in waiting:
        if node.op == "get_attr" and _layer(str(node.target)):
            return str(node.target)
        waiting += [source for source in node.all_input_nodes if source not in seen]
        seen.update(node.all_input_nodes)
    return ""


def _read(before: Node, key: str) -> Node:
    with before.graph.inserting_before(before):
        scale = before.graph.get_attr(key + KV_SCALE)
    scale.meta["val"] = torch.empty((), device="meta")
    return call(before, aten.to.dtype, scale, value(before).dtype)
