"""Compile our CUDA sources with NVRTC, through the disk cache. This needs neither nvcc nor a GPU."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from autodeploy.core import disk_cache
from autodeploy.errors import AutoDeployError

SOURCES = Path(__file__).parents[1]  # Sources include headers by their path from here.
_JETSONS = 53, 62, 72, 87, 88, 101, 110


class Release(NamedTuple):
    """What one version of NVRTC can do. It is the one that came with torch's build."""

    version: tuple[int, ...]
    capabilities: Sequence[int]

    def target(self, arch: str) -> str:
        """The nearest target whose code runs on `arch`, which may be newer than this NVRTC.

        Machine code runs on the later cards of its generation. PTX, for the likes of compute_90, runs on any later
        card, once the driver has finished compiling it.
        """
        capability = int(re.sub(r"\D", "", arch))
        if capability in self.capabilities:
            return arch
        # Jetsons' numbers lie between the others', and their code runs only on them.
        earlier = [known for known in self.capabilities if known < capability and known not in _JETSONS]
        nearest = max(earlier, default=None)
        if nearest is None:
            raise AutoDeployError(
                f"NVRTC {self} cannot compile for {arch}. Install a build of torch for an earlier CUDA."
            )
        return f"sm_{nearest}" if nearest // 10 == capability // 10 else f"compute_{nearest}"

    def may_crash(self, target: str) -> bool:
        """The assemblers of CUDA 12.8 and 12.9 crash on some valid kernels for these cards."""
        return self.version < (13,) and target in ("sm_120", "sm_121")

    def __str__(self) -> str:
        return ".".join(map(str, self.version))


class Compilation(NamedTuple):
    """All that NVRTC is given."""

    name: str
    text: str
    headers: dict[str, str]
    options: list[str]

    @staticmethod
    def of(source: str, target: str, defines: dict[str, int], text: str | None = None) -> "Compilation":
        """That of the file named `source`. `text` stands in for the file."""
        if text is None:
            [file] = SOURCES.rglob(source)
            text = file.read_text("utf-8")
        paths = sorted(SOURCES.rglob("*.cuh"))
        headers = {path.relative_to(SOURCES).as_posix(): path.read_text("utf-8") for path in paths}
        definitions = [f"-D{name}={int(number)}" for name, number in sorted(defines.items())]
        return Compilation(source, text, headers, [f"--gpu-architecture={target}", "--std=c++17", *definitions])


def compile_cubin(source: str, arch: str, defines: dict[str, int], text: str | None = None) -> bytes:
    """Code that the driver can load on `arch`, such as sm_80 or sm_90a."""
    release = installed_release()
    target = release.target(arch)
    compilation = Compilation.of(source, target, defines, text)
    key = json.dumps([compilation, release.version])
    build = _compile_in_a_child if release.may_crash(target) else _compile
    return disk_cache.cached("kernels", key, lambda: build(*compilation))


@cache
def installed_release() -> Release:
    nvrtc = _nvrtc()
    return Release(tuple(nvrtc.nvrtcVersion()[1:]), nvrtc.nvrtcGetSupportedArchs()[1])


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
    bodies = [body.encode() for body in headers.values()]
    names = [header.encode() for header in headers]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), name.encode(), len(headers), bodies, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            messages = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, messages)
            raise RuntimeError(f"{name} does not compile with {' '.join(options)}:\n{messages.decode()}")
        if options[0].startswith("--gpu-architecture=compute_"):
            ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
            nvrtc.nvrtcGetPTX(program, ptx)
            return ptx
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _compile_in_a_child(name: str, *rest: object) -> bytes:
    """`_compile`, in a process that can crash without taking this one along."""
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=json.dumps([name, *rest]).encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if done.returncode < 0:
        raise AutoDeployError(
            f"NVRTC {installed_release()} crashed while compiling {name} for this GPU. "
            "Install a build of torch for CUDA 13 (cu130 or later), which brings a newer NVRTC."
        )
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    return done.stdout


if __name__ == "__main__":
    sys.stdout.buffer.write(_compile(*json.load(sys.stdin)))
