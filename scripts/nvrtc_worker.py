"""Compile one kernel with the NVRTC library that is named on the command line, for compile_kernels.py.

It is a process of its own because one process can hold only one NVRTC, and because NVRTC can crash. The kernel comes
as JSON on standard input, and NVRTC's log goes to standard output. With no input it prints what the library supports.
"""

import ctypes
import json
import sys
from pathlib import Path


def load(path: Path) -> ctypes.CDLL:
    for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(path))


def strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def describe(nvrtc: ctypes.CDLL) -> None:
    major = ctypes.c_int()
    minor = ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    count = ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    capabilities = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(capabilities)
    print(json.dumps([[major.value, minor.value], list(capabilities)]))


def compile_one(nvrtc: ctypes.CDLL, name: str, text: str, headers: dict[str, str], options: list[str]) -> int:
    program = ctypes.c_void_p()
    bodies = strings(list(headers.values()))
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), text.encode(), name.encode(), len(headers), bodies, strings(list(headers))
    )
    status = nvrtc.nvrtcCompileProgram(program, len(options), strings(options))
    size = ctypes.c_size_t()
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    print(log.value.decode())
    return status


if __name__ == "__main__":
    library = load(Path(sys.argv[1]))
    if request := sys.stdin.read():
        sys.exit(compile_one(library, **json.loads(request)))
    describe(library)
