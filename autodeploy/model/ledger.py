"""Account for every tensor in a checkpoint: it is used, unused for a reason, or refused.

transformers drops a tensor that it has no place for. Inside a module that we run, such a tensor (a bias, a scale, an
adapter) means that the weights were made for another model than the config describes, so it is refused.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import dot_natural_key

from autodeploy.errors import CheckpointError
from autodeploy.model.checkpoint import Checkpoint

NOT_RUN = "in a tower or head outside the graph"
IGNORED = "ignored by transformers"
RECOMPUTED = "buffers that the model computes itself"
CUT = "in layers that model_kwargs cut"
DRAFTING = "in layers for multi-token prediction"
KV_SCALES = "scales that only an FP8 cache uses"
ZERO_BIASES = "zero biases that a quantiser added"

_KV_SCALE = re.compile(r"\.(k|v|q|kv|prob)_(scale|zero_point)$|\.[kv]_proj\.output_scale$")
# Older libraries saved these, although they hold no weights.
_BOOKKEEPING = re.compile(r"\.(inv_freq|(cos|sin)_cached|position_ids|masked_bias|_float_tensor|_extra_state|version)$")
_ADAPTER = re.compile(r"(^|\.)(lora_|ia3_)")
_STRAY = "The model that config.json describes has no place for it. Check config.json and model_kwargs, or remove it."


@dataclass(frozen=True)
class Ledger:
    """Of the keys in the files."""

    used: list[str]
    unused: dict[str, list[str]]  # By reason.
    refused: dict[str, str]  # Each with its cause and remedy.

    def raise_if_refused(self, model: str) -> None:
        if not self.refused:
            return
        key, cause = next(iter(self.refused.items()))
        more = f" (and {len(self.refused) - 1} more)" if len(self.refused) > 1 else ""
        raise CheckpointError(f"The weights of {model} have {key}{more}, which would be dropped. {cause}")


class _RefusedError(Exception):
    pass


def account(
    model: PreTrainedModel, checkpoint: Checkpoint, read: Collection[str], evaluated: Collection[str], cut: bool
) -> Ledger:
    """`read` names the tensors that are loaded, and `evaluated` the buffers that are built into the graph.

    `cut` says whether the user set the number of layers.
    """
    judge = _Judge(model, checkpoint, read, evaluated, cut)
    used: set[str] = set()
    reasons: dict[str, str] = {}
    refused: dict[str, str] = {}
    for name, keys in checkpoint.keys_by_name().items():
        try:
            reason = judge.reason_unused(name, keys)
        except _RefusedError as refusal:
            refused |= dict.fromkeys(keys, str(refusal))
            continue
        if reason:
            reasons |= dict.fromkeys(keys, reason)
        else:
            used.update(keys)
    unused = defaultdict(list)
    for key in sorted(reasons.keys() - used, key=dot_natural_key):
        unused[reasons[key]].append(key)
    refused = {key: refused[key] for key in sorted(refused, key=dot_natural_key)}
    return Ledger(sorted(used, key=dot_natural_key), dict(unused), refused)


class _Judge:
    def __init__(
        self,
        model: PreTrainedModel,
        checkpoint: Checkpoint,
        read: Collection[str],
        evaluated: Collection[str],
        cut: bool,
    ) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._evaluated = evaluated
        self._cut = cut
        self._expected = model.state_dict(keep_vars=True)
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._buffers = dict(model.named_buffers(remove_duplicate=False))
        loaded = {self._expected[name] for name in read if name in self._expected}
        self._read = {name for name, tensor in self._expected.items() if tensor in loaded}
        self._run = {parent for name in self._read for parent in _parents(name)}
        parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        patterns = {pattern for part in parts for pattern in part._keys_to_ignore_on_load_unexpected or ()}
        self._ignored = [re.compile(pattern) for pattern in patterns]

    def reason_unused(self, name: str, keys: list[str]) -> str | None:
        if name in self._expected:
            return self._for_expected(name)
        name = self._with_our_prefix(name)
        if _KV_SCALE.search(name):
            return KV_SCALES
        if any(pattern.search(spelling) for pattern in self._ignored for spelling in (name, *keys[:1])):
            return IGNORED
        if name in self._buffers or _BOOKKEEPING.search(name):
            return RECOMPUTED
        owner = next(parent for parent in _parents(name) if parent in self._modules)
        module = self._modules[owner]
        child, _, rest = name.removeprefix(owner).lstrip(".").partition(".")
        if owner not in self._run:
            return NOT_RUN
        if _ADAPTER.search(name):
            raise _RefusedError("It belongs to an adapter. Merge that into the weights with PEFT's merge_and_unload.")
        if isinstance(module, nn.ModuleList) and child.isdigit():
            return self._for_extra_layer(int(child), len(module))
        # What stands beside the stack of layers, and is neither a bias nor a scale, is a part for some other task.
        is_whole_model = isinstance(module, PreTrainedModel)
        if is_whole_model and (rest or not re.search("bias|scale", child)):
            return NOT_RUN
        return self._for_leftover(name, keys[0])

    def _for_expected(self, name: str) -> str | None:
        if name in self._evaluated:
            stored = self._checkpoint.read(name)
            if stored is None or not torch.equal(stored.cpu(), self._buffers[name]):
                raise _RefusedError(
                    "It differs from what the model's __init__ makes, from which its attention was worked out. "
                    "Make the two agree."
                )
            return None
        return None if name in self._read else NOT_RUN

    def _with_our_prefix(self, name: str) -> str:
        """A base model loads from a whole model's keys, and the other way round."""
        prefix = f"{self._model.base_model_prefix}."

        def depth(spelling: str) -> int:
            """How far down its path a module exists, not counting the prefix."""
            owner = next(parent for parent in _parents(spelling) if parent in self._modules)
            return len(f"{owner}.".removeprefix(prefix).strip("."))

        return max((name, name.removeprefix(prefix), prefix + name), key=depth)

    def _for_extra_layer(self, index: int, count: int) -> str:
        if self._cut:
            return CUT
        fields = vars(self._model.config.get_text_config()).items()
        drafting = [size for field, size in fields if re.search("nextn|mtp", field) and isinstance(size, int)]
        if index < count + max(drafting, default=0):
            return DRAFTING
        raise _RefusedError(
            f"The config has only {count} layers. If that is what you mean, set model_kwargs.num_hidden_layers to it."
        )

    def _for_leftover(self, name: str, key: str) -> str:
        tensor = self._checkpoint.mapped(key)
        if name.endswith(".bias") and self._checkpoint.is_quantized(key.removesuffix("bias") + "weight"):
            if not tensor.any():
                return ZERO_BIASES
        elif _is_causal_mask(tensor):
            return RECOMPUTED
        raise _RefusedError(_STRAY)


def _parents(name: str) -> list[str]:
    """The names of the modules that hold a tensor, from the innermost to the model itself."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def _is_causal_mask(tensor: torch.Tensor) -> bool:
    if tensor.ndim < 2 or tensor.shape[-1] != tensor.shape[-2] or tensor.shape[-1] < 2:
        return False
    is_stored_mask = tensor.itemsize > 1 or not tensor.is_floating_point()
    return is_stored_mask and torch.equal(tensor, torch.ones_like(tensor).tril())
