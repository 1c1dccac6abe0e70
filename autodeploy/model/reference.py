"""The plain transformers model that `check` compares a deployment with. It shares none of our loading."""

from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from autodeploy.model.calling import is_own_code
from autodeploy.model.files import ModelFiles
from autodeploy.model.formats.reference import expanded_model


class Reference:
    """`skeleton` only tells which class to build, and what its tensors are called."""

    def __init__(self, skeleton: PreTrainedModel, auto_class: Any, config: PreTrainedConfig, options: dict[str, Any]):
        self._skeleton = skeleton
        self._auto_class = auto_class
        self._config = config
        # A user's model may know no eager attention, so it runs as its author ran it.
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        self._options = options if is_own_code(skeleton) else options | eager

    def from_quantized(self, files: ModelFiles) -> PreTrainedModel:
        """transformers would need further libraries, so it is expanded first, by code that deployments do not use."""
        return expanded_model(self._auto_class, self._config, files, self._options)

    def from_files(self, files: ModelFiles, unwrap: Callable[[str], str] | None) -> PreTrainedModel:
        """`unwrap` takes off a prefix that transformers does not know."""
        if not unwrap and not is_own_code(self._skeleton):
            return self._auto_class.from_pretrained(files.folder, config=self._config, **self._options)
        stored = {key: tensor for path in files.weights() for key, tensor in load_file(path).items()}
        stored = {unwrap(key) if unwrap else key: tensor for key, tensor in stored.items()}
        parameters = dict(self._skeleton.named_parameters(remove_duplicate=False))
        if {parameters[key] for key in stored if key in parameters} != set(parameters.values()):
            return type(self._skeleton).from_pretrained(None, config=self._config, state_dict=stored, **self._options)
        # from_pretrained would leave a user's own buffers, such as rope's tables, uninitialised.
        model = self._build(torch.device("cpu"))
        model.load_state_dict(stored, strict=False)
        return model

    def from_weights(self, read: Callable[[str], Tensor], device: torch.device) -> PreTrainedModel:
        """For random weights, which are in no file."""
        model = self._build(device)
        saved = model.state_dict()
        buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in saved]
        for name, tensor in (*model.named_parameters(), *buffers):
            tensor.copy_(read(name))
        return model

    def _build(self, device: torch.device) -> PreTrainedModel:
        with device:
            return self._auto_class.from_config(self._config, **self._options).eval().requires_grad_(False)
