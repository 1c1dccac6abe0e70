"""Choose the layers whose activations are rounded to FP8, from the settings, the checkpoint and the device."""

import logging
from collections.abc import Callable

import torch
from torch.fx import Graph, Node
from transformers import PreTrainedModel

from autodeploy.configs.schema import Config
from autodeploy.custom_ops.experts.experts import expert_linear
from autodeploy.custom_ops.launch.kernel import Gpu
from autodeploy.custom_ops.linear import fp8
from autodeploy.model.formats.packed_weights import PackedWeight
from autodeploy.transforms.graph import argument, constants

log = logging.getLogger("autodeploy")
aten = torch.ops.aten

_WEIGHT_ARGUMENTS = {
    aten.linear.default: "weight",
    aten.addmm.default: "mat2",
    expert_linear: "weight",
    aten.bmm.default: "mat2",  # These are experts that sparsify_experts has yet to find.
}
_PRODUCTS = *_WEIGHT_ARGUMENTS, aten.matmul.default


def layer_matrices(model: PreTrainedModel, graph: Graph, with_head: bool) -> set[str]:
    """The names of the matrices of linear layers and experts, but for routers and perhaps the logits head."""
    constant = constants(graph)
    decisions = [argument(node, "choices") for node in graph.nodes if node.target is expert_linear]
    decisions += graph.find_nodes(op="call_function", target=aten.topk.default)
    kept = _nearest([*decisions, *([] if with_head else [graph.output_node()])], lambda node: node.target in _PRODUCTS)
    layers = [node for node in graph.nodes if node.target in _WEIGHT_ARGUMENTS and node not in kept]
    weights = [argument(node, _WEIGHT_ARGUMENTS[node.target]) for node in layers]
    leaves = _nearest([weight for weight in weights if weight in constant], lambda node: node.op == "get_attr")
    # A head that is tied to the embedding is stored as that is.
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    matrices = {name for name, weight in model.named_parameters() if weight.ndim > 1 and weight not in tables}
    return {str(node.target) for node in leaves} & matrices


def fp8_weights(
    config: Config,
    model: PreTrainedModel,
    matrices: set[str],
    packed: dict[str, PackedWeight],
    dtype: torch.dtype,
    gpu: Gpu | None,
) -> frozenset[str]:
    """Those of `matrices` that compute in FP8. A stored weight is never rounded again, so only FP8 ones can."""
    stored = {name: weight for name, weight in packed.items() if weight.scheme.code == "e4m3"}
    if not stored and not config.quantization:
        return frozenset()
    precision = str(dtype).removeprefix("torch.")
    made_for_fp8 = {name for name, weight in stored.items() if weight.format.activations}
    if obstacle := _obstacle(config, bool(stored and not made_for_fp8), dtype, gpu):
        if stored:
            log.warning("This FP8 model's activations stay in %s, since %s.", precision, obstacle)
        else:
            log.warning("quantization is fp8, but the model stays in %s, since %s.", precision, obstacle)
        return frozenset()

    if stored:
        wanted = stored.keys() if config.quantization else made_for_fp8
        names = {name for name in matrices & wanted if fp8.takes(stored[name].scheme, gpu)}
    else:
        names = matrices - packed.keys()
    names = {name for name in names if _fits(model.get_parameter(name), dtype)}
    if not names:
        log.warning(
            "No layer of this model computes in FP8, so its activations stay in %s. FP8 needs matrices whose sizes "
            "are multiples of 16 and that are not stored in another format. Blocks must be 128 wide, and need Hopper.",
            precision,
        )
    elif not gpu:
        log.warning("FP8 is emulated on a CPU. That shows what it costs in accuracy, and is slower than %s.", precision)
    if any(stored[name].format.activations == "static fp8" for name in names & stored.keys()):
        log.warning("This model's static activation scales are not used: each token gets a scale of its own.")
    return frozenset(names)


def _obstacle(config: Config, weights_only: bool, dtype: torch.dtype, gpu: Gpu | None) -> str | None:
    if not config.transforms["quantize_fp8"].get("enabled", True):
        return "transforms.quantize_fp8 is off"
    if gpu and gpu.capability < fp8.CAPABILITY:
        return "FP8 needs a GPU of compute capability 8.9 or more"
    if gpu and dtype == torch.float32:
        return "the FP8 kernels need dtype bfloat16 or float16"
    if not config.quantization and not gpu:
        return "a CPU has no FP8 (quantization: fp8 emulates it)"
    if not config.quantization and weights_only:
        return "it is not made for FP8 activations (quantization: fp8 uses them anyway)"
    return None


def _fits(weight: torch.Tensor, dtype: torch.dtype) -> bool:
    return weight.dtype == dtype and not any(size % fp8.MULTIPLE for size in weight.shape[-2:])


def _nearest(starts: list[Node], wanted: Callable[[Node], bool]) -> set[Node]:
    """The first wanted node on each way back from `starts`."""
    seen: set[Node] = set()
    waiting = list(starts)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [] if wanted(node) else node.all_input_nodes
    return set(filter(wanted, seen))
