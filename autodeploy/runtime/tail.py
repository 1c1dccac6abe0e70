"""Find the end of a body where no token sees another any more. Only the rows that get logits need to go through it."""

from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from autodeploy.transforms.graph import TOKENS, value


class Tail(NamedTuple):
    calls: list[Node]
    inputs: list[Node]  # These are the earlier values that it reads, each with one entry for each token.


def find_tail(body: list[Node], hidden: Node) -> Tail:
    """The calls after the last one that reads a cache: usually the rest of the last layer, after its attention."""
    start = max((index + 1 for index, node in enumerate(body) if _reads_other_tokens(node)), default=0)
    # An op's results are taken apart before the tail starts.
    while start < len(body) and any(isinstance(value(source), list | tuple) for source in body[start].all_input_nodes):
        start += 1
    calls = body[start:]
    sources = dict.fromkeys(source for node in calls for source in node.all_input_nodes)
    inputs = [source for source in sources if source.op != "get_attr" and source not in calls]
    if hidden in calls and all(map(_has_a_row_for_each_token, inputs)):
        return Tail(calls, inputs)
    return Tail([], [hidden])


def _reads_other_tokens(node: Node) -> bool:
    """Tracing has shown that only our ops mix tokens, and they do so through a cache, which has no token axis."""
    return any(source.op == "placeholder" and not _has_a_row_for_each_token(source) for source in node.all_input_nodes)


def _has_a_row_for_each_token(node: Node) -> bool:
    example = value(node)
    return isinstance(example, Tensor) and example.shape.count(TOKENS) == 1 and node.name not in ("decodes", "prefills")
