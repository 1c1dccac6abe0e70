"""EAGLE-3: a decoder layer that reads a token's embedding beside a state, which starts as three of the target's."""

from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.model.skeleton import build_skeleton
from autodeploy.model.task import Task
from autodeploy.speculation.head_config import HeadConfig
from autodeploy.speculation.heads import Head, HeadPart, give_own_vocabulary, norm_like, weightless_linear


class _FirstLayer(nn.Module):
    """A decoder layer whose attention takes rows of twice the width: the embedding, then the state."""

    def __init__(self, layer: Any, head: HeadConfig, dtype: torch.dtype) -> None:
        super().__init__()
        width = head.layers.hidden_size
        self.self_attn = layer.self_attn
        self.mlp = layer.mlp
        self.input_layernorm = layer.input_layernorm
        self.post_attention_layernorm = layer.post_attention_layernorm
        self.hidden_norm = norm_like(layer.input_layernorm, width, head.layers.rms_norm_eps)
        self._norm_before_residual = head.options.get("norm_before_residual", False)
        for name in "q_proj", "k_proj", "v_proj":
            narrow = getattr(self.self_attn, name)
            wide = weightless_linear(2 * width, narrow.out_features, dtype, bias=narrow.bias is not None)
            setattr(self.self_attn, name, wide)

    def forward(self, hidden_states: Tensor, **attention_inputs: Any) -> Tensor:
        embeddings, state = hidden_states.chunk(2, dim=-1)
        normed = self.hidden_norm(state)
        residual = normed if self._norm_before_residual else state
        both = torch.cat([self.input_layernorm(embeddings), normed], dim=-1)
        state = residual + self.self_attn(hidden_states=both, **attention_inputs)[0]
        return state + self.mlp(self.post_attention_layernorm(state))


class Eagle3(Head):
    def __init__(self, head: HeadConfig, dtype: torch.dtype) -> None:
        self.taps = head.taps
        self.options = head.options, len(head.taps)
        self._head = head
        self._tap_width = len(head.taps) * head.target_width
        eps = head.layers.rms_norm_eps
        self.model = model = build_skeleton(head.layers, Task.GENERATE, dtype, trust_remote_code=False)
        decoder = model.model
        decoder.layers[0] = _FirstLayer(decoder.layers[0], head, dtype)
        # The state that the next draft starts from is the one before the last norm, so that moves out of the decoder.
        model.final_norm = decoder.norm
        decoder.norm = nn.Identity()
        model.fc = weightless_linear(self._tap_width, head.layers.hidden_size, dtype)
        if head.options.get("norm_before_fc"):
            model.input_norm = norm_like(model.final_norm, self._tap_width, eps)
        if head.options.get("fc_norm"):
            model.fc_norm = nn.ModuleList(norm_like(model.final_norm, head.target_width, eps) for _ in head.taps)
        give_own_vocabulary(model, head.draft_vocab_size)

    def parts(self) -> dict[str, HeadPart]:
        width = self._head.layers.hidden_size
        return {
            "project": HeadPart(self._project, self._tap_width),
            "step": HeadPart(self._step, width),
            "write": HeadPart(self._step, width, only_writes=True),
            "head": HeadPart(self._logits, width),
        }

    def rename(self, key: str) -> str | None:
        name = super().rename(key.replace("midlayer.", "layers.0."))
        return "final_norm.weight" if name == "model.norm.weight" else name

    def _project(self, tokens: Tensor, positions: Tensor, taps: Tensor) -> Tensor:
        if self._head.options.get("norm_before_fc"):
            taps = self.model.input_norm(taps)
        if self._head.options.get("fc_norm"):
            each = taps.chunk(len(self.taps), dim=-1)
            taps = torch.cat([norm(tap) for norm, tap in zip(self.model.fc_norm, each, strict=True)], dim=-1)
        return self.model.fc(taps)

    def _step(self, tokens: Tensor, positions: Tensor, state: Tensor) -> Tensor:
        decoder = self.model.model
        both = torch.cat([decoder.embed_tokens(tokens), state], dim=-1)
        state = decoder(inputs_embeds=both, position_ids=positions, use_cache=False)[0]
        return self.model.final_norm(state) if self._head.options.get("norm_output") else state

    def _logits(self, tokens: Tensor, positions: Tensor, state: Tensor) -> Tensor:
        return self.model.lm_head(state if self._head.options.get("norm_output") else self.model.final_norm(state))
