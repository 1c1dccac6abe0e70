"""The function that transformers calls, while it is traced, in place of its loop over experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from autodeploy.custom_ops.experts.experts import expert_linear, mix_experts
from autodeploy.model.tracing.hooks import IMPLEMENTATION


@contextmanager
def experts_as_ops(model: PreTrainedModel) -> Iterator[None]:
    configs = [module.config for module in model.modules() if hasattr(module, "has_gate") and hasattr(module, "config")]
    previous = [config._experts_implementation for config in configs]
    for config in configs:
        config._experts_implementation = IMPLEMENTATION
    try:
        yield
    finally:
        for config, implementation in zip(configs, previous, strict=True):
            config._experts_implementation = implementation


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Only the products are ours. What lies between them is the module's own code, so nothing is guessed."""

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        if module.is_transposed:
            weight = torch.transpose_copy(weight, 1, 2)  # once, as it is loaded
        return expert_linear(x, weight, getattr(module, f"{name}_bias") if module.has_bias else None, top_k_index)

    if module.has_gate:
        inner = module._apply_gate(project(hidden_states, "gate_up_proj"))
    else:
        inner = module.act_fn(project(hidden_states, "up_proj"))
    rows = project(inner, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, top_k_index.flatten())
    return mix_experts(rows, top_k_weights).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _experts)
