"""Multi-token prediction: one more decoder layer of the target's own kind, which its checkpoint holds."""

import copy
import re

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from autodeploy.errors import ConfigError
from autodeploy.model.skeleton import build_skeleton
from autodeploy.model.task import Task
from autodeploy.speculation.heads import Head, HeadPart, norm_like, weightless_linear
from autodeploy.transforms.tap_hidden_states import FINAL_HIDDEN

_COUNTS = "num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers"
# The head is stored either as the layer after the last, or under `mtp`. These are the names of what is not its layer.
_OWN_MODULES = {
    "enorm": "enorm",
    "pre_fc_norm_embedding": "enorm",
    "hnorm": "hnorm",
    "pre_fc_norm_hidden": "hnorm",
    "eh_proj": "eh_proj",
    "fc": "eh_proj",
    "shared_head.norm": "model.norm",
    "norm": "model.norm",
    "embed_tokens": "model.embed_tokens",
    "shared_head.head": "lm_head",
}


class Mtp(Head):
    """If the checkpoint has several such layers, the first makes every draft."""

    def __init__(self, target: PreTrainedConfig, name: str, dtype: torch.dtype, trust_remote_code: bool) -> None:
        text = target.get_text_config(decoder=True)
        if not any(getattr(text, key, None) for key in _COUNTS):
            raise ConfigError(
                f"The config of {name} declares no head for multi-token prediction. "
                "Set speculative_config.model to a drafter, or its method to suffix."
            )
        self.taps = [FINAL_HIDDEN]
        self._prefix = re.compile(rf"(model\.)?((language_model\.)?layers\.{text.num_hidden_layers}|mtp)\.")
        self._width = text.hidden_size
        self._state_first = getattr(text, "mtp_hidden_states_first", False)
        self.model = model = build_skeleton(_one_layer(text), Task.GENERATE, dtype, trust_remote_code)
        model.enorm = norm_like(model.model.norm, self._width, text.rms_norm_eps)
        model.hnorm = norm_like(model.model.norm, self._width, text.rms_norm_eps)
        model.eh_proj = weightless_linear(2 * self._width, self._width, dtype)

    def parts(self) -> dict[str, HeadPart]:
        return {
            "step": HeadPart(self._step, self._width),
            "write": HeadPart(self._step, self._width, only_writes=True),
            "head": HeadPart(self._logits, self._width),
        }

    def rename(self, key: str) -> str | None:
        prefix = self._prefix.match(key)
        if prefix is None:
            return None
        rest = key[prefix.end() :]
        if rest.startswith("layers."):
            return f"model.{rest}" if rest.startswith("layers.0.") else None
        module, _, tensor = rest.rpartition(".")
        return f"{_OWN_MODULES[module]}.{tensor}" if module in _OWN_MODULES else f"model.layers.0.{rest}"

    def _step(self, tokens: Tensor, positions: Tensor, state: Tensor) -> Tensor:
        model = self.model
        halves = [model.enorm(model.get_input_embeddings()(tokens)), model.hnorm(state)]
        joined = model.eh_proj(torch.cat(halves[::-1] if self._state_first else halves, dim=-1))
        return model.model(inputs_embeds=joined, position_ids=positions, use_cache=False)[0]

    def _logits(self, tokens: Tensor, positions: Tensor, state: Tensor) -> Tensor:
        return self.model.lm_head(state)


def _one_layer(text: PreTrainedConfig) -> PreTrainedConfig:
    """The config of a model whose only layer is the head's: full attention, and the MLP of the target's last layer."""
    config = copy.deepcopy(text)
    layers = text.num_hidden_layers
    config.num_hidden_layers = 1
    for key, listed in vars(text).items():
        if isinstance(listed, list) and len(listed) == layers and key.endswith("layer_types"):
            setattr(config, key, (getattr(text, f"mtp_{key}", None) or listed[-1:])[:1])
    if getattr(text, "layer_types", None) and not getattr(text, "mtp_layer_types", None):
        config.layer_types = ["full_attention"]
    if hasattr(text, "first_k_dense_replace"):
        config.first_k_dense_replace = int(text.first_k_dense_replace >= layers)
    return config
