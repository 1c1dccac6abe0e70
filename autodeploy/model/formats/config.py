"""Read a checkpoint's quantization_config: which format each module is stored in.

A setting that would change the arithmetic is either followed or refused by name, before any weight is downloaded.
"""

import fnmatch
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from autodeploy.errors import CheckpointError, UnsupportedModelError
from autodeploy.model.files import ModelFiles
from autodeploy.model.formats.fp4 import ModelOptNvfp4, Mxfp4, Mxfp4BesideFp8, Mxfp4Blocks, Nvfp4
from autodeploy.model.formats.fp8 import Fp8
from autodeploy.model.formats.integers import Awq, Gptq, PackQuantized
from autodeploy.model.formats.weight_format import Activations, WeightFormat

Json = dict[str, Any]
Chooser = Callable[[str], WeightFormat | None]

_MODELOPT_FILE = "hf_quant_config.json"
_E4M3_NAMES = None, "e4m3", "float8_e4m3fn"
_CONTAINERS = {
    "e4m3": ("float-quantized", "naive-quantized"),
    "int": ("pack-quantized",),
    "nvfp4": ("nvfp4-pack-quantized",),
    "mxfp4": ("mxfp4-pack-quantized",),
}


@dataclass(frozen=True)
class Quantization:
    format_of: Chooser  # It is given a module's name as the checkpoint spells it. None means unquantised.
    covers_head: bool = False  # Whether the logits head is quantised unless the config leaves it out.
    other_cache: bool = False  # Whether its scales for keys and values are for another format than FP8.


def read_quantization(files: ModelFiles, overrides: Json) -> Quantization | None:
    """None if the checkpoint is not quantised. `overrides` are the user's model_kwargs."""
    config = files.read_json("config.json")
    text = config.get("text_config") or {}
    stored = config.get("quantization_config") or text.get("quantization_config") or config.get("compression_config")
    override = overrides.get("quantization_config", stored)
    settings = stored | override if isinstance(stored, dict) and isinstance(override, dict) else override
    if not settings and (modelopt := files.read_json(_MODELOPT_FILE)):
        settings = {"quant_method": "modelopt", **modelopt}
    return parse_quantization(settings, text | config) if settings else None


def parse_quantization(settings: object, model: Json) -> Quantization:
    """`model` is the rest of config.json."""
    if not isinstance(settings, dict):
        raise CheckpointError(
            f"quantization_config is {settings!r}, but must be an object with a quant_method. Restore the "
            "checkpoint's own. To quantise an unquantised model, remove it and set quantization: fp8."
        )
    method = str(settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else "an unnamed method"))
    if not (reader := _READERS.get(method.lower())):
        raise _refusal(method)
    try:
        return reader(settings, model)
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise CheckpointError(
            f"The quantization_config is not valid for {method} ({error!r}). Download config.json again."
        ) from error


def _fp8(settings: Json, model: Json) -> Quantization:
    """The method of DeepSeek, Qwen, MiniMax and Mistral."""
    _require("fp8", settings, fmt=_E4M3_NAMES, scale_fmt=(None, "float", "ue8m0"))
    _require("fp8", model | settings, expert_dtype=(None, "fp8", "fp4"), activation_scheme=(None, "dynamic", "static"))
    static = settings.get("activation_scheme") == "static"
    stored = Fp8(_block(settings.get("weight_block_size")), activations="static fp8" if static else "fp8")
    dense = _unless_skipped(stored, settings)
    if (model | settings).get("expert_dtype") != "fp4":
        return Quantization(dense)
    experts = _unless_skipped(Mxfp4BesideFp8(activations="fp8"), settings)
    return Quantization(lambda module: experts(module) if ".experts." in module else dense(module))


def _fbgemm_fp8(settings: Json, model: Json) -> Quantization:
    """Its activation_scale_ub only keeps outliers from crowding out the rest of a token in FBGEMM's kernels."""
    return Quantization(_unless_skipped(Fp8(activations="fp8"), settings))


def _mxfp4(settings: Json, model: Json) -> Quantization:
    unless_skipped = _unless_skipped(Mxfp4Blocks(), settings)
    return Quantization(lambda module: unless_skipped(module) if ".experts." in module else None)


