"""Take, on the GPU that is here, the paths that another card would take."""

from contextlib import contextmanager
from dataclasses import astuple, dataclass
from unittest.mock import patch

from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.launch.gpus import CARDS


@dataclass(frozen=True)
class _StandIn(kernel.Gpu):
    target: str

    @property
    def arch(self):
        return self.target


@contextmanager
def pretending(gpu):
    """A kernel is given its limit of shared memory as it is loaded, so each side loads its own."""
    kernel._load.cache_clear()
    with patch.object(kernel, "_describe", lambda index: gpu):
        yield
    kernel._load.cache_clear()


def as_on(card):
    """Every choice and limit is that card's. An older card's kernels are also compiled as for it, to PTX."""
    here = kernel.current_gpu()
    other = CARDS[card].gpu
    target = f"compute_{other.capability}" if other.capability < here.capability else here.arch
    return pretending(_StandIn(*astuple(other), target))
