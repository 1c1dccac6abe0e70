"""Make some of a model's hidden states a further output of its graph, for a drafter to read."""

import torch
from torch.fx import Node

from autodeploy.errors import UnsupportedModelError
from autodeploy.transforms.gather_logits import vocabulary_projection
from autodeploy.transforms.graph import TOKENS, call, constants, reshape, value
from autodeploy.transforms.program import Program

aten = torch.ops.aten

FINAL_HIDDEN = -1  # In place of a layer, this asks for what the vocabulary projection reads.


def tap_hidden_states(program: Program, layer_names: list[str], layers: list[int]) -> None:
    """The output is the inputs of those layers, side by side. The graph must be as it was traced."""
    output = program.graph.output_node()
    final = _final_hidden(program)
    width = value(final).shape[-1]
    taps = []
    for layer in layers:
        tap = final if layer == FINAL_HIDDEN else _input_of(program, layer_names[layer], width)
        tap = reshape(output, tap, (TOKENS, width))
        taps.append(tap if value(tap).dtype == program.dtype else call(output, aten.to.dtype, tap, program.dtype))
    program.add_output(call(output, aten.cat.default, taps, -1) if len(taps) > 1 else taps[0])


def _final_hidden(program: Program) -> Node:
    projection = vocabulary_projection(program)
    if projection is None:
        raise _untappable("it has no plain vocabulary projection")
    [hidden] = set(projection.all_input_nodes) - constants(program.graph)
    return hidden


def _input_of(program: Program, layer_name: str, width: int) -> Node:
    """The residual stream as a layer finds it: the last rows made before its first weight that are read after it."""
    graph = program.graph
    constant = constants(graph)
    own: set[Node] = set()
    for node in graph.nodes:
        is_weight = node.op == "get_attr" and str(node.target).startswith(f"{layer_name}.")
        if is_weight or not own.isdisjoint(node.all_input_nodes):
            if node not in constant:
                return _live_ancestor(node, constant, width, layer_name)
            own.add(node)
    raise _untappable(f"its graph does not use {layer_name}")


def _live_ancestor(first_use: Node, constant: set[Node], width: int, layer_name: str) -> Node:
    # A layer may project its input several times before the residual sum reads it, so the search goes by that sum.
    pending = set(first_use.all_input_nodes) - constant
    while pending:
        node = max(pending)
        pending.remove(node)
        example = value(node)
        is_rows = isinstance(example, torch.Tensor) and example.numel() == TOKENS * width
        if is_rows and any(user > first_use and user.target is aten.add.Tensor for user in node.users):
            return node
        pending |= set(node.all_input_nodes) - constant
    raise _untappable(f"{layer_name} has no residual connection")


def _untappable(cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"This model's hidden states cannot be given to a drafter: {cause}. Use the method suffix or draft_model."
    )
