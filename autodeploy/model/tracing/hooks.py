"""The functions that transformers calls, while it is traced, in place of its attention and its masks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from autodeploy.core.cache_spec import FULL_ATTENTION
from autodeploy.custom_ops.attention.attention import attention
from autodeploy.errors import UnsupportedModelError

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
# The parts of a mask function that only combine others or keep packed sequences apart.
_PLUMBING = {"and_masks", "packed_sequence_mask_function", "remap_positions_for_packed_sequence"}


@dataclass
class Recording:
    """What the hooks know and learn during one trace."""

    positions: Tensor
    generates: bool
    masks: dict[int, tuple[Tensor, set[str], int]] = field(default_factory=dict)  # by id: tag, parts, local size
    chunk: int | None = None  # chunked attention is plain causal attention up to this length


_recording: ContextVar[Recording] = ContextVar("recording")


@contextmanager
def recording(positions: Tensor, generates: bool) -> Iterator[Recording]:
    token = _recording.set(Recording(positions, generates))
    try:
        yield _recording.get()
    finally:
        _recording.reset(token)


def traced_positions() -> Tensor:
    """The graph's `positions` input. An op that mixes tokens starts a new sequence wherever it is 0."""
    return _recording.get().positions


def _mask(mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> Tensor:
    """A stand-in that says which mask was asked for. Some models give their window in no other way."""
    tag = torch.zeros(1, 1, 1, 1)
    _recording.get().masks[id(tag)] = tag, _parts(mask_function) - _PLUMBING, local_size or 0
    return tag


def _parts(thing: Any) -> set[str]:
    """The names of the functions that transformers composed a mask function from."""
    if isinstance(thing, tuple):
        return set().union(*map(_parts, thing))
    if not callable(thing):
        return set()
    captured = tuple(cell.cell_contents for cell in getattr(thing, "__closure__", None) or ())
    return {getattr(thing, "__qualname__", repr(thing)).partition(".")[0]} | _parts(captured)


def _reach(mask: Tensor) -> dict[str, Any]:
    """The attention op's options for the mask."""
    state = _recording.get()
    mask = mask if mask._base is None else mask._base
    if id(mask) not in state.masks:
        raise UnsupportedModelError("it builds or edits its own attention mask")
    _, parts, size = state.masks[id(mask)]
    if parts == {"causal_mask_function"}:
        return {"window": FULL_ATTENTION}
    if parts == {"causal_mask_function", "sliding_window_overlay"}:
        return {"window": size}
    if parts == {"causal_mask_function", "chunked_overlay"}:
        state.chunk = size
        return {"window": FULL_ATTENTION}
    if not state.generates and parts == {"bidirectional_mask_function"}:
        return {"window": FULL_ATTENTION, "causal": False}
    if not state.generates and parts == {"bidirectional_mask_function", "sliding_window_bidirectional_overlay"}:
        return {"window": size + 1, "causal": False}  # this size counts the neighbours, a window the token too
    raise UnsupportedModelError(f"its attention mask is not causal, but made of {', '.join(sorted(parts))}")


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,  # eager attention, our reference, follows the mask alone
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if unknown := [name for name, given in others.items() if given is not None and name not in _HARMLESS]:
        raise UnsupportedModelError(f"its attention takes {', '.join(unknown)}, which ours does not")
    if attention_mask is None:
        raise UnsupportedModelError("its attention has no mask")
    if len(query) != 1:
        raise UnsupportedModelError("its attention splits a sequence into a batch")
    result = attention(
        *(tensor[0].transpose(0, 1) for tensor in (query, key, value)),
        _recording.get().positions,
        s_aux,
        scale=float(query.shape[-1] ** -0.5 if scaling is None else scaling),
        softcap=float(softcap or 0),
        **_reach(attention_mask),
    )
    return result[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
