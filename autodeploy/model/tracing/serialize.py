"""A traced graph as JSON, so that the disk cache never has to unpickle anything."""

import json
import operator
from functools import cache, reduce
from typing import Any

import torch
from torch.fx import Graph, Node

from autodeploy.errors import UnsupportedModelError


def graph_to_json(graph: Graph) -> str:
    return json.dumps(
        [
            [node.name, node.op, _target_name(node.target), *map(_encode, (node.args, node.kwargs, node.meta))]
            for node in graph.nodes
        ]
    )


def graph_from_json(text: str, device: torch.device) -> Graph:
    """The graph, with `device` wherever the traced one named a device."""
    graph = Graph()
    nodes: dict[str, Node] = {}
    decoders = {
        "node": nodes.__getitem__,
        "device": lambda _: device,
        "torch": lambda name: getattr(torch, name),
        "tensor": lambda spec: torch.empty(spec[0], dtype=getattr(torch, spec[1]), device="meta"),
        "dict": lambda items: {key: decode(item) for key, item in items.items()},
    }

    def decode(item: Any) -> Any:
        if isinstance(item, dict):
            [(kind, contents)] = item.items()
            return decoders[kind](contents)
        return [decode(part) for part in item] if isinstance(item, list) else item

    for name, op, target, args, kwargs, meta in json.loads(text):
        target = _find_target(target) if op == "call_function" else target
        nodes[name] = graph.create_node(op, target, tuple(decode(args)), decode(kwargs), name)
        nodes[name].meta = decode(meta)
    return graph


def _encode(item: Any) -> Any:
    if isinstance(item, Node):
        return {"node": item.name}
    if isinstance(item, torch.device):
        return {"device": None}
    if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(item).removeprefix("torch.")}
    if isinstance(item, torch.Tensor):
        return {"tensor": [list(item.shape), str(item.dtype).removeprefix("torch.")]}
    if isinstance(item, dict):
        return {"dict": {key: _encode(part) for key, part in item.items()}}
    if isinstance(item, list | tuple):
        return [_encode(part) for part in item]
    if item is None or isinstance(item, int | float | str):
        return item
    raise UnsupportedModelError(f"its graph holds a {type(item).__name__}")


def _target_name(target: Any) -> str:
    if isinstance(target, str | torch._ops.OpOverload):
        return str(target)
    name: str = target.__name__
    if getattr(operator, name, None) is target:
        return name
    raise UnsupportedModelError(f"its graph calls {name}, which is not a tensor op")


@cache
def _find_target(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops) if "." in name else getattr(operator, name)
