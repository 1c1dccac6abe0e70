"""What a caller may give as new weights, and how tensors reach another process. Importing this needs no torch."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from reprlib import repr as brief
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from autodeploy.core import disk_cache
from autodeploy.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor

GivenWeights = str | os.PathLike[str] | Iterable[tuple[str, "Tensor"]] | Mapping[str, "Tensor"]
NewWeights = str | dict[str, "Tensor"]  # The text is a folder or a hub id.

TENSORS_FILE = "named-tensors.safetensors"  # Its keys are the model's own names, and not a checkpoint's.


def as_new_weights(given: GivenWeights) -> NewWeights:
    if isinstance(given, str | os.PathLike):
        name = os.fspath(given)
        return os.path.abspath(name) if os.path.isdir(name) else name
    import torch

    if not isinstance(given, Iterable):
        raise CheckpointError(f"New weights are a folder, or pairs of a name and a tensor, not {brief(given)}.")
    tensors = {}
    for pair in given.items() if isinstance(given, Mapping) else given:
        match pair:
            case (str(name), torch.Tensor() as tensor) if name not in tensors:
                tensors[name] = tensor.detach()
            case _:
                raise CheckpointError(f"New weights are pairs of a name and a tensor, each once, not {brief(pair)}.")
    return tensors


@contextmanager
def on_disk(weights: NewWeights) -> Iterator[str]:
    """A folder that another process can read."""
    if isinstance(weights, str):
        yield weights
        return
    from safetensors.torch import save_file

    disk_cache.folder().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=disk_cache.folder()) as folder:
        # They are copies, since the file cannot hold tensors that share memory.
        copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in weights.items()}
        save_file(copies, Path(folder, TENSORS_FILE))
        del copies
        yield folder
