"""How an encoder's hidden states become the result that its checkpoint is for."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from autodeploy.errors import UnsupportedModelError


@dataclass(frozen=True)
class Readout:
    pooling: str
    head: Callable[[Tensor], Tensor]  # from pooled rows to results
    normalize: bool = False
    max_len: int | None = None
    prefix: str = ""  # goes before every text
    lower_case: bool = False
    dimensions: int | None = None  # how many of an embedding's values are kept
    gives_scores: bool = False  # whether sentence-transformers' modules make a reranker of an embedding model


def activation(path: str) -> nn.Module:
    """The torch module that a sentence-transformers file names. Nothing else is imported."""
    found = getattr(nn, path.rpartition(".")[2], None) if path.startswith("torch.nn.") else None
    if not isinstance(found, type):
        raise UnsupportedModelError(f"The activation {path} is not one of torch.nn's, so it cannot be loaded.")
    return found()
