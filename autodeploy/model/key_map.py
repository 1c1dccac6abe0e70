"""Match a checkpoint's keys to a model's names, by transformers' own mappings. No tensor is read."""

import copy
import os
import re
from collections.abc import Callable, Iterable
from functools import partial

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

Rename = Callable[[str], str | None]

# torch.compile, FSDP and activation checkpointing put these in the keys of the modules that they wrap.
_WRAPPERS = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class KeyMap:
    def __init__(self, model: PreTrainedModel, keys: Iterable[str], rename: Rename | None = None) -> None:
        """`rename` goes before transformers' mappings. A key for which it gives None is left out."""
        # The key of each tensor that is stored as it is, by its name in the model.
        self.direct: dict[str, str] = {}
        # For each of the others, the first name of its group and their converter, which has collected their keys.
        self.converted: dict[str, tuple[str, WeightConverter]] = {}
        # This takes off what a wrapper around the model put in its keys, if one did.
        self.unwrap: Callable[[str], str] | None = None

        keys = sorted(keys, key=dot_natural_key)
        if rename:
            self._match(model, keys, rename)
            return
        names = model.state_dict().keys()
        for prefix in _shared_prefixes([_WRAPPERS.sub("", key) for key in keys]):
            unwrap = partial(_unwrapped, prefix)
            self._match(model, keys, unwrap)
            if any(name in self for name in names):
                self.unwrap = unwrap if any(unwrap(key) != key for key in keys) else None
                return

    def _match(self, model: PreTrainedModel, keys: list[str], rename: Rename) -> None:
        self.direct = {}
        self.converted = {}
        expected = model.state_dict(keep_vars=True)
        mapping = get_model_conversion_mapping(model)
        renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for key in keys:
            renamed = rename(key)
            if renamed is None:
                continue
            name, pattern = rename_source_key(renamed, renamings, converters, model.base_model_prefix, expected)
            if name not in expected and renamed in expected:
                self.direct[renamed] = key
            elif pattern is None:
                self.direct[name] = key
            else:
                if name not in self.converted:
                    converter = copy.deepcopy(by_pattern[pattern])
                    for target in converter.target_patterns:
                        self.converted[name.replace(converter.target_patterns[0], target)] = name, converter
                # The key stands in for its tensor until that is converted.
                self.converted[name][1].add_tensor(name, key, pattern, key)

    def __contains__(self, name: str) -> bool:
        return name in self.direct or name in self.converted

    def sources(self, name: str) -> list[str]:
        """The keys that the tensor `name` is made from."""
        if name in self.direct:
            return [self.direct[name]]
        if name not in self.converted:
            return []
        return [key for keys in self.converted[name][1].collected_tensors.values() for key in keys]

    def operations(self, name: str) -> list[object]:
        """What turns those into it."""
        return [] if name in self.direct else self.converted[name][1].operations


def _shared_prefixes(keys: list[str]) -> list[str]:
    """The paths that every key starts with, such as DDP's `module.`, from the empty one to the longest."""
    shared = os.path.commonprefix(keys)  # noqa: RUF071 (keys are not paths)
    return ["", *(shared[: dot.end()] for dot in re.finditer(r"\.", shared))]


def _unwrapped(prefix: str, key: str) -> str:
    return _WRAPPERS.sub("", key).removeprefix(prefix)
