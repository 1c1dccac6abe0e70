"""How a model counts positions, and how far."""

from typing import Any

import torch
from transformers import PreTrainedModel

_LENGTH_FIELDS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions")


def first_position(model: PreTrainedModel) -> int:
    """The RoBERTa family and ESM's learnt positions count from just past the padding id, and all others from 0."""
    for module in model.modules():
        like_esm = hasattr(module, "create_position_ids_from_inputs_embeds") and hasattr(module, "position_embeddings")
        if like_esm or hasattr(module, "create_position_ids_from_input_ids"):
            return module.padding_idx + 1
    return 0


def context_length(model: PreTrainedModel) -> int | None:
    """The longest sequence that the config allows."""
    config = model.config.get_text_config(decoder=True)
    lengths = [getattr(config, field, None) for field in _LENGTH_FIELDS]
    limit = next((length - first_position(model) for length in lengths if length and length > 0), None)
    for rope in _rope_parameters(config):
        if rope.get("rope_type") == "yarn" and rope.get("factor") and rope.get("original_max_position_embeddings"):
            limit = max(limit or 0, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return limit


def longrope_switch(model: PreTrainedModel) -> int | None:
    """The length past which longrope takes its long factors."""
    ropes = _rope_parameters(model.config.get_text_config(decoder=True))
    return next((r["original_max_position_embeddings"] for r in ropes if r.get("rope_type") == "longrope"), None)


def freeze_rope(model: PreTrainedModel, long: bool) -> None:
    """Fix the frequencies that transformers would choose anew from each batch's largest position.

    Otherwise a long sequence would change a short one beside it, and cached keys would go stale. Dynamic rope
    changes nothing within the context length. Longrope takes its `long` factors for all sequences or for none.
    """
    position = torch.tensor([[(longrope_switch(model) or 0) if long else 0]])
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        if isinstance(kinds, str) and _switches(kinds):
            module(torch.zeros(1), position)
            module.rope_type = "default"
        elif isinstance(kinds, dict):
            for layer_type in [layer_type for layer_type, kind in kinds.items() if _switches(kind)]:
                module(torch.zeros(1), position, layer_type)
                kinds[layer_type] = "default"


def _switches(rope_type: str) -> bool:
    return rope_type == "longrope" or "dynamic" in rope_type


def _rope_parameters(config: Any) -> list[dict[str, Any]]:
    """One set for the model, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [parameters, *(entry for entry in parameters.values() if isinstance(entry, dict))]
