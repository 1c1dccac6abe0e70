"""Run torch.export on a model, with the tokens of many sequences packed into one row, and check what it gives."""

import io
import re
import traceback
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicSlidingWindowLayer

from autodeploy.errors import UnsupportedModelError
from autodeploy.model.calling import call_model, is_own_code
from autodeploy.model.positions import first_position
from autodeploy.model.task import Task
from autodeploy.model.tracing import hooks, lengths
from autodeploy.model.tracing.canonical import canonicalize, remove_dead_nodes
from autodeploy.model.tracing.compression import check_entries
from autodeploy.model.tracing.counting import count_by_positions, table_limit
from autodeploy.model.tracing.experts import experts_as_ops
from autodeploy.model.tracing.functional import functional
from autodeploy.model.tracing.indexers import needs_newer_transformers, recognize_indexers
from autodeploy.model.tracing.last_token import head_on_every_token
from autodeploy.model.tracing.mixers import mixers_as_ops
from autodeploy.model.tracing.obstacles import Obstacle, Obstacles, WholeStacks
from autodeploy.model.tracing.pieces import Piece, join
from autodeploy.model.tracing.plain_spellings import plain_spellings
from autodeploy.model.tracing.shifts import recognize_shifts
from autodeploy.model.tracing.spelled_attention import recognize_attention
from autodeploy.model.tracing.token_wise import check_token_wise

_BY_VALUE_REMEDY = (
    "Use `torch.where` in place of an `if` on a tensor or of picking tokens by a mask. For experts, use transformers' "
    "`use_experts_implementation`, or run every expert and weigh the results."
)


class Exported(NamedTuple):
    graph: Graph
    constants: dict[str, Tensor]  # The tensors that only the graph holds.
    limit: int | None  # The longest sequence that the graph holds for.
    evaluated: list[str]  # The buffers that masks and scales were read from.


class _NotingReads(dict[str, Tensor]):
    def __init__(self, buffers: dict[str, Tensor]) -> None:
        super().__init__(buffers)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        self.read.add(name)
        return super().__getitem__(name)


class _SkipIdleGradSwitches(TorchFunctionMode):
    """A `no_grad` within ours does nothing, but export would cut the whole graph apart at it and join it again."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._set_grad_enabled and args == (torch.is_grad_enabled(),):
            return None
        return func(*args, **(kwargs or {}))


class _Packed(nn.Module):
    def __init__(self, model: PreTrainedModel, task: Task, obstacles: Callable[[], Obstacles]) -> None:
        super().__init__()
        self.model = model
        self.generates = task is Task.GENERATE
        self.first_position = first_position(model)
        self.obstacles = obstacles  # A function, since export undoes a forward pass's changes to attributes.

    def forward(self, tokens: Tensor, positions: Tensor, token_types: Tensor | None = None) -> Tensor:
        counted = positions + self.first_position if self.first_position else positions
        optional = {"position_ids": counted[None]}
        if token_types is not None:
            optional["token_type_ids"] = token_types[None]
        with hooks.recording(positions, self.obstacles()), _SkipIdleGradSwitches(), ExitStack() as stack:
            if is_own_code(self.model):
                stack.enter_context(WholeStacks())
                stack.enter_context(plain_spellings(self.model))
            result = call_model(self.model if self.generates else self.model.base_model, tokens[None], **optional)
        return result[0] if result.ndim == 3 else result


class _ExportError(Exception):
    """Tracing gave no graph. Its cause is the model's own error, if there was one."""

    def __init__(self, obstacles: Obstacles) -> None:
        self.obstacles = obstacles


