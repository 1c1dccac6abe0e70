"""Read a model's weights one at a time, by the names that the model gives them."""

import copy
import mmap
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from autodeploy.custom_ops.take import Take, cut
from autodeploy.errors import CheckpointError
from autodeploy.model.formats import mxfp4
from autodeploy.model.formats.fp8_format import SCALE_SUFFIXES, Fp8Format

_PAGING_THREADS = 2  # one would only keep pace with the copies
_NOT_WEIGHTS = r"rotary_emb\.inv_freq", r"_(scale|scale_inv|zero_point|blocks|scales)$"


class Checkpoint:
    """Safetensors files. transformers' own mappings rename their keys and merge or split their tensors."""

    def __init__(self, model: Any, paths: list[Path], device: torch.device, fp8: Fp8Format | None = None) -> None:
        self._model, self._device, self._folder, self._fp8 = model, device, paths[0].parent, fp8
        self._expected = model.state_dict(keep_vars=True)
        self._files = {key: file for file in map(_open, paths) for key in file.keys()}  # noqa: SIM118
        self._packed = mxfp4.packed_weights(self._files)
        self._keys: dict[str, str] = {}  # model name -> key, for tensors that are stored as they are
        self._converted: dict[str, tuple[str, Any]] = {}  # model name -> the first of its group, and their converter
        self._tied = defaultdict(list)
        for name, tensor in self._expected.items():
            self._tied[tensor].append(name)
        self._match_keys()
        mxfp4.give_notice(model.config)

    def _match_keys(self) -> None:
        mapping = get_model_conversion_mapping(self._model)
        renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        # A converter's pattern for weights would match their scales too.
        scales = {key + suffix for key in self._files for suffix in (*SCALE_SUFFIXES, "_zero_point") if self._fp8}
        for key in sorted({*self._files, *self._packed} - (scales - self._expected.keys()), key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, self._model.base_model_prefix, self._expected)
            if name not in self._expected and key in self._expected:
                name, pattern = key, None
            if pattern is None:
                self._keys[name] = key
                continue
            if name not in self._converted:
                converter = copy.deepcopy(by_pattern[pattern])
                for target in converter.target_patterns:
                    self._converted[name.replace(converter.target_patterns[0], target)] = name, converter
            self._converted[name][1].add_tensor(name, key, pattern, key)  # the key stands in until it is converted

    def require(self, names: list[str]) -> None:
        """Fail before anything is loaded if a parameter is missing. Buffers may be left to the model."""
        parameters = dict(self._model.named_parameters())
        if missing := [name for name in names if name in parameters and not self._stored_as(name)]:
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise CheckpointError(
                f"The weights in {self._folder} lack {missing[0]}{more}. "
                "Download them again, or check that config.json belongs to them."
            )

    def unused(self) -> list[str]:
        """Weights for the model's layers that it has no place for. Heads and towers for other tasks do not count."""
        modules = self._model.named_modules()
        stacks = tuple(f"{name}." for name, module in modules if isinstance(module, torch.nn.ModuleList))
        ignored = re.compile("|".join((*_NOT_WEIGHTS, *(self._model._keys_to_ignore_on_load_unexpected or ()))))
        names = sorted({*self._keys, *self._converted} - self._expected.keys(), key=dot_natural_key)
        return [name for name in names if name.startswith(stacks) and not ignored.search(name)]

    def read(self, name: str, part: Take | None = None) -> Tensor | None:
        if not (stored := self._stored_as(name)):
            return None
        tensor = self._read(stored[0], part)
        if different := [other for other in stored[1:] if not torch.equal(tensor, self._read(other, part))]:
            raise CheckpointError(
                f"The config ties {different[0]} to {stored[0]}, but they differ in {self._folder}. "
                "Set model_kwargs.tie_word_embeddings to false."
            )
        return tensor.to(self._expected[name].dtype)

    def _stored_as(self, name: str) -> list[str]:
        aliases = self._tied[self._expected[name]] if name in self._expected else []
        return [alias for alias in aliases if alias in self._keys or alias in self._converted]

    def _read(self, name: str, part: Take | None) -> Tensor:
        if part and (own := self._read_only(name, part)) is not None:
            return own
        tensor = self._load(self._keys[name]) if name in self._keys else self._convert(name)
        if tensor.shape != (expected := self._expected[name].shape):
            raise CheckpointError(
                f"{name} is {list(tensor.shape)} in {self._folder}, but the config asks for "
                f"{list(expected)}. Check config.json and model_kwargs."
            )
        return cut(tensor, part)

    def _read_only(self, name: str, part: Take) -> Tensor | None:
        """The part, if it can be had without reading the rest: of a plain tensor, or of experts stored apart."""
        shape = self._expected[name].shape
        if (key := self._keys.get(name)) in self._files:
            mapped = self._files[key].get_tensor(key)
            return part(mapped).to(self._device) if mapped.shape == shape and mapped.itemsize > 1 else None
        if key or part.dim:
            return None
        converter, experts = self._converted[name][1], [index for run in part.runs for index in run]
        stacked = isinstance(first := converter.operations[0], MergeModulelist) and first.dim == 0
        if not stacked or any(len(sources) != shape[0] for sources in converter.collected_tensors.values()):
            return None
        own = self._convert(name, experts)
        return own if own.shape == (len(experts), *shape[1:]) else None

    def _convert(self, name: str, experts: list[int] | None = None) -> Tensor:
        first, converter = self._converted[name]
        once = copy.copy(converter)  # converting uses up the list of sources
        once.collected_tensors = {}
        keys: list[str] = []
        for pattern, sources in converter.collected_tensors.items():
            wanted = [sources[index] for index in experts] if experts else sources
            once.collected_tensors[pattern] = [partial(self._load, key) for key in wanted]
            keys += wanted
        try:
            with self._paging_in(keys):
                result = once.convert(first, model=self._model, config=self._model.config)[name]
        except (KeyError, ValueError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise CheckpointError(
                f"{name} cannot be put together from the weights in {self._folder} ({error}). Download them again."
            ) from error
        return result[0] if isinstance(result, list) else result

    @contextmanager
    def _paging_in(self, keys: list[str]) -> Iterator[None]:
        """Page faults are half the cost of copying from a mapped file, so other threads take them first."""
        mapped = (self._files[key].get_tensor(key) for key in keys if key in self._files)
        pages = [tensor.view(-1).view(torch.uint8)[:: mmap.PAGESIZE] for tensor in mapped]
        with ThreadPoolExecutor(_PAGING_THREADS) as pool:
            for start in range(min(_PAGING_THREADS, len(pages))):
                pool.submit(torch.cat, pages[start::_PAGING_THREADS])  # one call, so as not to contend for the GIL
            yield

    def _load(self, key: str) -> Tensor:
        if key in self._packed:
            return mxfp4.dequantize(key, self._load(f"{key}_blocks"), self._load(f"{key}_scales"))
        tensor = self._copy(key)
        scales = next((key + suffix for suffix in SCALE_SUFFIXES if key + suffix in self._files), None)
        if self._fp8 and scales and tensor.dtype == torch.float8_e4m3fn:
            return self._fp8.dequantize(key, tensor, self._copy(scales), self._model.dtype)
        if tensor.itemsize == 1 and tensor.ndim > 1 and (scales or (self._fp8 and tensor.is_floating_point())):
            raise CheckpointError(
                f"{key} is {tensor.dtype} {'with' if scales else 'without'} scales in {self._folder}, which "
                "quantization_config does not describe. Download the weights and config.json again."
            )
        return tensor

    def _copy(self, key: str) -> Tensor:
        # Always a copy: a tensor that maps the file would change, or crash, when the file is overwritten.
        return self._files[key].get_tensor(key).to(self._device, copy=True)


class RandomWeights:
    """Seeded normal matrices. Vectors, such as norms and biases, stay as transformers initialises them."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._matrices = {name: parameter for name, parameter in model.named_parameters() if parameter.ndim > 1}
        self._deviation = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
        self._generator = torch.Generator(device)
        mxfp4.give_notice(model.config)

    def read(self, name: str, part: Take | None = None) -> Tensor | None:
        if (expected := self._matrices.get(name)) is None:
            return None
        generator = self._generator.manual_seed(zlib.crc32(name.encode()))
        matrix = torch.empty(expected.shape, dtype=expected.dtype, device=generator.device)
        return cut(matrix.normal_(std=self._deviation, generator=generator), part)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is cut off or damaged ({error}). Download it again.") from error
