"""All that a checkpoint's format and the `quantization` setting decide about a model."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch.fx import Graph
from transformers import PreTrainedModel

from autodeploy.configs.schema import Config
from autodeploy.custom_ops.launch.kernel import Gpu
from autodeploy.model.files import ModelFiles
from autodeploy.model.formats.config import Quantization
from autodeploy.model.formats.fp8_layers import fp8_weights, layer_matrices
from autodeploy.model.formats.kv_scales import KvScales, find_kv_scales, scale_attention
from autodeploy.model.formats.packed_weights import (
    PackedWeight,
    listed_keys,
    packed_by_config,
    packed_by_keys,
    read_packed,
)

log = logging.getLogger("autodeploy")


@dataclass(frozen=True)
class QuantizedModel:
    packed: dict[str, PackedWeight] = field(default_factory=dict)  # The graph reads these weights in packed form.
    fp8_weights: frozenset[str] = frozenset()  # The layers of these weights round their activations to FP8.
    kv_scales: dict[str, KvScales] = field(default_factory=dict)

    def apply_to(self, graph: Graph) -> None:
        """`graph` is a copy of the traced one."""
        scale_attention(graph, self.kv_scales)
        read_packed(graph, self.packed)

    def describe(self, dtype: str) -> list[str]:
        """A line for each format, for `plan`."""
        kinds = Counter(self._kind(name, dtype) for name in sorted({*self.packed, *self.fp8_weights}))
        return [f"{count} weights in {kind}" for kind, count in kinds.items()]

    def _kind(self, name: str, dtype: str) -> str:
        stored = self.packed[name].format if name in self.packed else None
        kind = stored.name if stored else "FP8 (rounded as they load)"
        if name in self.fp8_weights:
            return f"{kind}, with activations in FP8"
        asked = stored and stored.activations and ("4-bit" if stored.activations == "fp4" else "8-bit")
        return f"{kind}, with activations in {dtype}" + (f" where the checkpoint has {asked} ones" if asked else "")


def quantized_model(
    model: PreTrainedModel,
    graph: Graph,
    generates: bool,
    files: ModelFiles,
    quantization: Quantization | None,
    config: Config,
    dtype: torch.dtype,
    gpu: Gpu | None,
) -> QuantizedModel:
    """`graph` is the traced one. `gpu` may be one that is only planned for."""
    matrices = layer_matrices(model, graph, with_head=not generates)
    packed = {}
    kv_scales = {}
    if quantization:
        if keys := config.load_format != "dummy" and listed_keys(files):
            packed = packed_by_keys(model, quantization, keys)
            kv_scales = _kv_scales(model, quantization, keys) if config.kv_cache_config.dtype == "fp8" else {}
        else:
            candidates = layer_matrices(model, graph, with_head=True) if quantization.covers_head else matrices
            packed = packed_by_config(model, quantization, candidates)
    if any(_activations_stay_wide(weight) for weight in packed.values()):
        log.warning(
            "This checkpoint also quantises the activations of its 4-bit layers. They are computed in %s.",
            str(dtype).removeprefix("torch."),
        )
    return QuantizedModel(packed, fp8_weights(config, model, matrices, packed, dtype, gpu), kv_scales)


def _kv_scales(model: PreTrainedModel, quantization: Quantization, keys: Collection[str]) -> dict[str, KvScales]:
    scales = find_kv_scales(model, keys)
    is_latent = getattr(model.config.get_text_config(), "kv_lora_rank", None)
    if scales and (is_latent or quantization.other_cache):
        reason = "its cache holds normed latents" if is_latent else "they are for a cache in another format"
        log.warning("This model's scales for keys and values do not apply, since %s.", reason)
        return {}
    return scales


def _activations_stay_wide(weight: PackedWeight) -> bool:
    return weight.scheme.bits == 4 and weight.format.activations is not None
