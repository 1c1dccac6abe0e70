"""Load and launch our CUDA kernels on torch's current stream."""

import ctypes
import logging
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from autodeploy.custom_ops.launch import compiles
from autodeploy.custom_ops.launch.nvrtc import compile_cubin

HALF_DTYPES = (torch.bfloat16, torch.float16)
NOT_NVIDIA = 0  # stands for the capability of another maker's card

log = logging.getLogger("autodeploy")
launches: Counter[str] = Counter()  # by kernel name, which lets a test see that a CUDA path ran
_compilers = ThreadPoolExecutor(thread_name_prefix="nvrtc")  # NVRTC releases the GIL


@dataclass(frozen=True)
class Gpu:
    """The properties of a device that choose a kernel and its launch shape."""

    capability: int  # 90 for an H100
    multiprocessors: int
    shared_memory: int  # the most that one block can have

    @property
    def arch(self) -> str:
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"


_planned_gpu: ContextVar[Gpu | None] = ContextVar("planned_gpu", default=None)
_recorded_launches: ContextVar[list[str] | None] = ContextVar("recorded_launches", default=None)


def current_gpu() -> Gpu:
    """The one that is planned for, or else torch's current device."""
    return _planned_gpu.get() or _describe(torch.cuda.current_device())


def target_gpu(device: torch.device) -> Gpu | None:
    """The GPU that work on `device` is meant for. A card that is not here is planned on the CPU."""
    return current_gpu() if device.type == "cuda" else _planned_gpu.get()


@contextmanager
def planning_for(gpu: Gpu | None) -> Iterator[None]:
    """In this thread, make every choice as on `gpu`, which need not be here."""
    token = _planned_gpu.set(gpu)
    try:
        yield
    finally:
        _planned_gpu.reset(token)


@contextmanager
def recording_launches() -> Iterator[list[str]]:
    """In this thread, a launch only adds its kernel's name to the list. Nothing is compiled."""
    names: list[str] = []
    token = _recorded_launches.set(names)
    try:
        yield names
    finally:
        _recorded_launches.reset(token)


@cache
def _describe(index: int) -> Gpu:
    found: Any = torch.cuda.get_device_properties(index)  # torch's stubs leave out the opt-in size
    if torch.version.hip:  # Its numbers are not compute capabilities: gfx942 would pass for a Hopper.
        log.warning("The kernels need an NVIDIA GPU. With this ROCm build of torch, every op takes its torch path.")
        return Gpu(NOT_NVIDIA, found.multi_processor_count, 0)
    return Gpu(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)


@dataclass(frozen=True)
class Kernel:
    """The function `name` of `name`.cu, specialised by preprocessor definitions."""

    name: str
    defines: tuple[tuple[str, int], ...]
    source: str | None = None  # of a generated kernel, which has no file

    def start_compiling(self) -> None:
        if _recorded_launches.get() is None:
            _start_compiling(self, current_gpu().arch)

    def launch(self, grid: tuple[int, ...], threads: int, *args: Any, shared: int = 0) -> None:
        """Pass tensors and None as pointers, Python numbers as int or float, and ctypes values as they are.

        On Hopper and newer a launch may overlap the kernel before it, so every kernel must call
        wait_for_inputs() (common.cuh). With meta tensors this only starts the compilation.
        """
        if (recorded := _recorded_launches.get()) is not None:
            recorded.append(self.name)
            return
        gpu = current_gpu()
        cubin = _start_compiling(self, gpu.arch)
        if any(isinstance(arg, torch.Tensor) and arg.is_meta for arg in args):
            return
        from cuda.bindings import driver

        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimX = threads
        config.blockDimY = 1
        config.blockDimZ = 1
        config.sharedMemBytes = shared
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        if gpu.capability >= 90:
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs = [overlap]
            config.numAttrs = 1
        values = [_to_c(arg) for arg in args]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        function = _load(self.name, cubin, torch.cuda.current_device())
        checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))
        launches[self.name] += 1


def kernel(name: str, **defines: int) -> Kernel:
    return Kernel(name, tuple(defines.items()))


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns its status first."""
    status, *values = result
    if int(status):
        raise RuntimeError(f"A CUDA driver call failed with {status.name}")
    return values[0] if values else None


@cache
def _start_compiling(wanted: Kernel, arch: str) -> Future[bytes]:
    compiles.record("nvrtc")  # also when the disk cache has it: on another machine it would not
    return _compilers.submit(compile_cubin, f"{wanted.name}.cu", arch, dict(wanted.defines), wanted.source)


@cache
def _load(name: str, cubin: Future[bytes], device: int) -> Any:
    from cuda.bindings import driver

    checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))
    function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin.result())), name.encode()))
    attributes = driver.CUfunction_attribute
    static = checked(driver.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
    limit = _describe(device).shared_memory - static
    checked(driver.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, limit))
    return function


def _to_c(arg: Any) -> Any:
    if arg is None:
        return ctypes.c_void_p()
    if isinstance(arg, torch.Tensor):
        return ctypes.c_void_p(arg.data_ptr())
    if isinstance(arg, int):
        return ctypes.c_int(arg)
    return ctypes.c_float(arg) if isinstance(arg, float) else arg
