"""Load and launch our CUDA kernels on torch's current stream."""

import ctypes
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from autodeploy.custom_ops.launch import compiles
from autodeploy.custom_ops.launch.nvrtc import compile_cubin

HALF_DTYPES = (torch.bfloat16, torch.float16)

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


def current_gpu() -> Gpu:
    return _describe(torch.cuda.current_device())


@cache
def _describe(index: int) -> Gpu:
    found: Any = torch.cuda.get_device_properties(index)  # torch's stubs leave out the opt-in size
    return Gpu(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)


@dataclass(frozen=True)
class Kernel:
    """The function `name` of `name`.cu, specialised by preprocessor definitions."""

    name: str
    defines: tuple[tuple[str, int], ...]

    def start_compiling(self) -> None:
        _start_compiling(self, current_gpu().arch)

    def launch(self, grid: tuple[int, ...], threads: int, *args: Any, shared: int = 0) -> None:
        """Pass tensors and None as pointers, Python numbers as int or float, and ctypes values as they are.

        On Hopper and newer a launch may overlap the kernel before it, so every kernel must call
        wait_for_inputs() (common.cuh). With meta tensors this only starts the compilation.
        """
        gpu = current_gpu()
        cubin = _start_compiling(self, gpu.arch)
        if any(isinstance(arg, torch.Tensor) and arg.is_meta for arg in args):
            return
        from cuda.bindings import driver

        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        if gpu.capability >= 90:
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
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
    return _compilers.submit(compile_cubin, f"{wanted.name}.cu", arch, dict(wanted.defines))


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
