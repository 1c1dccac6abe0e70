import torch
from torch.fx import Node

from autodeploy.transforms.graph import TOKENS, call, constants, is_call, token_axis, value
from autodeploy.transforms.pipeline import transform
from autodeploy.transforms.program import Program

aten = torch.ops.aten


@transform
def gather_logits(program: Program) -> int:
    """Pick the rows that are sampled or scored before the vocabulary projection, rather than after it.

    Tracing has shown that only attention mixes tokens, so the order makes no difference to the result.
    """
    if not (node := vocabulary_projection(program)):
        return 0
    rows = program.input("logit_rows")
    [selection] = rows.users
    [hidden] = set(node.all_input_nodes) - constants(program.graph)
    node.replace_input_with(hidden, call(node, aten.index_select.default, hidden, token_axis(hidden), rows))
    selection.replace_all_uses_with(selection.all_input_nodes[0])
    return 1


def vocabulary_projection(program: Program) -> Node | None:
    """The last linear layer, if the logits come from its result alone and their rows are still picked after it."""
    [selection] = program.input("logit_rows").users
    constant = constants(program.graph)
    node = selection.all_input_nodes[0]
    while len(node.users) == 1:
        varying = [source for source in node.all_input_nodes if source not in constant]
        if len(varying) != 1:
            break
        if is_call(node, aten.linear.default, aten.matmul.default) and TOKENS in value(varying[0]).shape:
            return node
        node = varying[0]
    return None
