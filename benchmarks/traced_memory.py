"""Lets a benchmark read exactly how much memory Python and NumPy allocate in a server's two processes.

It is both the server's command and a plugin of its engine. The first SIGUSR1 starts tracing, and the second ends it.
Each is answered with the peak in bytes, in a file that is named after the process.
"""

import os
import signal
import tracemalloc
from pathlib import Path

FOLDER_VARIABLE = "TRACED_MEMORY_FOLDER"


def toggle(*_: object) -> None:
    _, peak = tracemalloc.get_traced_memory()
    if tracemalloc.is_tracing():
        tracemalloc.stop()
    else:
        tracemalloc.start()
    Path(os.environ[FOLDER_VARIABLE], str(os.getpid())).write_text(str(peak))


signal.signal(signal.SIGUSR1, toggle)

if __name__ == "__main__":
    from autodeploy.cli import main

    main()
