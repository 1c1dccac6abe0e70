"""Which of a model's weights the graph reads in packed form. This is settled before any weight is downloaded."""

import logging
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from huggingface_hub import HfApi
from huggingface_hub.errors import HTTPError, SafetensorsParsingError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.fx import Graph
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter
from transformers.pytorch_utils import Conv1D

from autodeploy.custom_ops.quantized.scheme import Parts, Scheme, dequantize
from autodeploy.model.files import ModelFiles
from autodeploy.model.formats.config import Quantization
from autodeploy.model.formats.fp8 import Fp8
from autodeploy.model.formats.stored import plain_keys, stored_weights
from autodeploy.model.formats.weight_format import WeightFormat
from autodeploy.model.key_map import KeyMap
from autodeploy.transforms.graph import call, value
from autodeploy.transforms.quantized import PACKED

log = logging.getLogger("autodeploy")

# These conversions of transformers move whole rows, unless their `dim` is the last. The first keep blocks together.
_BLOCK_MOVES = "MergeModulelist", "Concatenate", "Chunk", "Split"
_ROW_MOVES = *_BLOCK_MOVES, "Interleave"

_RANDOM_CODE_SIZES = {"int4": 4.6, "int8": 74, "e2m1": 2.9, "e4m3": 1.15}  # These are root mean squares.