def export(model: PreTrainedModel, task: Task) -> Exported:
    def trace_at(length: int) -> Piece | Exception:
        try:
            return _trace_piece(model, task, length)
        except _ExportError as error:
            return error.__cause__ if isinstance(error.__cause__, AssertionError) else error

    if task is Task.GENERATE:
        _check_cache_layers(model)
    editable = is_own_code(model)
    try:
        piece = _trace_piece(model, task, lengths.EXAMPLE_TOKENS)
    except _ExportError as error:
        # A toy model's context may be shorter than the usual example.
        retried = trace_at(lengths.SHORT_EXAMPLE_TOKENS) if editable and error.__cause__ else None
        if not isinstance(retried, Piece) or not retried.longest or retried.longest >= lengths.EXAMPLE_TOKENS:
            raise _refusal(model, error.obstacles) from error.__cause__
        piece = retried
    # Some of transformers' models reconfigure themselves for a length, so those are traced only once.
    piece = join(piece, trace_at if editable else None)
    if piece.obstacles:
        raise _refusal(model, piece.obstacles)
    return Exported(piece.graph, piece.constants, piece.longest, sorted(piece.evaluated))


def _check_cache_layers(model: PreTrainedModel) -> None:
    """We trace a pass with no cache, which does not show a cache that drops keys by a rule of its own."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    for layer in DynamicSlidingWindowLayer.__subclasses__():
        if layer.__module__ == type(model).__module__ and getattr(layer, "_layer_type", None) in layer_types:
            reason = f"Its cache, {layer.__name__}, decides which keys a generated token sees"
            obstacles = Obstacles()
            obstacles.add(Obstacle(reason, "Put the window in the attention mask."), None)
            raise _refusal(model, obstacles)


def _trace_piece(model: PreTrainedModel, task: Task, example: int) -> Piece:
    obstacles = Obstacles()
    with lengths.recording_branches(obstacles) as branches:
        try:
            program = _run_export(model, task, example, obstacles)
        except Exception as error:
            _explain_failure(error, branches, example, obstacles)
            raise _ExportError(obstacles) from error
    shortest = lengths.shortest_length(branches, example)
    longest = lengths.longest_length(program)
    lengths.check_branches(branches, example, longest, obstacles)
    constants: dict[str, Any] = {name.removeprefix("model."): tensor for name, tensor in program.constants.items()}
    buffers = constants | dict(model.named_buffers(remove_duplicate=False))
    if not _unlift(program, model, obstacles):
        raise _ExportError(obstacles)

    graph = program.graph
    count_by_positions(graph)
    longest = min(filter(None, (longest, table_limit(graph, buffers))), default=None)
    recognize_indexers(graph, obstacles)
    remove_dead_nodes(graph)
    evaluated = _NotingReads(buffers)
    recognize_attention(graph, evaluated, longest, task is Task.GENERATE, obstacles)
    remove_dead_nodes(graph)
    check_entries(graph, obstacles)
    if task is Task.GENERATE:
        head_on_every_token(graph, buffers)
    recognize_shifts(graph, evaluated)
    remove_dead_nodes(graph)
    check_token_wise(graph, obstacles)
    below = lengths.failing(branches, shortest - 1) if shortest > 2 else None
    above = lengths.failing(branches, longest + 1) if longest else None
    return Piece(graph, constants, evaluated.read, obstacles, shortest, longest, below, above)


def _run_export(model: PreTrainedModel, task: Task, length: int, obstacles: Obstacles) -> ExportedProgram:
    typed = task is not Task.GENERATE and getattr(model.config, "type_vocab_size", 0) > 1
    example = tuple(torch.arange(length, dtype=torch.int32) for _ in range(3 if typed else 2))
    any_length = tuple({0: torch.export.Dim.DYNAMIC} for _ in example)
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = hooks.IMPLEMENTATION
    packed = _Packed(model, task, lambda: obstacles)
    # A failed export prints thousands of lines of its partial graph.
    with torch.no_grad(), experts_as_ops(model), mixers_as_ops(model), redirect_stderr(io.StringIO()):
        return functional(torch.export.export(packed, example, dynamic_shapes=any_length, strict=False))


def _explain_failure(error: Exception, branches: list[lengths.Branch], example: int, obstacles: Obstacles) -> None:
    source = obstacles.source("".join(traceback.format_exception(error)))
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    if isinstance(error, Obstacle):
        obstacles.add(error, source)
    elif "Constraints violated" in first_line:
        if not lengths.check_branches(branches, example, example + 1, obstacles):
            remedy = "Take the length from the input's shape, and do not turn it into a Python int."
            obstacles.add(Obstacle("Its graph holds for only one number of tokens", remedy), source)
    elif isinstance(error, TypeError) and (missing := re.search(r"forward\(\) missing .*: (.*)", first_line)):
        remedy = "Give its other arguments defaults."
        obstacles.add(Obstacle(f"It cannot run from token ids alone, since it needs {missing[1]}", remedy), source)
    elif "data-dependent" in first_line:
        obstacles.add(Obstacle("Its control flow depends on the values of its tensors", _BY_VALUE_REMEDY), source)
    else:
        remedy = "`torch.export.export` must be able to trace `forward`, given only token ids of any length."
        obstacles.add(Obstacle(f"torch.export fails on it: {first_line or type(error).__name__}", remedy), source)


def _refusal(model: PreTrainedModel, obstacles: Obstacles) -> UnsupportedModelError:
    editable = is_own_code(model)
    ending = "" if editable else "\nRun it with transformers instead."
    if editable and _has_built_in_twin(model):
        ending = "\ntransformers has this architecture too. To use its code, set model_kwargs.auto_map to null."
    heading = f"This {model.config.model_type} model cannot be deployed:"
    if not editable and needs_newer_transformers(model):
        return UnsupportedModelError(
            f"{heading}\n- Its sparse attention cannot be read in transformers {transformers.__version__}. "
            "Upgrade it to 5.27 or newer."
        )
    return UnsupportedModelError(f"{heading}\n{obstacles.describe(editable)}{ending}")


def _has_built_in_twin(model: PreTrainedModel) -> bool:
    return bool(getattr(model.config, "auto_map", None)) and type(model).__name__ in dir(transformers)


def _unlift(program: ExportedProgram, model: PreTrainedModel, obstacles: Obstacles) -> bool:
    """Give the program's graph weights by name and concrete example values, in canonical form, if it can have them."""
    graph = program.graph
    sources = {node: obstacles.source(node.meta.get("stack_trace")) for node in graph.nodes}
    if changed := [spec.target for spec in program.graph_signature.output_specs if spec.target]:
        reason = f"It keeps state of its own between calls, in {changed[0].removeprefix('model.')}"
        obstacles.add(Obstacle(reason, "Do not write to buffers or inputs in eval mode. We keep the caches."), None)
        return False
    if any(map(free_unbacked_symbols, program.range_constraints)):
        first = next((node for node in graph.nodes if node.meta.get("unbacked_bindings")), None)
        obstacle = Obstacle("The shapes of its tensors depend on their values", _BY_VALUE_REMEDY)
        obstacles.add(obstacle, sources.get(first))
        return False

    first_names = {parameter: name for name, parameter in model.named_parameters()}
    untied = {name: first_names[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
    weights = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs if spec.target}
    uneven = {node for node in graph.nodes if not lengths.is_even(node.meta.get("val"))}
    for node in graph.nodes:
        if node.op == "placeholder" and (name := weights.get(node.name)):
            name = name.removeprefix("model.")
            node.op = "get_attr"
            node.target = untied.get(name, name)
        node.meta = {"val": lengths.concrete(node.meta.get("val")), "source": sources[node]}
    canonicalize(graph, keep=uneven)
    if first := next((node for node in graph.nodes if node in uneven), None):
        remedy = "Do not pad the tokens to a multiple or group them. For chunked attention, use a mask."
        obstacles.add(Obstacle("It divides the sequence into blocks", remedy), sources[first])
    return first is None
