"""Compile our CUDA sources with NVRTC, through the disk cache. This needs neither nvcc nor a GPU."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from autodeploy.core import disk_cache
from autodeploy.errors import AutoDeployError

SOURCES = Path(__file__).parents[1]  # Sources include headers by their path from here.


def compile_cubin(source: str, arch: str, defines: dict[str, int], text: str | None = None) -> bytes:
    """Machine code for the file named `source` on `arch`, such as sm_80 or sm_90a. `text` stands in for the file."""
    if text is None:
        [file] = SOURCES.rglob(source)
        text = file.read_text("utf-8")
    headers = {path.relative_to(SOURCES).as_posix(): path.read_text("utf-8") for path in sorted(SOURCES.rglob("*.cuh"))}
    options = [f"--gpu-architecture={arch}", "--std=c++17", *(f"-D{k}={int(v)}" for k, v in sorted(defines.items()))]
    key = json.dumps([text, headers, options, _nvrtc().nvrtcVersion()[1:]])
    return disk_cache.cached("kernels", key, lambda: _compile(source, text, headers, options))


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise AutoDeployError(
            f"NVRTC cannot be loaded ({error}). Install a CUDA build of torch and the cuda-bindings that matches it."
        ) from error
    return nvrtc


def _compile(name: str, text: str, headers: dict[str, str], options: list[str]) -> bytes:
    nvrtc = _nvrtc()
    bodies, names = [body.encode() for body in headers.values()], [header.encode() for header in headers]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), name.encode(), len(headers), bodies, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            messages = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, messages)
            raise RuntimeError(f"{name} does not compile with {' '.join(options)}:\n{messages.decode()}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
