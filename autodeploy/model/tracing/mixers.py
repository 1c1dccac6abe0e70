"""The functions that a modeling file calls, while it is traced, in place of its convolutions, scans and indexers.

Their names and signatures are private to transformers. If one changes, the original is traced, and the model is
refused for mixing tokens.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import silu, softplus
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from autodeploy.custom_ops.recurrent.causal_conv import causal_conv
from autodeploy.custom_ops.recurrent.scan import scan
from autodeploy.model.tracing import compression, indexers
from autodeploy.model.tracing.hooks import traced_positions
from autodeploy.model.tracing.ngrams import ngram_swaps
from autodeploy.model.tracing.obstacles import Obstacle


@contextmanager
def mixers_as_ops(model: PreTrainedModel) -> Iterator[None]:
    # Code from a checkpoint may mean anything by these names.
    files = {
        sys.modules[name] for part in model.modules() if (name := type(part).__module__).startswith("transformers.")
    }
    swaps = [patch.object(file, name, ours) for file in files for name, ours in _stand_ins(file).items()]
    with ExitStack() as stack:
        for swap in (*swaps, *indexers.block_indexer_swaps(model), *ngram_swaps(model)):
            stack.enter_context(swap)
        if swaps:
            stack.enter_context(_SkipIdleSplits())
        yield


def _stand_ins(file: ModuleType) -> dict[str, Callable[..., Any]]:
    known = STAND_INS | (compression.STAND_INS if compression.COMPRESSOR in vars(file) else {})
    return {name: ours for name, ours in known.items() if name in vars(file)}


class _SkipIdleSplits(TorchFunctionMode):
    """transformers splits off a sequence's last tokens for a cache to roll back: none, without a cache."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor_split and "dim" in kwargs and isinstance(args[1], list) and len(args[1]) == 1:
            (whole, [cut]) = args
            dim = kwargs["dim"]
            if statically_known_true(cut == whole.shape[dim]):
                return whole, whole.narrow(dim, 0, 0)
        if func is torch.cat and args and len(args[0]) == 1:
            return args[0][0]
        return func(*args, **kwargs)


def _only_sequence(*tensors: Tensor) -> list[Tensor]:
    if any(len(tensor) != 1 for tensor in tensors):
        raise Obstacle("Its recurrent layers split a sequence into a batch", "Give them the whole sequence.")
    return [tensor[0] for tensor in tensors]


def _refuse_state(initial: Tensor | None, wants_final: bool) -> None:
    if initial is not None or wants_final:
        raise Obstacle("It handles its recurrent state itself", "Pass no initial state, and ask for no final one.")


def _convolution(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    [x] = _only_sequence(hidden_states)
    fused = activation in ("silu", "swish")
    # The op computes in float32, so it needs no wider copy of x if its result is only rounded again.
    rows = x.t() if weight.dtype == torch.float32 and (fused or not activation) else x.t().to(weight.dtype)
    result = causal_conv(rows, weight, bias, traced_positions(), dilation=dilation, silu=fused)
    if activation and not fused:
        result = ACT2FN[activation](result)
    return result.to(x.dtype)[None].transpose(1, 2)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    _refuse_state(initial_state, output_final_state)
    decay = g if g.ndim == 4 else g[..., None]
    inputs = _only_sequence(query, key.to(query.dtype), value.to(query.dtype), beta.float(), decay.float())
    options = {"delta_rule": True, "normalize": use_qk_l2norm_in_kernel, "scale": query.shape[-1] ** -0.5}
    return scan(*inputs, None, None, traced_positions(), **options)[None], None


def _state_space(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None) -> Tensor:
    *inputs, step = _only_sequence(C.to(x.dtype), B.to(x.dtype), x, dt.float())
    weights = A.float(), None if D is None else D.float()
    options = {"delta_rule": False, "normalize": False, "scale": 1.0}
    return scan(*inputs, step, step[..., None], *weights, traced_positions(), **options)[None]


def _time_step(dt: Tensor, bias: Tensor | None, positive: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return softplus(dt) if positive else dt


def _mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    **_: Any,
) -> Tensor:
    _refuse_state(initial_states, return_final_states)
    dt = _time_step(dt, dt_bias, dt_softplus)
    if not dt_softplus or tuple(dt_limit) != (0.0, float("inf")):
        dt = dt.clamp(*dt_limit)
    return _state_space(hidden_states, dt, A[:, None], B, C, D)


def _mamba(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: Any,
) -> Tensor:
    """Tokens come last here, and each channel is a head of size 1."""
    _refuse_state(None, return_last_state)
    dt = _time_step(dt.mT, delta_bias, delta_softplus)
    result = _state_space(hidden_states.mT[..., None], dt, A, B.mT[:, :, None], C.mT[:, :, None], D)[..., 0].mT
    return result if z is None else result * silu(z)


STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba,
    **indexers.STAND_INS,
}
