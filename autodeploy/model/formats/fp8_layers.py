"""Choose the layers that compute in FP8, from the settings, the checkpoint and the device, and give the notices."""

import logging
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from autodeploy.configs.schema import Config
from autodeploy.custom_ops.experts.experts import expert_linear
from autodeploy.custom_ops.launch.kernel import current_gpu
from autodeploy.custom_ops.linear import fp8
from autodeploy.model.formats.fp8_format import Fp8Format
from autodeploy.transforms.graph import argument, constants, value

log = logging.getLogger("autodeploy")
aten = torch.ops.aten

_WEIGHT_ARGUMENTS = {aten.linear.default: "weight", aten.addmm.default: "mat2", expert_linear: "weight"}
_PRODUCTS = *_WEIGHT_ARGUMENTS, aten.matmul.default


def runs_in_fp8(config: Config, stored: Fp8Format | None, device: torch.device, dtype: torch.dtype, gpu: bool) -> bool:
    """`gpu` is also true for one that is only planned for, which is taken to have FP8."""
    if not config.quantization and not stored:
        return False
    name = str(dtype).removeprefix("torch.")
    if obstacle := _obstacle(config, stored, device, dtype, gpu):
        if stored:
            log.warning("This FP8 model runs dequantised in %s, since %s.", name, obstacle)
        else:
            log.warning("quantization is fp8, but the model stays in %s, since %s.", name, obstacle)
        return False
    if not gpu:
        log.warning("FP8 is emulated on a CPU. That shows what it costs in accuracy, and is slower than %s.", name)
    if stored and stored.block:
        log.warning(
            "This model's FP8 blocks are rounded again to one scale for each channel and token, which costs some "
            "accuracy. Set transforms.quantize_fp8 to false to run it dequantised instead."
        )
    if stored and stored.static:
        log.warning("This model's static activation scales are not used: each token gets a scale of its own.")
    return True


def _obstacle(
    config: Config, stored: Fp8Format | None, device: torch.device, dtype: torch.dtype, gpu: bool
) -> str | None:
    if not config.transforms["quantize_fp8"].get("enabled", True):
        return "transforms.quantize_fp8 is off"
    if device.type == "cuda" and current_gpu().capability < fp8.CAPABILITY:
        return "FP8 needs a GPU of compute capability 8.9 or more"
    if gpu and dtype == torch.float32:
        return "the FP8 kernels need dtype bfloat16 or float16"
    if not config.quantization and not gpu:
        return "a CPU has no FP8 (quantization: fp8 emulates it)"
    if not config.quantization and stored and stored.weights_only:
        return "it is not made for FP8 activations (quantization: fp8 uses them anyway)"
    return None


def fp8_weights(model: Any, graph: Graph, dtype: torch.dtype, stored: Fp8Format | None, logits: bool) -> frozenset[str]:
    """The matrices of linear layers and experts, but for routers, the logits head and what a checkpoint leaves out."""
    constant, parameters = constants(graph), dict(model.named_parameters())
    decisions = [argument(node, "choices") for node in graph.nodes if node.target is expert_linear]
    decisions += graph.find_nodes(op="call_function", target=aten.topk.default)
    kept = _nearest([*decisions, *([graph.output_node()] if logits else [])], lambda node: node.target in _PRODUCTS)
    layers = [node for node in graph.nodes if node.target in _WEIGHT_ARGUMENTS and node not in kept]
    weights = [argument(node, _WEIGHT_ARGUMENTS[node.target]) for node in layers]
    names = {
        str(node.target)
        for node in _nearest([weight for weight in weights if weight in constant], lambda node: node.op == "get_attr")
        if node.target in parameters and _fits(value(node), dtype)
    }
    if stored:
        spellings = _spellings(model)
        names = {name for name in names if stored.covers(spellings(name))}
    if not names:
        log.warning("No layer of this model computes in FP8: it needs matrices whose sizes are multiples of 16.")
    return frozenset(names)


def _fits(weight: torch.Tensor, dtype: torch.dtype) -> bool:
    return weight.dtype == dtype and weight.ndim > 1 and not any(size % fp8.MULTIPLE for size in weight.shape[-2:])


def _nearest(starts: list[Node], wanted: Callable[[Node], bool]) -> set[Node]:
    """The first wanted node on each way back from `starts`."""
    seen, waiting = set[Node](), list(starts)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [] if wanted(node) else node.all_input_nodes
    return set(filter(wanted, seen))


def _spellings(model: Any) -> Callable[[str], set[str]]:
    """What a checkpoint may call a weight's module. One that holds each expert apart names the first for them all."""
    mapping = [entry.reverse_transform() for entry in reversed(get_model_conversion_mapping(model))]
    mapping.sort(key=lambda entry: not isinstance(entry, WeightConverter))

    def spellings(name: str) -> set[str]:
        keys = [name]
        for entry in mapping:
            keys.append(entry.rename_source_key(keys[-1])[0])
        return {"Linear", *(re.sub(r"\.weight$", "", key).replace("*", "0") for key in keys)}

    return spellings