def _gptq(settings: Json, model: Json) -> Quantization:
    """`dynamic` maps a pattern to other settings for the modules that match, or after -: leaves them out."""
    general = _gptq_format(settings)
    special = [
        (re.compile(re.sub(r"^[+-]:", "", pattern)), None if pattern[:2] == "-:" else _gptq_format(settings | changes))
        for pattern, changes in (settings.get("dynamic") or {}).items()
    ]
    listed = [name for step in settings.get("modules_in_block_to_quantize") or () for name in step]

    def format_of(module: str) -> WeightFormat | None:
        if listed and not module.endswith(tuple(listed)):
            return None
        return next((stored for pattern, stored in special if pattern.match(module)), general)

    return Quantization(format_of, covers_head=bool(settings.get("lm_head")))


def _gptq_format(settings: Json) -> Gptq:
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    _require("GPTQ", settings | {"checkpoint_format": version}, checkpoint_format=("gptq", "gptq_v2"), bits=(4, 8))
    _require("GPTQ", settings, pack_dtype=(None, "int32"), is_marlin_format=(None, False))
    _require("GPTQ", settings, adapter=(None, {}), rotation=(None,))
    group = _group(settings.get("group_size", 128))
    if settings.get("desc_act") and group and not settings.get("static_groups"):
        raise _refusal("GPTQ with activation order by group (desc_act: true)")
    return Gptq(settings["bits"], group, bool(settings.get("sym", True)), zeros_less_one=version == "gptq")


def _awq(settings: Json, model: Json) -> Quantization:
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    bits = settings.get("bits", settings.get("w_bit", 4))
    _require("AWQ", settings | {"version": version, "bits": bits}, version=("gemm",), bits=(4,))
    if settings.get("backend") == "llm-awq":
        raise _refusal("AWQ in the layout of llm-awq")
    group = _group(settings.get("group_size", settings.get("q_group_size", 128)))
    return Quantization(_unless_skipped(Awq(4, group, symmetric=not settings.get("zero_point", True)), settings))


def _compressed_tensors(settings: Json, model: Json) -> Quantization:
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _refusal("compressed-tensors with a transform_config or a sparsity_config")
    scale_dtype = model.get("dtype") or model.get("torch_dtype")
    scale_dtype = scale_dtype if scale_dtype in ("float16", "float32") else "bfloat16"
    by_target = {
        target: _compressed_format(group, group.get("format") or settings.get("format"), scale_dtype)
        for group in (settings.get("config_groups") or {}).values()
        if group.get("weights")
        for target in group["targets"]
    }
    targeted = _first_target(by_target)
    ignored = _first_target(settings.get("ignore") or ())

    def format_of(module: str) -> WeightFormat | None:
        # A name wins over a pattern, and a pattern over a class.
        kind = "Embedding" if "Embedding" in by_target and "embed" in module.rpartition(".")[2] else "Linear"
        target = targeted(module) or kind
        return None if ignored(module) or ignored(kind) else by_target.get(target)

    return Quantization(format_of, covers_head=True, other_cache=_has_other_cache(settings))


def _compressed_format(group: Json, container: str | None, scale_dtype: str) -> WeightFormat:
    weights = group["weights"]
    kind = f"{weights['type']}{weights['num_bits']}"
    symmetric = weights.get("symmetric", True)
    size = _group(weights.get("group_size"))
    activations = _compressed_activations(group)
    stored: WeightFormat
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise _refusal("compressed-tensors with activation order by group (actorder: group)")
    if kind in ("int4", "int8") and not activations and weights.get("strategy") in (None, "group", "channel"):
        family = "int"
        stored = PackQuantized(int(weights["num_bits"]), size, symmetric, scale_dtype)
    elif kind == "float8" and symmetric and activations != "fp4":
        block = (1, size) if size else _block(weights.get("block_structure"))
        family = "e4m3"
        stored = Fp8(block, activations=activations)
    elif kind == "float4" and symmetric and size == 16:
        family = "nvfp4"
        stored = Nvfp4(activations=activations)
    elif kind == "float4" and symmetric and size == 32:
        family = "mxfp4"
        stored = Mxfp4(activations=activations)
    else:
        details = [
            f"strategy {weights.get('strategy')}",
            f"group_size {size}",
            f"{activations or '16-bit'} activations",
        ]
        raise _refusal(f"compressed-tensors in {'' if symmetric else 'asymmetric '}{kind} ({', '.join(details)})")
    if container not in (None, "mixed-precision", *_CONTAINERS[family]):
        raise _refusal(f"compressed-tensors in {kind} and the format {container}")
    return stored


