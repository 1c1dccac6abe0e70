"""Read new weights by the names that the graph has for them, and check all of them before any is used."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from autodeploy.configs.schema import Config
from autodeploy.custom_ops.host_table import host_table
from autodeploy.custom_ops.take import Take, cut
from autodeploy.engine.live.transport import TENSORS_FILE, NewWeights
from autodeploy.errors import CheckpointError
from autodeploy.model.adapters.merged_files import open_model
from autodeploy.model.files import ModelFiles
from autodeploy.model.load import host_table_slabs
from autodeploy.model.model_config import read_config
from autodeploy.model.source import Source
from autodeploy.transforms.program import Program

Read = Callable[..., Tensor]

# A trainer may change these keys of a config, and no logit depends on them.
_BOOKKEEPING = ("_name_or_path", "transformers_version", "dtype", "use_cache", "architectures", "_token_id", "dropout")


class WeightReaders:
    def __init__(self, source: Source, program: Program, config: Config) -> None:
        self._source = source
        self._config = config
        self._model_config = source.config_as_read
        self._for_gpu = program.device.type == "cuda"
        self._names = [str(node.target) for node in program.graph.find_nodes(op="get_attr")]
        self._host_tables = {str(node.all_input_nodes[0].target): node for node in program.calls(host_table)}
        self._expected: dict[str, Tensor] = source.skeleton.state_dict(keep_vars=True)
        parameters = dict(source.skeleton.named_parameters(remove_duplicate=False))
        self._parameters = [name for name in self._names if name in parameters]
        # `named_parameters()` leaves out stored buffers, such as a router's bias, which then keep their values.
        buffers = [name for name in self._names if name in self._expected and name not in parameters]
        read = source.with_files(source.files, torch.device("cpu")).weights([]) if buffers else None
        self._buffers = {name: read(name) for name in buffers if read}

    def open(self, weights: NewWeights, device: torch.device) -> Read:
        """A function like that of `Source.weights`. It has checked the names, and of tensors the shapes."""
        weights = _unpacked(weights)
        return self._from_files(weights, device) if isinstance(weights, str) else self._from_tensors(weights, device)

    def tower(self, weights: NewWeights, device: torch.device) -> Callable[[str], Tensor | None] | None:
        """The same for a vision tower, after `open`. Tensors that leave it out keep it as it is, as if frozen."""
        vision = self._source.vision
        if vision is None or vision.missing_weights:
            return None
        weights = _unpacked(weights)
        if isinstance(weights, str):
            return vision.weights(device, self._files(weights))
        given = weights
        return lambda name: given[name].to(device, self._expected[name].dtype, copy=True) if name in given else None

    def check(self, read: Read) -> None:
        """Reads every weight once, which tries its shape and format too."""
        names = []
        extremes = []
        for name in self._names:
            table = self._host_tables.get(name)
            for tensor in host_table_slabs(table, read) if table else [read(name)]:
                if name in self._expected and tensor.is_floating_point() and tensor.numel():
                    names.append(name)
                    extremes.append(torch.stack(tensor.aminmax()).isfinite().all())
        for name, is_finite in zip(names, torch.stack(extremes).tolist() if names else [], strict=True):
            if not is_finite:
                raise CheckpointError(f"The new {name} has NaN or infinity. The old weights are still in use.")

    def remember(self, read: Read) -> None:
        self._buffers = {name: read(name).to("cpu", copy=True) for name in self._buffers}

    def _files(self, name: str) -> ModelFiles:
        """The deployment's revision is that of its first weights, so it does not apply."""
        return open_model(name, self._config.model_copy(update={"revision": None}), self._for_gpu)

    def _from_files(self, name: str, device: torch.device) -> Read:
        config = self._config
        files = self._files(name)
        theirs = read_config(files, config.model_kwargs, config.trust_remote_code).to_dict()
        if key := _first_difference(self._model_config, theirs):
            raise CheckpointError(f"The config of {name} has another {key}, so it is another model. Start it anew.")
        return self._source.with_files(files, device, has_weights=True).weights(self._names)

    def _from_tensors(self, given: dict[str, Tensor], device: torch.device) -> Read:
        if self._source.quantized.packed:
            raise CheckpointError("This checkpoint is quantised, so its new weights must be a folder in that format.")
        tensors = self._with_tied_names(given)
        if missing := [name for name in self._parameters if name not in tensors]:
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise CheckpointError(f"The new weights lack {missing[0]}{more}. Give all of the model's parameters.")
        tensors = self._buffers | tensors
        built = self._source.built_tensors()

        def read(name: str, part: Take | None = None) -> Tensor:
            if name in tensors:
                return cut(tensors[name], part).to(device, self._expected[name].dtype).contiguous()
            return cut(built[name].detach(), part).to(device)

        return read

    def _with_tied_names(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        names_of = defaultdict(list)
        for name, expected in self._expected.items():
            names_of[expected].append(name)
        tensors: dict[str, Tensor] = {}
        for name, tensor in given.items():
            if name not in self._expected:
                example = self._parameters[0]
                raise CheckpointError(f"The model has no weight {name}. Its names are transformers', as in {example}.")
            expected = self._expected[name]
            if tensor.shape != expected.shape or tensor.is_floating_point() != expected.is_floating_point():
                found, wanted = (f"{list(each.shape)} of {each.dtype}" for each in (tensor, expected))
                raise CheckpointError(f"The new {name} is {found}, but the model's is {wanted}.")
            if name in tensors and not torch.equal(tensors[name], tensor):
                raise CheckpointError(f"The model ties {' to '.join(names_of[expected])}, but the new ones differ.")
            tensors |= dict.fromkeys(names_of[expected], tensor)
        return tensors


def _unpacked(weights: NewWeights) -> NewWeights:
    """Tensors reach another process as a folder with one file, which is read back here."""
    if isinstance(weights, str) and (file := Path(weights, TENSORS_FILE)).is_file():
        return load_file(file)
    return weights


def _first_difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """Only keys that both have count, since each version of transformers writes keys of its own."""
    for key in sorted(ours.keys() & theirs.keys() | {"quantization_config"}, key=str):
        first = ours.get(key)
        second = theirs.get(key)
        if isinstance(first, dict) and isinstance(second, dict):
            if inner := _first_difference(first, second):
                return f"{key}.{inner}"
        elif first != second and not str(key).endswith(_BOOKKEEPING):
            return key
    return None
