"""Read a PEFT adapter for a running model. Every tensor is applied, or the adapter is refused with that tensor's name.

This does not run PEFT, which would build a model and hold the GIL for long, while other requests are streaming.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from autodeploy.errors import CheckpointError, UnsupportedModelError
from autodeploy.lora.options import MERGE_IT, Options
from autodeploy.lora.weights import AdapterWeights, Change, Target
from autodeploy.model.adapters.adapter import CONFIG_FILE, WEIGHTS_FILE
from autodeploy.model.files import ModelFiles, locate
from autodeploy.model.key_map import KeyMap
from autodeploy.model.source import Source
from autodeploy.transforms.lora.origins import Origin
from autodeploy.transforms.lora.sites import Kind, Site

_ROLES = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_B.bias": "lora_bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "bias": "bias",
    "weight": "weight",
}
# PEFT wraps a module once for each of its parameters that it adapts. Each wrapper has the next as its base_layer.
_KEY = re.compile(rf"(?:base_model\.model\.)?(.+?)((?:\.base_layer)*)\.({'|'.join(map(re.escape, _ROLES))})")


@dataclass
class _Layer:
    """An adapter's tensors for one weight, by their roles."""

    module: str  # as the adapter names it
    key: str  # of one of the tensors, for messages
    wrappers: int = 0
    tensors: dict[str, Tensor] = field(default_factory=dict)


class AdapterReader:
    """Any thread may use it."""

    def __init__(self, source: Source, sites: list[Site]) -> None:
        self.source = source
        self.parameters = dict(source.skeleton.named_parameters(remove_duplicate=False))
        self.modules = dict(source.skeleton.named_modules(remove_duplicate=False))
        self.places = {
            Target(site.kind, layer.name): (site, layer) for site in sites for layer in site.layers if layer.name
        }
        # The graph reads a weight that several modules share under one of their names.
        self._graph_names = {self.parameters[name]: name for _, name in self.places if name in self.parameters}
        self.owners: defaultdict[Target, list[str]] = defaultdict(list)
        for name, module in source.skeleton.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding | Conv1D):
                self.owners[self.target(f"{name}.weight")].append(name)

    def target(self, parameter: str) -> Target:
        weight = self.parameters[parameter]
        kind: Kind = "experts" if weight.ndim == 3 else "linear"
        if isinstance(self.modules[parameter.rpartition(".")[0]], nn.Embedding):
            kind = "embedding"
        return Target(kind, self._graph_names.get(weight, parameter))

    @torch.no_grad()
    def read(self, location: str) -> AdapterWeights:
        files = locate_adapter(location)
        options = Options(location, files.read_json(CONFIG_FILE))
        remedy = "Only safetensors are read: load the adapter with PEFT, and save it again."
        [path] = files.fetch([WEIGHTS_FILE], remedy)
        try:
            with safe_open(path, framework="pt") as file:
                # These are copies, since a trainer may soon write the file again.
                tensors = {key: file.get_tensor(key).to(torch.float32, copy=True) for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} is cut off or damaged ({error}). Download it again.") from error
        return _Reading(self, location, options).weights(tensors)


def locate_adapter(location: str) -> ModelFiles:
    files = locate(location, None, with_code=False, needs_config=False)
    if not (files.folder / CONFIG_FILE).is_file():
        raise CheckpointError(f"{location} has no {CONFIG_FILE}. Give a folder or a hub id that PEFT has saved.")
    return files


