"""Apply a head that a model gives only its last token to every token.

In a causal model, a token's hidden state is what it would be as the last one. The engine then picks the rows it needs.
"""

from collections.abc import Mapping

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from autodeploy.model.tracing.axes import descendants, family, tensors
from autodeploy.model.tracing.evaluate import Evaluator, NotComputableError
from autodeploy.transforms.graph import TOKENS, argument, call, constants, reshape, value


def head_on_every_token(graph: Graph, buffers: Mapping[str, Tensor]) -> None:
    [result] = graph.output_node().all_input_nodes
    if value(result).numel() % TOKENS == 0:
        return
    picks = [node for node in graph.nodes if _picks_the_last_token(node, buffers)]
    head = descendants(*picks) - {graph.output_node()}
    constant = constants(graph)
    others = {source for node in head - set(picks) for source in node.all_input_nodes} - head
    if result not in head or not others <= constant:
        return
    widened: dict[Node, Node] = {}
    try:
        for node in [node for node in graph.nodes if node in head]:
            widened[node] = _widen(node, widened, is_pick=node in picks)
    except (RuntimeError, ValueError, IndexError):
        return  # The head relies on having one row, and the gate reports the pick.
    output = graph.output_node()
    output.replace_input_with(result, reshape(output, widened[result], (TOKENS, value(result).numel())))


def _widen(node: Node, widened: dict[Node, Node], is_pick: bool) -> Node:
    """The node with a row for each token, where it had one row."""
    if is_pick or family(node) in ("reshape", "squeeze", "unsqueeze", "select"):
        source = node.all_input_nodes[0] if is_pick else widened[node.all_input_nodes[0]]
        shape = [size for size in value(node).shape if size != 1]
        if value(source).numel() == TOKENS * value(node).numel() and len(shape) == 1:
            leading = [1] * (value(node).ndim - 2)
            return reshape(node, source, (*leading, TOKENS, *shape))
        raise ValueError("It is not one row.")
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: widened.get(source, source))
    assert callable(node.target)
    return call(node, node.target, *args, **kwargs)


def _picks_the_last_token(node: Node, buffers: Mapping[str, Tensor]) -> bool:
    """x[:, -1], x[:, -1:] or x[:, [-1]]"""
    if family(node) not in ("select", "slice", "index") or not tensors(node):
        return False
    source = value(node.all_input_nodes[0])
    if source.numel() != TOKENS * value(node).numel():
        return False
    if family(node) == "index":
        place, *more = [index for index in argument(node, "indices") if index is not None]
        if more:
            return False
    else:
        place = argument(node, "index" if family(node) == "select" else "start")
    try:
        return (int(Evaluator(buffers, TOKENS).whole(place)) if isinstance(place, Node) else place) in (-1, TOKENS - 1)
    except NotComputableError:
        return False
