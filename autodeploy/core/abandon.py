"""Work in a thread that ends early when the task that waits for it is cancelled."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")

_abandoned = ContextVar[threading.Event | None]("abandoned", default=None)


async def run_in_thread(executor: Executor | None, work: Callable[[], T]) -> T:
    """If the caller is cancelled, waiting work never starts, and running work ends at `stop_if_abandoned`."""
    abandoned = threading.Event()
    context = copy_context()
    context.run(_abandoned.set, abandoned)
    # The executor keeps a cancelled call until its turn comes. Emptying this list frees what the call refers to.
    waiting = [work]
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, lambda: context.run(waiting.pop()))
    finally:
        abandoned.set()
        waiting.clear()


def stop_if_abandoned() -> None:
    """For long loops to call. It does nothing outside `run_in_thread`."""
    abandoned = _abandoned.get()
    if abandoned is not None and abandoned.is_set():
        raise asyncio.CancelledError
