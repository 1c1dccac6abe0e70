"""What a format of quantised weights must say for itself. config.py chooses one for each module."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from autodeploy.custom_ops.quantized.scheme import Parts, Scheme
from autodeploy.errors import CheckpointError

FLOATS = torch.float32, torch.bfloat16, torch.float16
REMEDY = "Check that config.json belongs to these weights, or download both again."

Activations = Literal["fp8", "static fp8", "fp4"]


@dataclass(frozen=True)
class Tensors:
    """The tensors that a checkpoint stores for one weight, by their roles in its format."""

    keys: Mapping[str, str]
    load: Callable[[str], Tensor]
    format_name: str

    def __contains__(self, role: str) -> bool:
        return role in self.keys

    def get(self, role: str, dtypes: Collection[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        """It must have one of the dtypes, and one of the shapes if any are given."""
        tensor = self.load(self.keys[role])
        if tensor.dtype not in dtypes:
            raise self.fault(role, f"is {tensor.dtype}, where {self.format_name} has {next(iter(dtypes))}")
        if shapes and tensor.shape not in map(tuple, shapes):
            raise self.fault(role, f"is {list(tensor.shape)}, where {self.format_name} needs {list(shapes[0])}")
        return tensor

    def matrix(self, role: str, dtypes: Collection[torch.dtype], axes: Collection[int] = (2, 3)) -> Tensor:
        tensor = self.get(role, dtypes)
        if tensor.ndim not in axes:
            raise self.fault(role, f"is {list(tensor.shape)}, which is not a matrix of {self.format_name}")
        return tensor

    def scales(self, role: str, dtypes: Collection[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        """In float32. A byte is the exponent of a power of two."""
        stored = self.get(role, dtypes, *shapes)
        scales = (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()
        if not scales.isfinite().all():
            raise self.fault(role, "holds a scale that is not finite")
        return scales

    def fault(self, role: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.keys[role]} {problem}. {REMEDY}")


@dataclass(frozen=True, kw_only=True)
class WeightFormat(ABC):
    """A way to store a matrix. Reading one only repacks it: every format ends as the `Parts` of some `Scheme`.

    So its weights need no tolerance. `activations` is the only rounding that a format permits, and `check` and the
    self-test allow for that in just the layers that do it.
    """

    activations: Activations | None = None  # The checkpoint was made for activations rounded to this.

    # The stored matrix has a row for each output even where the model's own has a column, as GPT-2's has.
    outputs_first: ClassVar[bool] = False

    @property
    @abstractmethod
    def name(self) -> str:
        """What messages call it."""

    @abstractmethod
    def required(self) -> dict[str, str]:
        """Each role's key, in terms of the `weight`'s own key and its `module`. A | separates other spellings."""

    def optional(self) -> dict[str, str]:
        """Likewise, for the tensors that may be missing."""
        return {}

    @abstractmethod
    def scheme(self, outputs: int, inputs: int) -> Scheme:
        """That of a matrix of these sizes."""

    @abstractmethod
    def unpack(self, tensors: Tensors) -> tuple[Parts, Scheme]:
        """Read and check a matrix's tensors. Its sizes come from them."""
