"""Turn a weightless transformers model into a checked FX graph, through the disk cache."""

import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor
from torch.fx import Graph

from autodeploy import custom_ops
from autodeploy.core import disk_cache
from autodeploy.errors import UnsupportedModelError
from autodeploy.model.task import Task
from autodeploy.model.tracing.export import export
from autodeploy.model.tracing.serialize import graph_from_json, graph_to_json
from autodeploy.transforms import graph as graph_helpers


@dataclass(frozen=True)
class Trace:
    """A graph from packed `tokens` and `positions` to every token's logits, or an encoder's hidden states."""

    text: str
    constants: dict[str, Tensor]  # tensors that the forward pass made; neither parameters nor buffers
    chunk: int | None  # the length past which the model's chunked attention is not plain causal attention
    tp_plan: dict[str, str]  # how transformers splits each module over devices

    def graph(self, device: torch.device) -> Graph:
        return graph_from_json(self.text, device)


def trace(model: Any, task: Task, long_rope: bool) -> Trace:
    """`long_rope` is what freeze_rope was given: the one thing about the model that its config does not say."""
    try:
        # Code from a checkpoint may import anything, so no key could cover it.
        built_in = type(model).__module__.startswith("transformers.")
        entry = (
            disk_cache.cached("graphs", _key(model, long_rope), lambda: _build(model, task))
            if built_in
            else _build(model, task)
        )
    except UnsupportedModelError as error:
        raise UnsupportedModelError(
            f"This {model.config.model_type} model cannot be deployed: {error}. Run it with transformers instead."
        ) from error
    constants = safetensors.torch.load(entry)
    header = json.loads(constants.pop("header").numpy().tobytes())
    return Trace(header["graph"], constants, header["chunk"], dict(model.tp_plan or {}))


def _build(model: Any, task: Task) -> bytes:
    graph, constants, chunk = export(model, task)
    used = {str(node.target) for node in graph.find_nodes(op="get_attr")} - dict(model.named_buffers()).keys()
    tensors = {name: constants[name].contiguous().clone() for name in used & constants.keys()}
    header = json.dumps({"graph": graph_to_json(graph), "chunk": chunk}).encode()
    return safetensors.torch.save({"header": torch.frombuffer(bytearray(header), dtype=torch.uint8), **tensors})


def _key(model: Any, long_rope: bool) -> str:
    sources = [Path(inspect.getfile(type(model))), Path(graph_helpers.__file__)]
    for package in (Path(__file__).parents[1], Path(custom_ops.__file__).parent):
        sources += sorted(package.rglob("*.py"))
    config = model.config.to_dict() | {"_name_or_path": None}
    dtypes = [str(parameter.dtype) for parameter in model.parameters()]
    versions = [torch.__version__, transformers.__version__, type(model).__name__]
    return json.dumps([versions, config, long_rope, dtypes, [path.read_text("utf-8") for path in sources]], default=str)
