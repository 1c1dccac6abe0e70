"""DFlash2: DFlash with a convolution around each sublayer, and a selector that corrects a draft by the one before.

A convolution reads only the earlier rows of its own block, so it keeps no state between rounds.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph

from autodeploy.custom_ops.recurrent.causal_conv import causal_conv
from autodeploy.speculation.dflash import DFlash
from autodeploy.speculation.head_config import HeadConfig
from autodeploy.speculation.heads import HeadPart, weightless_linear
from autodeploy.transforms.graph import argument, call, replace


class DFlash2(DFlash):
    def __init__(self, head: HeadConfig, dtype: torch.dtype) -> None:
        super().__init__(head, dtype)
        width = head.layers.hidden_size
        sizes = width, head.options["conv_kernel_size"], head.options["conv_group_size"]
        for layer in self.model.model.layers:
            layer.attention_conv = _Convolutions(*sizes, dtype)
            layer.mlp_conv = _Convolutions(*sizes, dtype)
        rank = head.options["selector_rank"]
        selector = nn.Module()
        selector.hidden_projection = weightless_linear(width, rank, dtype)
        selector.predecessor_codebook = weightless_linear(rank, head.layers.vocab_size, dtype).weight
        selector.successor_codebook = weightless_linear(rank, head.layers.vocab_size, dtype).weight
        self.model.candidate_selector = selector

    def parts(self) -> dict[str, HeadPart]:
        width = self._head.layers.hidden_size
        return super().parts() | {"step": HeadPart(self._block, 1), "correct": HeadPart(self._correction, width)}

    def edit(self, graph: Graph) -> None:
        """The tracer takes a shift for a sequence's history. Here it is only the batch's earlier rows."""
        super().edit(graph)
        for node in graph.find_nodes(op="call_function", target=causal_conv):
            replace(node, call(node, torch.ops.aten.roll.default, node.args[0], [argument(node, "dilation")], [0]))
            graph.erase_node(node)

    def _block(self, tokens: Tensor, positions: Tensor, places: Tensor) -> Tensor:
        """`places` counts the rows of each block from 0."""
        decoder = self.model.model
        hidden = decoder.embed_tokens(tokens) * self._head.options.get("input_embedding_scale", 1)
        for layer, attend in zip(decoder.layers, self._attentions(hidden, positions), strict=True):
            hidden = hidden + layer.attention_conv(layer.input_layernorm(hidden), attend, places)
            hidden = hidden + layer.mlp_conv(layer.post_attention_layernorm(hidden), layer.mlp, places)
        return decoder.norm(hidden)

    def _logits(self, tokens: Tensor, positions: Tensor, state: Tensor) -> Tensor:
        logits = self.model.lm_head(state) * self._head.options.get("output_multiplier", 1)
        cap = self._head.options.get("final_logit_softcapping")
        return cap * torch.tanh(logits / cap) if cap else logits

    def _correction(self, previous: Tensor, positions: Tensor, state: Tensor) -> Tensor:
        selector = self.model.candidate_selector
        context = F.embedding(previous, selector.predecessor_codebook) * selector.hidden_projection(state)
        return F.linear(context, selector.successor_codebook)


class _Convolutions(nn.Module):
    """One before a sublayer and one after it. Each row adds a filter of its own, shared by a group of channels."""

    def __init__(self, width: int, taps: int, group: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._group = group
        self.base_kernel = nn.Parameter(torch.zeros(2, taps, width, dtype=dtype), requires_grad=False)
        self.kernel_projection = weightless_linear(width, 2 * taps * width // group, dtype)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor], places: Tensor) -> Tensor:
        own_filters = self.kernel_projection(x).unflatten(-1, (*self.base_kernel.shape[:2], -1))
        convolve = partial(self._convolve, own_filters, places)
        return convolve(1, sublayer(convolve(0, x)))

    def _convolve(self, own_filters: Tensor, places: Tensor, side: int, x: Tensor) -> Tensor:
        terms = []
        for back, base in enumerate(self.base_kernel[side]):
            earlier = F.pad(x, (0, 0, back, -back)).where(places >= back, 0) if back else x
            factors = base.view(-1, self._group) + own_filters[:, :, side, back, :, None]
            terms.append(earlier.unflatten(-1, (-1, self._group)) * factors)
        return sum(terms[1:], terms[0]).flatten(-2)
