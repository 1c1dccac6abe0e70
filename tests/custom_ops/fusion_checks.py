"""What the tests of the fused ops share."""

from concurrent.futures import Future
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.launch.library import cuda_paths, references

HALVES = pytest.mark.parametrize("dtype", kernel.HALF_DTYPES, ids=["bf16", "fp16"])
CAPABILITIES = pytest.mark.parametrize("capability", [80, 90])
NORM_FORMS = ["rms", "sandwich", "norm_then_add", "layer"]


def random(*shape, dtype=torch.float32, device="cpu", scale=1.0):
    return (scale * torch.randn(shape, device=device)).to(dtype)


def strided(rows, width, **options):
    """Like one part of a merged projection."""
    return random(1, rows, width + 24, **options)[..., 8 : 8 + width]


def norm_arguments(form, rows, width, **options):
    """What follows `x` in a call of add_norm."""
    residual, (weight, bias) = strided(rows, width, **options).add_(0.5), random(2, width, **options)
    return {
        "none": (None, None, None, None, 0.0, False),
        "first": (None, None, weight, None, 1e-2, False),
        "rms": (residual, None, weight, None, 1e-2, False),
        "sandwich": (residual, bias.float(), weight.float(), None, 1e-2, False),
        "norm_then_add": (residual, weight.float(), None, None, 1e-2, False),
        "layer": (residual, None, weight, bias, 1e-2, True),
    }[form]


def in_float32(target, *args):
    return references[target](
        *(a.float() if isinstance(a, torch.Tensor) and a.is_floating_point() else a for a in args)
    )


def assert_rounded(result, exact, roundings=1):
    """Each row is as close to `exact` as storing it in the result's dtype so many times allows."""
    assert result.shape == exact.shape
    error = (result.float() - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert error.max() <= roundings * torch.finfo(result.dtype).eps / 2


def assert_overlap_changes_nothing(chain):
    """`chain` calls its argument between launches. In a graph they overlap, and must give the same bits."""
    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    graph.replay()
    assert torch.equal(result, expected)


@contextmanager
def launching(*names):
    before = kernel.launches.copy()
    yield
    assert sorted((kernel.launches - before).elements()) == sorted(names)


@contextmanager
def compiling(capability):
    """Gives a function that takes an op's CUDA path on meta tensors, and returns all variants needed so far."""
    start_compiling, variants = kernel._start_compiling, dict[kernel.Kernel, Future]()

    def take(target, *args, **keywords):
        cuda_paths[target](*args, **keywords)
        assert all(cubin.result() for cubin in variants.values())
        return set(variants)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(kernel, "_describe", lambda index: kernel.Gpu(capability, 108, 163 * 1024))
        patch.setattr(kernel, "_start_compiling", lambda k, arch: variants.setdefault(k, start_compiling(k, arch)))
        yield take


@contextmanager
def device_work():
    """Pretends to be an H100. Gives a list of what would run on it: our kernels' names, and torch's ops."""
    work = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, target, types, args=(), kwargs=None):
            if not target.is_view and "empty" not in target.name():
                work.append(target.name())
            return target(*args, **kwargs or {})

    with compiling(90), pytest.MonkeyPatch.context() as patch, Recorder():
        patch.setattr(kernel.Kernel, "launch", lambda self, *args, shared=0: work.append(self.name))
        yield work
