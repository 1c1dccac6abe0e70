"""Run transformers' own multimodal forward pass as far as the decoder's door, and take what arrives there."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from autodeploy.model.vision.needs import NoImagesError
from autodeploy.model.vision.pictures import Picture, Shifts
from autodeploy.model.vision.shortcuts import NotPackedError, Shortcuts

Arrival = dict[str, Any]  # These are the decoder's keywords.

DEEPSTACK = "deepstack_visual_embeds"
DEEPSTACK_MASK = "visual_pos_masks"

# cuDNN's attention is left out, since it compiles for each new shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Arrived(Exception):
    def __init__(self, arrival: Arrival) -> None:
        self.arrival = arrival


class Door:
    """`model` is a skeleton of its own. Its decoder is never loaded, and embeds every token as NaN.

    So a row that arrives as NaN is a text token's, which the graph embeds, and any other row is the tower's.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.decoder = model.get_decoder()
        self.device = torch.device("cpu")
        if self.decoder is model:
            raise NoImagesError("its decoder is not a module of its own")
        self.keywords = list(inspect.signature(self.decoder.forward).parameters)
        self.decoder.forward = self._stop
        self._blank(dict(self.decoder.named_parameters(prefix=name_of(self.decoder, model))))
        for module in (*self.decoder.modules(), model.get_input_embeddings()):
            if isinstance(module, nn.Embedding):
                module.forward = partial(_embed_as_nan, module)  # type: ignore[method-assign]
        with suppress(ValueError):  # A tower that has only eager attention keeps it.
            model.set_attn_implementation("sdpa")
        self._shortcuts = Shortcuts(set(model.modules()) - set(self.decoder.modules()))

    def load(self, names: Collection[str], read: Callable[[str], Tensor | None], device: torch.device) -> None:
        """Put the tower's weights on the device. `read` gives None for one that the model makes itself."""
        self.device = device
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        self._blank({name: tensor for name, tensor in parameters.items() if name not in names})
        for name, own in (*parameters.items(), *self.model.named_buffers(remove_duplicate=False)):
            if name in names or name not in parameters:
                stored = read(name) if name in names else None
                self._put(name, (own if stored is None else stored).to(device))

    @torch.inference_mode()
    def arrival(self, inputs: Mapping[str, Any]) -> Arrival:
        on_device = {name: item.to(self.device) if isinstance(item, Tensor) else item for name, item in inputs.items()}
        try:
            with sdpa_kernel(_ATTENTION_BACKENDS):
                self.model(**on_device, use_cache=False)
        except _Arrived as arrived:
            return arrived.arrival
        except NotPackedError:  # The probe's pictures, or the self-test's, are the first to show this.
            self._shortcuts.unpack_attention()
            return self.arrival(inputs)
        raise NoImagesError("its forward pass goes around its decoder")

    def _stop(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _Arrived(dict(zip(self.keywords, args, strict=False)) | kwargs)

    def _blank(self, parameters: Mapping[str, Tensor]) -> None:
        """A weight that is not loaded is NaN, so that no result can rest on it unnoticed."""
        for name, parameter in parameters.items():
            if parameter.is_floating_point():
                nan = torch.full((), torch.nan, dtype=parameter.dtype, device=self.device)
                self._put(name, nan.expand(parameter.shape))

    def _put(self, name: str, tensor: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        module = self.model.get_submodule(owner)
        is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
        setattr(module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def name_of(wanted: nn.Module, model: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is wanted)


def shifts_of(arrival: Arrival, picture: Picture) -> Shifts:
    """How far rope's positions are from the tokens' places, within the picture and after it."""
    positions = arrival["position_ids"][:, 0].T.cpu().numpy()
    shifts = positions - np.arange(len(positions))[:, None]
    own = shifts[picture.first : picture.first + len(picture.tokens)]
    return np.concatenate([own, shifts[-1:]]).astype(np.int32)


def _embed_as_nan(table: nn.Embedding, tokens: Tensor) -> Tensor:
    return tokens.new_full((*tokens.shape, table.embedding_dim), torch.nan, dtype=table.weight.dtype)
