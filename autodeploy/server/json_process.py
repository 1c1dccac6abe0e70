"""Parse JSON with very many values in a process of its own.

The parser holds the GIL until it has built the last value, which would pause every stream. Its result comes back as a
pickle, and reading one can be interrupted.
"""

import io
import os
import pickle
import subprocess
import sys
from typing import TYPE_CHECKING

from autodeploy.core.abandon import stop_if_abandoned
from autodeploy.errors import UnavailableError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_PIECE_BYTES = 4 << 10  # About a thousand values are built from these, in some tens of microseconds.
# Protocol 3 is the last one that is not read in frames of 64 KiB.
_PARSER = """
import os, pickle, sys
from pydantic_core import from_json

os.nice(10)
try:
    result = from_json(sys.stdin.buffer.read())
except ValueError as error:
    result = error
pickle.dump(result, sys.stdout.buffer, protocol=3)
"""


class _Interruptible(io.BytesIO):
    """Each read runs Python code, and that is where a waiting thread is given the GIL."""

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        stop_if_abandoned()
        return super().readinto(buffer)


def from_json_elsewhere(text: bytes | bytearray) -> object:
    """What `pydantic_core.from_json` gives or raises. Starting the process takes about a twentieth of a second."""
    command = [sys.executable, "-P", "-c", _PARSER]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    # In a session of its own it outlives a signal to the server's group, as the running requests do.
    parser = subprocess.run(command, input=text, env=environment, stdout=subprocess.PIPE, start_new_session=True)
    if parser.returncode:
        raise UnavailableError(f"The process that parsed the body ended with status {parser.returncode}. Try again.")
    result = pickle.load(io.BufferedReader(_Interruptible(parser.stdout), _PIECE_BYTES))
    if isinstance(result, ValueError):
        raise result
    return result
