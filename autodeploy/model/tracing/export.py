"""Run torch.export on a transformers model, with the tokens of many sequences packed into one row."""

import io
import re
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from autodeploy.errors import UnsupportedModelError
from autodeploy.model.positions import first_position
from autodeploy.model.task import Task
from autodeploy.model.tracing import hooks
from autodeploy.model.tracing.canonical import canonicalize
from autodeploy.model.tracing.experts import experts_as_ops
from autodeploy.model.tracing.functional import functional
from autodeploy.model.tracing.mixers import mixers_as_ops
from autodeploy.model.tracing.token_wise import at, check_token_wise
from autodeploy.transforms.graph import TOKENS

_EXAMPLE_TOKENS = 13  # an example of 1 would fix the length; the graph still runs on 1
_MODEL_LINE = re.compile(r'File ".*?([^/\\"]*model[^/\\"]*\.py)", line (\d+)')


class _SkipIdleGradSwitches(TorchFunctionMode):
    """A `no_grad` within ours does nothing, but export would cut the whole graph apart at it and join it again."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._set_grad_enabled and args == (torch.is_grad_enabled(),):
            return None
        return func(*args, **(kwargs or {}))


class _Packed(nn.Module):
    def __init__(self, model: Any, task: Task, keep: Callable[[hooks.Recording], None]) -> None:
        super().__init__()
        self.model, self.generates = model, task is Task.GENERATE
        self.first_position = first_position(model)
        self.keep = keep  # export undoes a forward pass's changes to attributes

    def forward(self, tokens: Tensor, positions: Tensor, token_types: Tensor | None = None) -> Tensor:
        counted = positions + self.first_position if self.first_position else positions
        inputs = {"input_ids": tokens[None], "position_ids": counted[None], "use_cache": False}
        if token_types is not None:
            inputs["token_type_ids"] = token_types[None]
        with hooks.recording(positions, self.generates) as recording, _SkipIdleGradSwitches():
            self.keep(recording)
            return (self.model(**inputs).logits if self.generates else self.model.base_model(**inputs)[0])[0]


def export(model: Any, task: Task) -> tuple[Graph, dict[str, Tensor], int | None]:
    """The model's graph, the tensors that only the graph holds, and its attention chunk."""
    recordings: list[hooks.Recording] = []
    packed = _Packed(model, task, recordings.append)
    typed = task is not Task.GENERATE and getattr(model.config, "type_vocab_size", 0) > 1
    example = tuple(torch.arange(_EXAMPLE_TOKENS, dtype=torch.int32) for _ in range(3 if typed else 2))
    any_length = tuple({0: torch.export.Dim.DYNAMIC} for _ in example)
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = hooks.IMPLEMENTATION
    try:
        # A failed export prints thousands of lines of its partial graph.
        with torch.no_grad(), experts_as_ops(model), mixers_as_ops(model), redirect_stderr(io.StringIO()):
            program = torch.export.export(packed, example, dynamic_shapes=any_length, strict=False)
            program = functional(program)
    except Exception as error:
        source = _model_line("".join(traceback.format_exception(error)))
        raise UnsupportedModelError(f"{_cause(error)}{at(source)}") from error
    constants: dict[str, Any] = {name.removeprefix("model."): tensor for name, tensor in program.constants.items()}
    return _unlift(program, model), constants, recordings[-1].chunk


def _cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, UnsupportedModelError):
        return first_line
    if "Constraints violated" in first_line:
        return "its graph holds for only one number of tokens"
    if "data-dependent" in first_line:
        return "its control flow depends on the values of its tensors"
    return f"torch.export fails on it: {first_line}"


def _model_line(stack: str | None) -> str | None:
    lines = [f"{file}:{line}" for file, line in _MODEL_LINE.findall(stack or "") if file != "modeling_layers.py"]
    return lines[-1] if lines else None


def _unlift(program: ExportedProgram, model: Any) -> Graph:
    """The program's graph with weights read by name and concrete example values, in canonical form and checked."""
    if len(program.graph_signature.output_specs) != 1:
        raise UnsupportedModelError("it keeps state of its own between calls")
    if any(map(free_unbacked_symbols, program.range_constraints)):
        raise UnsupportedModelError("the shapes of its tensors depend on their values")

    @cache
    def evaluate(expression: Any) -> int:
        return int(expression.subs(dict.fromkeys(expression.free_symbols, TOKENS)))

    def concrete(example: Any) -> Any:
        if isinstance(example, Tensor):
            return torch.empty(concrete(example.shape), dtype=example.dtype, device="meta")
        if isinstance(example, list | tuple):
            return [concrete(item) for item in example]
        return evaluate(example.node.expr) if isinstance(example, torch.SymInt) else example

    first_names = {parameter: name for name, parameter in model.named_parameters()}
    untied = {name: first_names[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
    weights = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs if spec.target}
    for node in program.graph.nodes:
        if node.op == "placeholder" and (name := weights.get(node.name)):
            name = name.removeprefix("model.")
            node.op, node.target = "get_attr", untied.get(name, name)
        node.meta = {"val": concrete(node.meta.get("val")), "source": _model_line(node.meta.get("stack_trace"))}
    canonicalize(program.graph)
    check_token_wise(program.graph)  # first, since it can name the op that narrowed the range
    for length, allowed in program.range_constraints.items():
        if length.is_Symbol and (allowed.lower > 2 or allowed.upper < TOKENS):
            raise UnsupportedModelError(f"its graph holds only for {allowed.lower} to {allowed.upper} tokens")
    return program.graph
