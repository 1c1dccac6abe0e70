"""All that a checkpoint's format and the `quantization` setting decide about a model."""

import logging
from dataclasses import dataclass, field

import torch
from torch.fx import Graph
from transformers import PreTrainedModel

from autodeploy.configs.schema import Config
from autodeploy.custom_ops.launch.kernel import Gpu
from autodeploy.model.files import ModelFiles
from autodeploy.model.formats.config import Quantization
from autodeploy.model.formats.fp8_layers import fp8_weights, layer_matrices
from autodeploy.model.formats.packed_weights import PackedWeight, listed_keys, packed_by_config, packed_by_keys

log = logging.getLogger("autodeploy")


@dataclass(frozen=True)
class QuantizedModel:
    packed: dict[str, PackedWeight] = field(default_factory=dict)  # The graph reads these weights in packed form.
    fp8_weights: frozenset[str] = frozenset()  # The layers of these weights round their activations to FP8.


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
    if quantization:
        if keys := config.load_format != "dummy" and listed_keys(files):
            packed = packed_by_keys(model, quantization, keys)
        else:
            candidates = layer_matrices(model, graph, with_head=True) if quantization.covers_head else matrices
            packed = packed_by_config(model, quantization, candidates)
    if any(_activations_stay_wide(weight) for weight in packed.values()):
        log.warning(
            "This checkpoint also allows for narrow activations beside its 4-bit weights. They are computed in %s.",
            str(dtype).removeprefix("torch."),
        )
    return QuantizedModel(packed, fp8_weights(config, model, matrices, packed, dtype, gpu))


def _activations_stay_wide(weight: PackedWeight) -> bool:
    return weight.scheme.bits == 4 and weight.format.activations is not None
