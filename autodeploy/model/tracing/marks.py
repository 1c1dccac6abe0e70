"""Mark the values in a decoder that a picture changes, so that they can be found in its graph. A mark does nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph
from transformers import PreTrainedModel

from autodeploy.model.tracing.hooks import traced_positions

EMBEDDINGS = "embeddings"
ROPE_POSITIONS = "rope_positions"

_library = torch.library.Library("autodeploy_tracing", "FRAGMENT")
_library.define("mark(Tensor value, str name) -> Tensor", tags=[torch.Tag.pointwise])
_library.impl("mark", lambda value, name: value.clone(), "CompositeExplicitAutograd")
mark = torch.ops.autodeploy_tracing.mark.default


class Marks(NamedTuple):
    """What is marked beside the embeddings."""

    rope_axes: int  # Unless this is 0, the decoder is given this many positions for each token.
    layers: int  # The results of this many of the first layers are marked.

    @property
    def names(self) -> list[str]:
        return [EMBEDDINGS, *[ROPE_POSITIONS] * bool(self.rope_axes), *map(after_layer, range(self.layers))]


def after_layer(layer: int) -> str:
    return f"after_layer_{layer}"


@contextmanager
def marking(model: PreTrainedModel, marks: Marks) -> Iterator[None]:
    decoder = model.get_decoder()
    embeds_itself = False

    def at_the_door(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        nonlocal embeds_itself
        embeds_itself = kwargs.get("inputs_embeds") is None
        if not embeds_itself:
            kwargs["inputs_embeds"] = mark(kwargs["inputs_embeds"], EMBEDDINGS)
        if marks.rope_axes:
            kwargs["position_ids"] = mark(traced_positions().expand(marks.rope_axes, 1, -1), ROPE_POSITIONS)
        return args, kwargs

    def after_embedding(_: nn.Module, args: Any, rows: Tensor) -> Tensor:
        return mark(rows, EMBEDDINGS) if embeds_itself else rows

    def after(layer: int, _: nn.Module, args: Any, rows: Tensor) -> Tensor:
        return mark(rows, after_layer(layer))

    with ExitStack() as hooks:
        hooks.enter_context(decoder.register_forward_pre_hook(at_the_door, with_kwargs=True))
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(after_embedding))
        for layer in range(marks.layers):
            hooks.enter_context(decoder.layers[layer].register_forward_hook(partial(after, layer)))
        yield


def marked_names(graph: Graph) -> set[str]:
    return {str(node.args[1]) for node in graph.find_nodes(op="call_function", target=mark)}


def remove_marks(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=mark):
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