@dataclass(frozen=True)
class PackedWeight:
    format: WeightFormat
    scheme: Scheme
    shape: tuple[int, ...]  # This is that of the packed bytes.
    transposed: bool  # The model's own matrix has a column for each output.
    turned: bool = False  # The files may hold FP8 codes and scales that must be transposed first.

    def dequantize(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """The matrix as the model has it."""
        weight: Tensor = dequantize(packed, str(self.scheme), dtype)
        return weight.mT.contiguous() if self.transposed else weight

    def random(self, deviation: float, generator: torch.Generator) -> Tensor:
        """Packed weights of about this size, which are never held any wider. The scales are powers of two."""
        scheme = self.scheme
        *experts, outputs, _ = self.shape

        def draw(values: int, *shape: int) -> Tensor:
            return torch.empty(*experts, *shape, dtype=torch.uint8, device=generator.device).random_(
                values, generator=generator
            )

        codes = draw(256, outputs, scheme.field_bytes[0])
        if scheme.code == "e4m3":
            codes.bitwise_and_(0x8F).bitwise_or_(0x30)  # Their sizes then lie between 0.5 and 2.
        # Factors of either sign keep the offset of integer codes from adding up along a row.
        factors = [1, 2, -1, -2] if scheme.code.startswith("int") else [1, 2, 1, 2]
        choices = draw(len(factors), outputs // scheme.rows, scheme.groups).repeat_interleave(scheme.rows, -2)
        scales = torch.tensor(factors, dtype=torch.float32, device=generator.device)[choices.int()]
        size = 2.0 ** round(math.log2(deviation / _RANDOM_CODE_SIZES[scheme.code] / 1.5))
        zeros = draw(3, outputs, scheme.groups).add_(2 ** (scheme.bits - 1) - 1) if scheme.zeros else None
        if scheme.row_scale:
            return Parts(codes, scales, zeros, torch.full_like(scales[..., :1], size)).packed()
        return Parts(codes, scales.mul_(size), zeros).packed()


def read_packed(graph: Graph, weights: dict[str, PackedWeight]) -> None:
    """Make each of these weights in the graph dequantize(its packed form)."""
    for node in graph.find_nodes(op="get_attr"):
        if not (weight := weights.get(str(node.target))):
            continue
        with graph.inserting_before(node):
            packed = graph.get_attr(f"{node.target}{PACKED}")
        packed.meta = {**node.meta, "val": torch.empty(weight.shape, dtype=torch.uint8, device="meta")}
        matrix = call(node, dequantize, packed, str(weight.scheme), value(node).dtype)
        if weight.transposed:
            matrix = call(node, torch.ops.aten.transpose_copy.int, matrix, len(weight.shape) - 2, len(weight.shape) - 1)
        node.replace_all_uses_with(matrix)
        graph.erase_node(node)


def packed_by_keys(
    model: PreTrainedModel, quantization: Quantization, keys: Collection[str]
) -> dict[str, PackedWeight]:
    """The keys know better than the config, which often leaves it unsaid that a router or a head is not quantised."""
    stored = stored_weights(keys, quantization)
    key_map = KeyMap(model, plain_keys(keys, stored))
    found = {}
    expanded = []
    for name, _ in model.named_parameters():
        formats = [stored[key].checked_format() if key in stored else None for key in key_map.sources(name)]
        if not any(formats):
            continue
        if packed := _converted_packed(model, name, set(formats), key_map.operations(name)):
            found[name] = packed
        else:
            expanded.append(name)
    if expanded:
        log.warning(
            "%d quantised weights, such as %s, are dequantised as they load, since transformers joins them from "
            "tensors of several formats or reorders their inputs.",
            len(expanded),
            expanded[0],
        )
    return found


def _converted_packed(
    model: PreTrainedModel, name: str, formats: set[WeightFormat | None], operations: list[object]
) -> PackedWeight | None:
    """The weight, if transformers' `operations` can put it together from packed tensors."""
    axes = model.get_parameter(name).ndim
    if axes < 2 or len(formats) != 1 or not (stored := formats.pop()):
        return None
    if all(_moves_rows(operation, axes) for operation in operations):
        keeps_blocks = all(type(operation).__name__ in _BLOCK_MOVES for operation in operations)
        return _packed_weight(model, name, stored, keeps_blocks)
    has_square_blocks = isinstance(stored, Fp8) and len(set(stored.block or ())) < 2
    if has_square_blocks and _only_transposes(operations, axes):
        return replace(_packed_weight(model, name, stored), turned=True)
    return None


def packed_by_config(
    model: PreTrainedModel, quantization: Quantization, candidates: Collection[str]
) -> dict[str, PackedWeight]:
    """For random weights, or where the checkpoint's keys cannot be had."""
    spelling = _spellings(model)
    formats = {name: quantization.format_of(spelling(name)) for name in candidates}
    return {name: _packed_weight(model, name, stored) for name, stored in formats.items() if stored}


def _moves_rows(operation: object, axes: int) -> bool:
    return type(operation).__name__ in _ROW_MOVES and 0 <= operation.dim < axes - 1  # type: ignore[attr-defined]


def _only_transposes(operations: list[object], axes: int) -> bool:
    first = operations[0]
    return len(operations) == 1 and isinstance(first, Transpose) and {first.dim0, first.dim1} == {axes - 2, axes - 1}


def _packed_weight(model: PreTrainedModel, name: str, stored: WeightFormat, keeps_blocks: bool = True) -> PackedWeight:
    module = model.get_submodule(name.rpartition(".")[0])
    transposed = stored.outputs_first and (isinstance(module, Conv1D) or getattr(module, "is_transposed", False))
    weight = model.get_parameter(name)
    *experts, outputs, inputs = (weight.mT if transposed else weight).shape
    scheme = stored.scheme(outputs, inputs)
    scheme = scheme if keeps_blocks else scheme.with_rows_cut_at(1)
    return PackedWeight(stored, scheme, (*experts, outputs, scheme.row_bytes), transposed)


def _spellings(model: PreTrainedModel) -> Callable[[str], str]:
    """What a checkpoint calls a weight's module. One that holds each expert apart names the first for them all."""
    mapping = [entry.reverse_transform() for entry in reversed(get_model_conversion_mapping(model))]
    mapping.sort(key=lambda entry: not isinstance(entry, WeightConverter))

    def spelling(name: str) -> str:
        for entry in mapping:
            name = entry.rename_source_key(name)[0]
        return re.sub(r"\.weight$", "", name).replace("*", "0")

    return spelling


def listed_keys(files: ModelFiles) -> set[str] | None:
    """The checkpoint's keys, from its index or its file's header. None if neither can be read yet."""
    name = str(files.read_json("config.json").get("transformers_weights") or "model.safetensors")
    try:
        if name.endswith(".safetensors") and (files.folder / name).exists():
            return set(safe_open(files.folder / name, framework="pt").keys())
        if index := files.read_json(name if name.endswith(".json") else f"{name}.index.json").get("weight_map"):
            return set(index) if isinstance(index, dict) else None
        if files.commit:
            return set(HfApi().parse_safetensors_file_metadata(files.name, name, revision=files.commit).tensors)
    except (OSError, HTTPError, SafetensorError, SafetensorsParsingError):
        pass  # Loading will say what is wrong with the file, and `plan` can do without it.
    return None
