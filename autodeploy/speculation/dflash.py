"""DFlash and DSpark: a few decoder layers draft a whole block at once, from the latest token and masks.

Their context is not tokens but the target's hidden states, which every layer turns into keys and values. DSpark then
corrects each draft's logits by the draft before it.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.fx import Graph
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

from autodeploy.custom_ops.attention.attention import attention
from autodeploy.model.skeleton import build_skeleton
from autodeploy.model.task import Task
from autodeploy.speculation.head_config import HeadConfig
from autodeploy.speculation.heads import Head, HeadPart, give_own_vocabulary, norm_like, weightless_linear
from autodeploy.transforms.graph import argument


class DFlash(Head):
    def __init__(self, head: HeadConfig, dtype: torch.dtype) -> None:
        self.taps = head.taps
        self.options = head.options, len(head.taps)
        self._head = head
        self._tap_width = len(head.taps) * head.target_width
        self._rank = head.options.get("markov_rank", 0)
        self._is_gated = head.options.get("markov_head_type") == "gated"
        width = head.layers.hidden_size
        self.model = model = build_skeleton(head.layers, Task.GENERATE, dtype, trust_remote_code=False)
        model.fc = weightless_linear(self._tap_width, width, dtype)
        model.hidden_norm = norm_like(model.model.norm, width, head.layers.rms_norm_eps)
        give_own_vocabulary(model, head.draft_vocab_size)
        if self._rank:
            model.markov_head = nn.Module()
            model.markov_head.markov_w1 = weightless_linear(self._rank, head.layers.vocab_size, dtype)
            model.markov_head.markov_w2 = weightless_linear(self._rank, head.draft_vocab_size, dtype)
            if self._is_gated:
                model.markov_head.gate_proj = weightless_linear(width + self._rank, self._rank, dtype, bias=True)

    def parts(self) -> dict[str, HeadPart]:
        width = self._head.layers.hidden_size
        parts = {
            "step": HeadPart(self._block, width),
            "write": HeadPart(self._context, self._tap_width, only_writes=True),
            "head": HeadPart(self._logits, width),
        }
        return parts | {"correct": HeadPart(self._correction, width)} if self._rank else parts

    def edit(self, graph: Graph) -> None:
        """The rows of a block all see each other, except in sliding layers unless the config says so."""
        for node in graph.find_nodes(op="call_function", target=attention):
            if not argument(node, "window") or self._head.windows_see_the_block:
                node.update_kwarg("causal", False)

    def _block(self, tokens: Tensor, positions: Tensor, _: Tensor) -> Tensor:
        return self.model.model(input_ids=tokens, position_ids=positions, use_cache=False)[0]

    def _context(self, tokens: Tensor, positions: Tensor, taps: Tensor) -> Tensor:
        """Each layer attends over the context. Only the keys and values that this leaves in the caches are kept."""
        context = self.model.hidden_norm(self.model.fc(taps))
        results = [attend(context) for attend in self._attentions(context, positions)]
        return sum(results[1:], results[0])

    def _attentions(self, like: Tensor, positions: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
        """Each layer's attention, with its rotation and its mask, as a function of rows that are `like` these."""
        decoder = self.model.model
        rotation = decoder.rotary_emb(like, positions)
        kinds = getattr(decoder.config, "layer_types", None) or ["full_attention"] * len(decoder.layers)
        for layer, kind in zip(decoder.layers, kinds, strict=True):
            create_mask = create_sliding_window_causal_mask if kind == "sliding_attention" else create_causal_mask
            mask = create_mask(decoder.config, like, None, None, position_ids=positions)
            yield partial(_attend, layer.self_attn, rotation, mask)

    def _logits(self, tokens: Tensor, positions: Tensor, state: Tensor) -> Tensor:
        return self.model.lm_head(state)

    def _correction(self, previous: Tensor, positions: Tensor, state: Tensor) -> Tensor:
        markov = self.model.markov_head
        embedded = nn.functional.embedding(previous, markov.markov_w1.weight)
        if self._is_gated:
            embedded = embedded * markov.gate_proj(torch.cat([state, embedded], dim=-1)).sigmoid()
        return markov.markov_w2(embedded)


def _attend(module: nn.Module, rotation: object, mask: object, x: Tensor) -> Tensor:
    return module(x, position_embeddings=rotation, attention_mask=mask)[0]
