"""A sequence classifier's head: transformers' own forward pass, with the traced part left out."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from autodeploy.errors import UnsupportedModelError
from autodeploy.model.readout.readout import Readout

_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda hidden: hidden[:, :1],
    "last": lambda hidden: hidden[:, -1:],
    "mean": lambda hidden: hidden.mean(1, keepdim=True),
}


class _Given(nn.Module):
    """Stands in for the base model, and returns the hidden states that it is handed."""

    def __init__(self, pooler: nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        pooled = self.pooler(inputs_embeds) if self.pooler else None
        return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=inputs_embeds, pooler_output=pooled)


def head_weights(model: PreTrainedModel) -> set[str]:
    """The names of the weights that the head reads: all outside the base model, and its pooler's."""
    pooler = getattr(model.base_model, "pooler", None)
    traced = set(model.base_model.parameters()) - set(pooler.parameters() if pooler else ())
    return {name for name, parameter in model.named_parameters() if parameter not in traced}


def classifier_readout(model: PreTrainedModel, weights: Callable[[list[str]], Callable[[str], Tensor]]) -> Readout:
    head = copy.deepcopy(
        model, {id(model.base_model): _Given(copy.deepcopy(getattr(model.base_model, "pooler", None)))}
    )
    head.config.get_text_config().pad_token_id = -1  # decoders refuse a batch without one
    names = [name for name, _ in head.named_parameters()]
    read = weights(names)
    head.load_state_dict({name: read(name).float() for name in names}, strict=False, assign=True)
    head.requires_grad_(False)

    def classify(hidden: Tensor) -> Tensor:
        mask = torch.ones(hidden.shape[:2], dtype=torch.long, device=hidden.device)
        return head(inputs_embeds=hidden, attention_mask=mask).logits

    # Which pooling a head does is written only in its code, so try each.
    size = model.config.get_text_config().hidden_size
    generator = torch.Generator().manual_seed(0)
    sample = torch.randn(2, 5, size, generator=generator).to(next(head.parameters()).device)
    expected = classify(sample)
    for pooling, pool in _POOLINGS.items():
        if (classify(pool(sample)) - expected).abs().max() <= 1e-3 * (expected - expected.flip(0)).abs().max():
            return Readout(pooling, lambda rows: classify(rows[:, None]))
    raise UnsupportedModelError(
        f"The head of {type(model).__name__} uses neither the first token, the last nor their mean. "
        "Run it with transformers instead."
    )
