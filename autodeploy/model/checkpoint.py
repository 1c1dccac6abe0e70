"""Read a model's weights one at a time, by the names that the model gives them."""

import copy
import mmap
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import Concatenate, MergeModulelist, dot_natural_key

from autodeploy.custom_ops.quantized.scheme import dequantize
from autodeploy.custom_ops.take import Take, cut
from autodeploy.errors import CheckpointError
from autodeploy.model.formats.config import Quantization
from autodeploy.model.formats.kv_scales import KV_SCALE, checked_scale
from autodeploy.model.formats.packed_weights import PackedWeight
from autodeploy.model.formats.stored import plain_keys, stored_weights
from autodeploy.model.formats.weight_format import REMEDY
from autodeploy.model.key_map import KeyMap, Rename
from autodeploy.transforms.quantized import PACKED

_PAGING_THREADS = 2  # one would only keep pace with the copies
# A random matrix with more elements repeats a prime number of rows, so that a part can be had without all of it.
_MOST_DRAWN = 2**32
_REPEATED_ROWS = 65_521
_NOT_WEIGHTS = r"rotary_emb\.inv_freq", r"_(scale|zero_point)$"


class Checkpoint:
    """Safetensors files. transformers' own mappings rename their keys and merge or split their tensors.

    A weight in `packed` is put together in its packed form, and can be read in that by its name and PACKED.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        paths: list[Path],
        device: torch.device,
        quantization: Quantization | None = None,
        packed: dict[str, PackedWeight] | None = None,
        rename: Rename | None = None,
    ) -> None:
        self._model = model
        self._device = device
        self._folder = paths[0].parent
        self._expected = model.state_dict(keep_vars=True)
        self._files = {key: file for file in map(_open, paths) for key in file.keys()}  # noqa: SIM118
        self._packed = packed or {}
        self._quantized = stored_weights(self._files, quantization)
        self.key_map = KeyMap(model, plain_keys(self._files, self._quantized), rename)
        self._keys = self.key_map.direct
        self._converted = self.key_map.converted
        self._tied = defaultdict(list)
        for name, tensor in self._expected.items():
            self._tied[tensor].append(name)

    def require(self, names: list[str]) -> None:
        """Fail before anything is loaded if a parameter is missing. Buffers may be left to the model."""
        parameters = dict(self._model.named_parameters())
        names = [name.removesuffix(PACKED) for name in names]
        if missing := [name for name in names if name in parameters and not self._stored_as(name)]:
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            remedy = "Download them again, or check that config.json belongs to them."
            if self._files and not any(map(self._stored_as, parameters)):
                remedy = f"None of their keys, such as {min(self._files)}, is one of the model's. Rename them."
            raise CheckpointError(f"The weights in {self._folder} lack {missing[0]}{more}. {remedy}")

    def keys_by_name(self) -> dict[str, list[str]]:
        """The keys in the files that each name is made from, whether or not the model has that name."""
        return {
            name: [key for source in self.key_map.sources(name) for key in self._file_keys(source)]
            for name in (*self._keys, *self._converted)
        }

    def _file_keys(self, key: str) -> list[str]:
        return list(self._quantized[key].keys.values()) if key in self._quantized else [key]

    def mapped(self, key: str) -> Tensor:
        """A tensor as it is stored, to look at and not to keep."""
        return self._files[key].get_tensor(key)

    def is_quantized(self, key: str) -> bool:
        return key in self._quantized

    def unknown(self) -> list[str]:
        """All weights that the model has no place for."""
        names = sorted({*self._keys, *self._converted} - self._expected.keys(), key=dot_natural_key)
        return [name for name in names if not re.search("|".join(_NOT_WEIGHTS), name)]

    def read(self, name: str, part: Take | None = None) -> Tensor | None:
        if name.endswith(KV_SCALE):
            return checked_scale(key := name.removesuffix(KV_SCALE), self._copy(key))
        if name.endswith(PACKED):
            return self._read_stored(name.removesuffix(PACKED), part)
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
        if packed := self._packed.get(name):
            return cut(packed.dequantize(self._read_stored(name, None), self._expected[name].dtype), part)
        return self._read_stored(name, part)

    def _read_stored(self, name: str, part: Take | None) -> Tensor:
        """The tensor, in its packed form if it has one."""
        shape = self._packed[name].shape if name in self._packed else self._expected[name].shape
        if part and (own := self._read_only(name, part, shape)) is not None:
            return own
        if name in self._packed and self._packed[name].turned:
            [[key]] = self._converted[name][1].collected_tensors.values()
            tensor = self._load(key, name)
        else:
            tensor = self._load(self._keys[name], name) if name in self._keys else self._convert(name)
        if tensor.shape != shape:
            found = [*tensor.shape[:-1], self._packed[name].scheme.columns] if name in self._packed else tensor.shape
            raise CheckpointError(
                f"{name} is {list(found)} in {self._folder}, but the config asks for "
                f"{list(self._expected[name].shape)}. Check config.json and model_kwargs."
            )
        return cut(tensor, part)

    def _read_only(self, name: str, part: Take, shape: tuple[int, ...]) -> Tensor | None:
        """The part, if it can be had without reading the rest: of a plain tensor, or of one stored in pieces."""
        if (key := self._keys.get(name, "")) in self._files and key not in self._quantized and name not in self._packed:
            mapped = self._files[key].get_tensor(key)
            is_plain = mapped.shape == shape and mapped.itemsize > 1
            return self._checked(key, part(mapped).to(self._device)) if is_plain else None
        if key or part.dim:
            return None
        converter = self._converted[name][1]
        if [type(each) for each in converter.operations] == [Concatenate] and converter.operations[0].dim == 0:
            return self._read_rows(name, part, shape)
        experts = [index for run in part.runs for index in run]
        stacked = isinstance(first := converter.operations[0], MergeModulelist) and first.dim == 0
        if not stacked or any(len(sources) != shape[0] for sources in converter.collected_tensors.values()):
            return None
        own = self._convert(name, experts)
        return own if own.shape == (len(experts), *shape[1:]) else None

    def _read_rows(self, name: str, part: Take, shape: tuple[int, ...]) -> Tensor | None:
        """Some rows of a matrix that is stored as several, one below the other."""
        converter = self._converted[name][1]
        keys = [key for pattern in converter.source_patterns for key in converter.collected_tensors.get(pattern, ())]
        if name in self._packed or any(key in self._quantized for key in keys):
            return None
        shards = [self.mapped(key) for key in keys]
        if sum(map(len, shards)) != shape[0] or any(it.shape[1:] != shape[1:] or it.itemsize == 1 for it in shards):
            return None
        firsts = list(accumulate(map(len, shards), initial=0))
        pieces = []
        for run in part.runs:
            for key, shard, first in zip(keys, shards, firsts, strict=False):
                rows = shard[max(run.start - first, 0) : max(run.stop - first, 0)]
                if len(rows):
                    pieces.append(self._checked(key, rows.to(self._device)))
        return torch.cat(pieces)

    def _convert(self, name: str, experts: list[int] | None = None) -> Tensor:
        first, converter = self._converted[name]
        once = copy.copy(converter)  # converting uses up the list of sources
        once.collected_tensors = {}
        keys: list[str] = []
        for pattern, sources in converter.collected_tensors.items():
            wanted = [sources[index] for index in experts] if experts else sources
            once.collected_tensors[pattern] = [partial(self._load, key, name) for key in wanted]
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
        keys = [self._quantized[key].keys.get("codes", key) if key in self._quantized else key for key in keys]
        mapped = (self._files[key].get_tensor(key) for key in keys if key in self._files)
        pages = [tensor.view(-1).view(torch.uint8)[:: mmap.PAGESIZE] for tensor in mapped]
        with ThreadPoolExecutor(_PAGING_THREADS) as pool:
            for start in range(min(_PAGING_THREADS, len(pages))):
                pool.submit(torch.cat, pages[start::_PAGING_THREADS])  # one call, so as not to contend for the GIL
            yield

    def _load(self, key: str, name: str) -> Tensor:
        """One of the sources of the tensor `name`."""
        expected = self._packed.get(name)
        if key in self._quantized:
            packed, scheme = self._quantized[key].pack(self._turning(key, name))
            if not expected:
                return dequantize(packed, str(scheme), self._expected[name].dtype)
            if scheme.columns != expected.scheme.columns:
                raise CheckpointError(
                    f"{key} has {scheme.columns} inputs, but the config asks for {expected.scheme.columns}. {REMEDY}"
                )
            return packed
        tensor = self._copy(key)
        if expected:
            raise CheckpointError(f"{key} has no scales, but the config says it is {expected.format.name}. {REMEDY}")
        if tensor.itemsize == 1 and tensor.ndim > 1 and self._expected[name].is_floating_point():
            raise CheckpointError(
                f"{key} is {tensor.dtype} without scales: the weights lack {key}_scale or {key}_scale_inv. {REMEDY}"
            )
        return tensor

    def _turning(self, key: str, name: str) -> Callable[[str], Tensor]:
        """What reads the codes and scales of `key`, transposed if transformers would transpose their weight."""
        if name not in self._packed or not self._packed[name].turned:
            return self._copy
        [transpose] = self._converted[name][1].operations
        fits = self._files[key].get_slice(key).get_shape() == list(self._expected[name].shape)
        if fits and transpose.check_dims:
            return self._copy
        return lambda part: tensor.mT if (tensor := self._copy(part)).ndim > 1 else tensor

    def _copy(self, key: str) -> Tensor:
        # Always a copy: a tensor that maps the file would change, or crash, when the file is overwritten.
        return self._checked(key, self.mapped(key).to(self._device, copy=True))

    def _checked(self, key: str, tensor: Tensor) -> Tensor:
        """One NaN would spoil only the answers that meet it, such as those with a certain token or expert."""
        if not tensor.is_floating_point() or not tensor.numel():
            return tensor
        if tensor.dtype == torch.float8_e4m3fn:
            # Its NaNs are the largest codes of each sign, and it has no infinity.
            is_damaged = (tensor.view(torch.int8).max() == 127) | (tensor.view(torch.uint8).max() == 255)
        elif tensor.itemsize > 1:
            ends = torch.stack(tensor.aminmax())
            # Masks and clipping bounds may hold infinities.
            is_damaged = (~ends.isfinite() if key.endswith("weight") else ends.isnan()).any()
        else:
            return tensor
        if is_damaged:
            raise CheckpointError(
                f"{key} in {self._folder} holds a NaN or an infinity. "
                "Download it again or, if it was saved so, take a checkpoint from before training diverged."
            )
        return tensor


class RandomWeights:
    """Seeded normal matrices. Vectors, such as norms and biases, stay as transformers initialises them."""

    def __init__(self, model: PreTrainedModel, device: torch.device, packed: dict[str, PackedWeight]) -> None:
        self._packed = packed
        self._matrices = {name: parameter for name, parameter in model.named_parameters() if parameter.ndim > 1}
        self._deviation = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
        self._generator = torch.Generator(device)

    def read(self, name: str, part: Take | None = None) -> Tensor | None:
        if (expected := self._matrices.get(weight := name.removesuffix(PACKED))) is None:
            return None
        generator = self._generator.manual_seed(zlib.crc32(weight.encode()))
        if packed := self._packed.get(weight):
            codes = packed.random(self._deviation, generator)
            return cut(packed.dequantize(codes, expected.dtype) if name == weight else codes, part)
        is_huge = expected.ndim == 2 and expected.numel() > _MOST_DRAWN
        shape = (_REPEATED_ROWS, expected.shape[1]) if is_huge else expected.shape
        matrix = torch.empty(shape, dtype=expected.dtype, device=generator.device)
        matrix.normal_(std=self._deviation, generator=generator)
        if not is_huge:
            return cut(matrix, part)
        by_rows = part is not None and part.dim == 0
        runs = part.runs if part and by_rows else [range(len(expected))]
        rows = torch.cat([torch.arange(run.start, run.stop, device=matrix.device) for run in runs])
        return cut(matrix[rows % len(matrix)], None if by_rows else part)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is cut off or damaged ({error}). Download it again.") from error
