"""Turn a weightless transformers model into a checked FX graph, through the disk cache."""

import inspect
import json
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch import Tensor
from torch.fx import Graph
from transformers import PreTrainedModel

from autodeploy import custom_ops
from autodeploy.core import disk_cache
from autodeploy.errors import UnsupportedModelError
from autodeploy.model.calling import is_own_code
from autodeploy.model.task import Task
from autodeploy.model.tracing.export import export
from autodeploy.model.tracing.marks import Marks, marked_names, marking, remove_marks
from autodeploy.model.tracing.serialize import graph_from_json, graph_to_json
from autodeploy.model.tracing.token_wise import has_memory
from autodeploy.transforms import graph as graph_helpers


@dataclass(frozen=True)
class Trace:
    """A graph from packed `tokens` and `positions` to every token's logits, or an encoder's hidden states."""

    text: str
    constants: dict[str, Tensor]  # tensors that the forward pass made; neither parameters nor buffers
    limit: int | None  # the length at which an assertion or a table of positions ends
    evaluated: list[str]  # buffers whose values are built into the graph, such as a causal mask
    weights: list[str]  # the names of the tensors that it reads
    has_memory: bool  # whether it has any attention or recurrent layer
    tp_plan: dict[str, str]  # how transformers splits each module over devices

    def graph(self, device: torch.device, with_marks: bool = False) -> Graph:
        graph = graph_from_json(self.text, device)
        if not with_marks:
            remove_marks(graph)
        return graph


def trace(
    model: PreTrainedModel, task: Task, long_rope: bool, marks: Marks | None = None, extra_key: str = ""
) -> Trace:
    """`long_rope` is what freeze_rope was given: the one thing about the model that its config does not say.

    A class of our own making is cached too, given an `extra_key` that spells out all else that shapes its graph.
    """
    if is_own_code(model) and not extra_key:  # It may import anything, so no key could cover it.
        entry = _build(model, task, marks)
    else:
        key = f"{marks} {extra_key} {_key(model, long_rope)}"
        entry = disk_cache.cached("graphs", key, lambda: _build(model, task, marks))
    constants = safetensors.torch.load(entry)
    header = json.loads(constants.pop("header").numpy().tobytes())
    return Trace(constants=constants, tp_plan=dict(model.tp_plan or {}), **header)


def _build(model: PreTrainedModel, task: Task, marks: Marks | None) -> bytes:
    with marking(model, marks) if marks else nullcontext():
        graph, constants, limit, evaluated = export(model, task)
    if marks and (lost := set(marks.names) - marked_names(graph)):
        raise UnsupportedModelError(f"Its graph does not use its decoder's {min(lost)}.")
    weights = sorted({str(node.target) for node in graph.find_nodes(op="get_attr")})
    used = set(weights) - dict(model.named_buffers()).keys()
    tensors = {name: constants[name].contiguous().clone() for name in used & constants.keys()}
    facts = {
        "text": graph_to_json(graph),
        "limit": limit,
        "evaluated": evaluated,
        "weights": weights,
        "has_memory": has_memory(graph),
    }
    header = json.dumps(facts).encode()
    return safetensors.torch.save({"header": torch.frombuffer(bytearray(header), dtype=torch.uint8), **tensors})


def _key(model: PreTrainedModel, long_rope: bool) -> str:
    sources = [Path(inspect.getfile(type(model))), Path(graph_helpers.__file__)]
    for package in (Path(__file__).parents[1], Path(custom_ops.__file__).parent):
        sources += sorted(package.rglob("*.py"))
    config = model.config.to_dict() | {"_name_or_path": None, "quantization_config": None}
    dtypes = {name: str(parameter.dtype) for name, parameter in model.named_parameters()}
    versions = [torch.__version__, transformers.__version__, type(model).__name__]
    return json.dumps([versions, config, long_rope, dtypes, [path.read_text("utf-8") for path in sources]], default=str)