class _Reading:
    def __init__(self, model: AdapterReader, name: str, options: Options) -> None:
        self._model = model
        self._name = name
        self._options = options
        self._reads_base = False

    def weights(self, tensors: dict[str, Tensor]) -> AdapterWeights:
        layers = self._layers(tensors)
        names = KeyMap(self._model.source.skeleton, self._parameter_keys(layers), rename=lambda key: key)
        by_key = {key: name for name, key in names.direct.items() if name in self._model.parameters}
        changes: dict[Target, Change] = {}
        for name in names.converted:
            self._add_separate_experts(changes, name, names, layers)
        for layer in layers.values():
            parameter = by_key.get(f"{layer.module}.weight") or self._wrapped_parameter(layer, by_key)
            if change := self._change(layer, parameter):
                self._add(changes, layer, parameter, change)
        self._check_complete(changes)
        return AdapterWeights(changes, self._reads_base)

    def _layers(self, tensors: dict[str, Tensor]) -> dict[tuple[str, int], _Layer]:
        layers: dict[tuple[str, int], _Layer] = {}
        for key, tensor in sorted(tensors.items()):
            if not (found := _KEY.fullmatch(key)):
                raise self._refusal(key, "which is no part of a low-rank adapter")
            module = found[1]
            role = _ROLES[found[3]]
            wrappers = 0 if role in ("bias", "weight") else found[2].count("base_layer")
            layers.setdefault((module, wrappers), _Layer(module, key, wrappers)).tensors[role] = tensor
        return layers

    def _parameter_keys(self, layers: dict[tuple[str, int], _Layer]) -> set[str]:
        """What the adapted parameters may have been called where the adapter was trained."""
        expert_weights = {name.rpartition(".")[2] for name, each in self._model.parameters.items() if each.ndim == 3}
        wrapped = {f"{module}.{name}" for module, _ in layers for name in expert_weights}
        return {f"{module}.weight" for module, _ in layers} | set(filter(self._options.targets_parameter, wrapped))

    def _wrapped_parameter(self, layer: _Layer, by_key: dict[str, str]) -> str:
        """The outermost wrapper has the last of the module's adapted parameters."""
        own = {name for key, name in by_key.items() if key.rpartition(".")[0] == layer.module}
        in_order = [name for name in self._model.parameters if name in own]
        if layer.wrappers >= len(in_order):
            raise self._mismatch(f"has {layer.key}, which has no place")
        return in_order[-1 - layer.wrappers]

    def _change(self, layer: _Layer, parameter: str) -> Change | None:
        kind = self._model.target(parameter).kind
        tensors = layer.tensors
        if "weight" in tensors and not self._is_the_bases(parameter, tensors["weight"]):
            raise self._refusal(f"{layer.module}.weight", "which replaces the base model's")
        if tensors.keys() == {"weight"}:
            return None  # PEFT saves a copy of the embeddings and the head beside an adapter on either.
        _, origin = self._place(layer, parameter)
        outputs, inputs = origin.shape[-2:]
        if kind == "experts":
            return self._fused_experts(layer, parameter, origin.shape)
        if tensors.keys() <= {"weight", "bias"}:
            change = Change(torch.zeros(0, inputs), torch.zeros(outputs, 0))
        else:
            change = self._factors(layer, outputs, inputs, self._follows_the_embeddings(self._model.target(parameter)))
        if self._options.uses_dora and len(change.a):
            change.scale = self._tensor(layer, "magnitude", outputs) / self._norms(parameter, change)
        elif "magnitude" in tensors:
            raise self._mismatch(f"has a lora_magnitude_vector for {layer.module}, but not use_dora")
        change.offset = self._offset(layer, parameter, change)
        return change

    def _factors(self, layer: _Layer, outputs: int, inputs: int, is_implied: bool = False) -> Change:
        name = layer.module
        if self._options.targets_parameter(f"{name}.weight"):
            name += ".weight"
        elif not is_implied and not self._options.targets_module(name):
            raise self._mismatch(f"has {layer.key}, which its config does not target")
        rank = self._options.rank(name)
        b = self._tensor(layer, "b", outputs, rank) * self._options.scale(name)
        return Change(self._tensor(layer, "a", rank, inputs), b)

    def _follows_the_embeddings(self, target: Target) -> bool:
        """PEFT can give a tied head the embeddings' adapter, though the config does not name the head."""
        embeddings = self._model.owners.get(Target("embedding", target.weight), ())
        return self._options.ties_the_head and any(map(self._options.targets_module, embeddings))

    def _norms(self, parameter: str, change: Change) -> Tensor:
        """DoRA divides each output by the length of its row of the adapted matrix."""
        weight = self._base(parameter)
        module = self._model.modules[parameter.rpartition(".")[0]]
        weight = weight.T if isinstance(module, Conv1D | nn.Embedding) else weight
        return torch.addmm(weight, change.b, change.a).norm(dim=1)

    def _offset(self, layer: _Layer, parameter: str, change: Change) -> Tensor | None:
        """The base's bias is inside y, so `scale` multiplies it too. This puts that right, and adds the adapter's."""
        outputs = len(change.b)
        scale = 1 if change.scale is None else change.scale
        bias_name = parameter.removesuffix("weight") + "bias"
        terms = []
        if bias_name in self._model.parameters and (change.scale is not None or "bias" in layer.tensors):
            old = self._base(bias_name)
            new = self._tensor(layer, "bias", outputs) if "bias" in layer.tensors else old
            terms.append(new - scale * old)
        elif "bias" in layer.tensors:
            raise self._mismatch(f"has {layer.module}.bias, which has no place")
        if self._options.has_lora_bias and len(change.a):
            terms.append(self._tensor(layer, "lora_bias", outputs) * self._options.scale(layer.module) * scale)
        elif "lora_bias" in layer.tensors:
            raise self._mismatch(f"has {layer.module}.lora_B.bias, but not lora_bias")
        return torch.stack(terms).sum(0) if terms else None

    def _fused_experts(self, layer: _Layer, parameter: str, shape: tuple[int, ...]) -> Change:
        """A is [experts * rank, inputs], and B is [outputs, rank * experts]."""
        experts, outputs, inputs = shape
        if others := layer.tensors.keys() - {"a", "b"}:
            raise self._refusal(f"a {min(others)} for {layer.module}", "which experts cannot have")
        name = f"{layer.module}.{parameter.rpartition('.')[2]}"
        rank = self._options.rank(name)
        # PEFT once took the stored axes as inputs and outputs, and still does where a module does not say.
        is_swapped = "a" in layer.tensors and layer.tensors["a"].shape[-1] == outputs != inputs
        if outputs == inputs and not hasattr(self._model.modules[parameter.rpartition(".")[0]], "is_transposed"):
            raise self._refusal(layer.key, "whose inputs cannot be told from its outputs")
        a = self._tensor(layer, "a", experts * rank, outputs if is_swapped else inputs).view(experts, rank, -1)
        b = self._tensor(layer, "b", inputs if is_swapped else outputs, rank * experts).view(-1, rank, experts)
        b = b.permute(2, 0, 1) * self._options.scale(name)
        return Change(b.mT, a.mT) if is_swapped else Change(a, b)

    def _add_separate_experts(
        self, changes: dict[Target, Change], parameter: str, names: KeyMap, layers: dict[tuple[str, int], _Layer]
    ) -> None:
        """Before transformers 5, each expert had modules of its own. Their layers are taken out of `layers`."""
        converter = names.converted[parameter][1]
        found = {pattern: keys for pattern, keys in converter.collected_tensors.items() if keys}
        own = {key: layers[key.removesuffix(".weight"), 0] for keys in found.values() for key in keys}
        first = next(iter(own.values()))
        steps = [type(operation).__name__ for operation in converter.operations]
        if steps not in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]):
            raise self._refusal(first.key, "whose weight transformers has rearranged")
        experts, outputs, inputs = self._place(first, parameter)[1].shape
        width = outputs // len(converter.source_patterns)
        parts = []
        for pattern, keys in found.items():
            if len(keys) != experts or any(own[key].tensors.keys() != {"a", "b"} for key in keys):
                raise self._refusal(own[keys[0]].key, "but not just an A and a B for each of the experts")
            factors = [self._factors(own[key], width, inputs) for key in keys]
            # The gate and the up projection keep ranks of their own, which are zero in each other's rows.
            before = converter.source_patterns.index(pattern) * width
            b = nn.functional.pad(torch.stack([each.b for each in factors]), (0, 0, before, outputs - width - before))
            parts.append(Change(torch.stack([each.a for each in factors]), b))
        joined = Change(torch.cat([part.a for part in parts], 1), torch.cat([part.b for part in parts], 2))
        self._add(changes, first, parameter, joined)
        for layer in own.values():
            del layers[layer.module, 0]

    def _add(self, changes: dict[Target, Change], layer: _Layer, parameter: str, change: Change) -> None:
        site, _ = self._place(layer, parameter)
        if (rank := change.a.shape[-2]) > site.max_rank:
            setting = "max_expert_lora_rank" if site.kind == "experts" else "max_lora_rank"
            raise UnsupportedModelError(
                f"The adapter {self._name} has the rank {rank} in {layer.module}, but there is room for "
                f"{site.max_rank}. Set {setting} to {rank} or more."
            )
        if site.affine is None and not (change.scale is None and change.offset is None):
            raise self._refusal(f"DoRA or a bias in {layer.module}", "which a router cannot have")
        change.a = change.a.to(self._model.source.dtype)
        change.b = change.b.to(self._model.source.dtype)
        if not all(tensor.isfinite().all() for tensor in vars(change).values() if tensor is not None):
            raise CheckpointError(f"The adapter {self._name} has NaN or infinity in {layer.module}. Train it again.")
        changes[self._model.target(parameter)] = change

    def _place(self, layer: _Layer, parameter: str) -> tuple[Site, Origin]:
        target = self._model.target(parameter)
        if len(self._model.owners.get(target, ())) > 1:
            raise self._refusal(layer.key, "whose weight other layers share")
        if target in self._model.places:
            return self._model.places[target]
        if target.kind == "experts" and not any(kind == "experts" for kind, _ in self._model.places):
            raise self._refusal(layer.key, "but the experts have no room for adapters", "Set max_expert_lora_rank.")
        remedy = f"{MERGE_IT} Or see docs/fine-tunes.md for a router, and for latent attention."
        raise self._refusal(layer.key, "whose weight does not run as a linear layer of its own here", remedy)

    def _check_complete(self, changes: dict[Target, Change]) -> None:
        if not changes:
            raise self._mismatch("has no weights")
        for target in sorted(self._model.places.keys() - changes.keys()):
            is_targeted = any(map(self._options.targets_module, self._model.owners.get(target, ())))
            if is_targeted or self._follows_the_embeddings(target) or self._options.targets_parameter(target.weight):
                raise self._mismatch(f"lacks lora_A and lora_B for {target.weight}")

    def _tensor(self, layer: _Layer, role: str, *shape: int) -> Tensor:
        name = next(name for name, its_role in _ROLES.items() if its_role == role)
        if role not in layer.tensors:
            raise self._mismatch(f"lacks {layer.module}.{name}")
        if (tensor := layer.tensors[role]).shape != shape:
            raise self._mismatch(f"has {layer.module}.{name} of {list(tensor.shape)}, where {list(shape)} fits")
        return tensor

    def _is_the_bases(self, parameter: str, saved: Tensor) -> bool:
        dtype = self._model.source.dtype
        base = self._base(parameter)
        return base.shape == saved.shape and torch.equal(base.to(dtype), saved.to(dtype))

    def _base(self, parameter: str) -> Tensor:
        self._reads_base = True
        return self._read_base(parameter).float()

    @cached_property
    def _read_base(self) -> Callable[[str], Tensor]:
        source = self._model.source
        return source.with_files(source.files, torch.device("cpu")).weights([])

    def _refusal(self, what: str, why: str, remedy: str = MERGE_IT) -> UnsupportedModelError:
        return UnsupportedModelError(f"The adapter {self._name} has {what}, {why}. {remedy}")

    def _mismatch(self, fault: str) -> CheckpointError:
        remedy = f"Check that it was trained on {self._model.source.files.name}, and that its config belongs to it."
        return CheckpointError(f"The adapter {self._name} {fault}. {remedy}")