def _compressed_activations(group: Json) -> Activations | None:
    if group.get("output_activations"):
        raise _refusal("compressed-tensors with output_activations")
    if not (inputs := group.get("input_activations")):
        return None
    kind = f"{inputs['type']}{inputs['num_bits']}"
    if kind not in ("float8", "float4") or not inputs.get("symmetric", True):
        raise _refusal(f"compressed-tensors with {kind} activations")
    if kind == "float4":
        return "fp4"
    return "fp8" if inputs.get("dynamic") else "static fp8"


def _first_target(targets: Collection[str]) -> Callable[[str], str | None]:
    patterns = [(target, re.compile(target[3:])) for target in sorted(targets) if target.startswith("re:")]
    names = set(targets)
    return lambda module: module if module in names else next((t for t, p in patterns if p.match(module)), None)


def _modelopt(settings: Json, model: Json) -> Quantization:
    """hf_quant_config.json nests its settings and config.json does not. They also spell two of them differently."""
    settings = settings.get("quantization") or settings
    algorithm = settings.get("quant_algo")
    layers = {name: _modelopt_format(own) for name, own in (settings.get("quantized_layers") or {}).items()}
    general = None if algorithm is None or (algorithm == "MIXED_PRECISION" and layers) else _modelopt_format(settings)
    globs = [*(settings.get("exclude_modules") or ()), *(settings.get("ignore") or ())]
    excluded = re.compile("|".join(map(fnmatch.translate, globs)) or "$^")

    def format_of(module: str) -> WeightFormat | None:
        # An entry may name a parent, such as all of a layer's experts. An old one leaves out the first parts.
        parts = module.split(".")
        parents = [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
        if any(map(excluded.match, [*parents, parts[-1]])):
            return None
        return next((layers[name] for name in parents if name in layers), general)

    return Quantization(format_of, covers_head="lm_head" in layers, other_cache=_has_other_cache(settings))


def _modelopt_format(settings: Json) -> WeightFormat:
    formats: dict[str, WeightFormat] = {
        "FP8": Fp8(activations="static fp8"),
        "FP8_PER_CHANNEL_PER_TOKEN": Fp8(activations="fp8"),
        "FP8_PB_WO": Fp8((128, 128)),
        "NVFP4": ModelOptNvfp4(activations="fp4"),
        "W4A16_NVFP4": ModelOptNvfp4(),
    }
    _require("ModelOpt", settings, quant_algo=formats, pre_quant_scale=(None, False))
    if "NVFP4" in settings["quant_algo"]:
        _require("ModelOpt's NVFP4", settings, group_size=(None, 16))
    return formats[settings["quant_algo"]]


def _unless_skipped(stored: WeightFormat, settings: Json) -> Chooser:
    """An entry is a pattern for any run of whole parts of a module's name."""
    listed = [*(settings.get("modules_to_not_convert") or ()), *(settings.get("ignored_layers") or ())]
    entries = {entry.strip(".") for entry in listed}
    # Most entries are plain names, and hundreds of patterns would be slow on thousands of experts.
    patterns = [re.compile(entry) for entry in entries if not re.fullmatch(r"[\w.]*", entry)]

    def format_of(module: str) -> WeightFormat | None:
        parts = module.split(".")
        runs = {".".join(parts[start:stop]) for start, stop in combinations(range(len(parts) + 1), 2)}
        skipped = not runs.isdisjoint(entries) or any(pattern.fullmatch(run) for pattern in patterns for run in runs)
        return None if skipped else stored

    return format_of


def _has_other_cache(settings: Json) -> bool:
    cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if isinstance(cache, dict):
        return (cache.get("type"), cache.get("num_bits")) != ("float", 8)
    return cache not in (None, "FP8")


def _require(what: str, settings: Json, **supported: Collection[object]) -> None:
    for key, values in supported.items():
        if settings.get(key) not in values:
            raise _refusal(f"{what} whose {key} is {settings.get(key)}")


def _group(size: int | None) -> int | None:
    if size in (None, -1):
        return None
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"a group of {size!r}")
    return size


def _block(sizes: list[int] | None) -> tuple[int, int] | None:
    if not sizes:
        return None
    rows, columns = map(int, sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"a block of {sizes}")
    return rows, columns


def _refusal(what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"This model is quantized with {what}, which cannot be loaded. Use an unquantized checkpoint of it, or one in "
        "FP8, NVFP4, MXFP4, AWQ, GPTQ, or compressed-tensors' W4A16 or W8A16."
    )


_READERS: dict[str, Callable[[Json, Json], Quantization]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm_fp8,
    "mxfp4": _mxfp4,
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "compressed_tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "modelopt_mixed": _modelopt,
}
