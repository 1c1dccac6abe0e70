"""The functions that transformers calls, while it is traced, in place of its attention and its masks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from autodeploy.model.calling import is_own_code
from autodeploy.model.tracing.obstacles import Obstacle, Obstacles

IMPLEMENTATION = "autodeploy"

# Keywords that reach the attention function but have no bearing on its result.
_HARMLESS = {
    "cache_position",
    "deterministic",
    "dropout",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "use_cache",
}

# This op lasts only until its mask has been evaluated (see spelled_attention.py), so it needs only a shape.
_library = torch.library.Library("autodeploy_tracing", "FRAGMENT")
_library.define(
    "masked_attention(Tensor query, Tensor key, Tensor value, Tensor positions, Tensor? sinks, Tensor? mask, "
    "bool causal, float scale, float softcap, Tensor? selected, Tensor? bias) -> Tensor"
)
_library.impl(
    "masked_attention", lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]), "Meta"
)
masked_attention = torch.ops.autodeploy_tracing.masked_attention.default


@dataclass
class _Recording:
    positions: Tensor
    obstacles: Obstacles
    selections: list[Tensor] = field(default_factory=list)


_recording: ContextVar[_Recording] = ContextVar("recording")


@contextmanager
def recording(positions: Tensor, obstacles: Obstacles) -> Iterator[None]:
    token = _recording.set(_Recording(positions, obstacles))
    try:
        # Our ops keep packed sequences apart, so the mask need only say what a token sees within its own.
        with patch.object(masking_utils, "find_packed_sequence_indices", lambda position_ids: None):
            yield
    finally:
        _recording.reset(token)


def traced_positions() -> Tensor:
    """The graph's `positions` input. An op that mixes tokens starts a new sequence wherever it is 0."""
    return _recording.get().positions


def as_selection(lists: Tensor) -> Tensor:
    """Tell the attention's hook that these are `select_keys`' lists, with a first axis for the batch."""
    _recording.get().selections.append(lists)
    return lists


def is_selection(indices: Tensor) -> bool:
    return any(indices is lists for lists in _recording.get().selections)


def _mask(**arguments: Any) -> Tensor:
    """Eager attention's mask, made of plain ops so that it can be evaluated."""
    return masking_utils.eager_mask(**arguments | {"use_vmap": False, "allow_is_bidirectional_skip": False})


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,  # Eager attention, our reference, follows the mask alone.
    is_causal: bool | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    selected = None
    if (given := block_indices if indices is None else indices) is not None:
        # A stand-in of indexers.py gives no mask, or its selection again.
        if is_selection(given) and (attention_mask is None or attention_mask is given):
            selected = given[0] if given.ndim == 4 else given[0, :, None]
            attention_mask = None
        else:
            _note(_unknown_indexer())
    if unknown := [name for name, given in others.items() if given is not None and name not in _HARMLESS]:
        remedy = "Our attention takes only a mask, a scale, a softcap and sinks."
        _note(Obstacle(f"Its attention takes {', '.join(unknown)}, which ours does not", remedy))
    if len(query) != 1:
        raise Obstacle("Its attention splits a sequence into a batch", "For chunked attention, use a mask.")
    causal = attention_mask is None and (
        selected is not None or _is_causal_without_a_mask(module, is_causal, sliding_window)
    )
    heads = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
    scale = float(query.shape[-1] ** -0.5 if scaling is None else scaling)
    scoring = attention_mask, causal, scale, float(softcap or 0), selected, position_bias
    result = masked_attention(*heads, traced_positions(), s_aux, *scoring)
    return result[None], None


def _is_causal_without_a_mask(module: torch.nn.Module, is_causal: bool | None, window: int | None) -> bool:
    """transformers' attention functions disagree about such a call, unless the model says what it means."""
    stated = getattr(module, "is_causal", None) if is_causal is None else is_causal
    # Its own models are compared with eager attention, which ignores `is_causal`.
    if stated is None or window or (stated and not is_own_code(module)):
        remedy = "Pass `is_causal=True`, or the mask from `create_causal_mask` or `create_sliding_window_causal_mask`."
        _note(Obstacle("Its attention has no mask", remedy))
        return True
    return bool(stated)


def _unknown_indexer() -> Obstacle:
    reason = "Its sparse attention selects keys in a way that we cannot read"
    return Obstacle(reason, "Use `select_indexer_tokens` and `build_attention_mask_from_topk`, as DeepSeek-V3.2 does.")


def _note(obstacle: Obstacle) -> None:
    """Tracing goes on, to find any other obstacles."""
    obstacles = _recording.get().obstacles
    obstacles.add(obstacle, obstacles.current_source())


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
