"""Where a head's weights come from: its checkpoint, or the target for an embedding or lm_head that it shares."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.fx import Graph
from transformers import PreTrainedModel

from autodeploy.configs.schema import Config
from autodeploy.errors import CheckpointError
from autodeploy.model.checkpoint import Checkpoint, RandomWeights
from autodeploy.model.files import ModelFiles
from autodeploy.model.formats.config import read_quantization
from autodeploy.model.source import Source
from autodeploy.speculation.heads import Head


class HeadWeights:
    def __init__(self, head: Head, files: ModelFiles, target: Source, config: Config) -> None:
        self._head = head
        self._files = files
        self._target = target
        self._is_random = config.load_format == "dummy"
        self._quantization = read_quantization(files, {})
        self._constants: dict[str, Tensor] = {}
        self.borrowed: dict[str, str] = {}  # It gives the target's name for each weight that may be the target's.
        for find in (lambda model: model.get_input_embeddings(), lambda model: model.get_output_embeddings()):
            own = find(head.model).weight
            theirs = find(target.skeleton).weight
            if own.shape == theirs.shape:
                self.borrowed[_name(head.model, own)] = _name(target.skeleton, theirs)

    def add_constants(self, graph: Graph, part: str, constants: dict[str, Tensor]) -> None:
        """Take the tensors that only one part's graph holds. They get the part's name, since each numbers its own."""
        for node in graph.find_nodes(op="get_attr"):
            if node.target in constants:
                self._constants[f"{part}.{node.target}"] = constants[str(node.target)]
                node.target = f"{part}.{node.target}"

    def reader(self, target_weights: Mapping[str, Tensor]) -> Callable[..., Tensor]:
        model = self._head.model
        device = self._target.device
        store = RandomWeights(model, device, {}) if self._is_random else self._checkpoint()
        built = {**self._constants, **dict(model.named_buffers(remove_duplicate=False))}
        built |= dict(model.named_parameters())

        def read(name: str) -> Tensor:
            if name not in self.borrowed:
                stored = store.read(name)
                return built[name].detach().to(device) if stored is None else stored
            own = None if self._is_random else store.read(name)
            theirs = target_weights.get(self.borrowed[name])
            if own is not None:
                return theirs if theirs is not None and torch.equal(own, theirs) else own
            return self._target.weights([])(self.borrowed[name]) if theirs is None else theirs

        return read

    def _checkpoint(self) -> Checkpoint:
        model = self._head.model
        paths = self._files.weights()
        checkpoint = Checkpoint(model, paths, self._target.device, self._quantization, rename=self._head.rename)
        checkpoint.require([name for name, _ in model.named_parameters() if name not in self.borrowed])
        if hasattr(model, "d2t") and checkpoint.read("d2t") is None:
            raise CheckpointError(
                f"The drafter {self._files.name} lacks d2t, which maps its vocabulary to the model's."
            )
        if unknown := checkpoint.unknown():
            raise CheckpointError(
                f"The drafter in {self._files.name} has the tensor {unknown[0]}, for which its method has no place. "
                "It may be a newer variant; choose another drafter."
            )
        return checkpoint


def _name(model: PreTrainedModel, weight: nn.Parameter) -> str:
    return next(name for name, parameter in model.named_parameters() if parameter is weight)
