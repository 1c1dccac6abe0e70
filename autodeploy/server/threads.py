"""Threads for a request's slow work, which on the event loop would pause every stream and /health."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

from autodeploy.core.abandon import run_in_thread
from autodeploy.server.exchange import current_exchange
from autodeploy.server.limits import LARGE, MEDIUM, PICTURE_THREADS, SMALL, SizeClass

P = ParamSpec("P")
T = TypeVar("T")

_THREADS = {size: ThreadPoolExecutor(size.threads) for size in (SMALL, MEDIUM, LARGE)}
_COUNTING_THREADS = {size: ThreadPoolExecutor(size.counting_threads) for size in (SMALL, MEDIUM, LARGE)}
_PICTURE_THREADS = ThreadPoolExecutor(PICTURE_THREADS)


async def in_thread(work: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
    """The work waits only behind that of requests of the same size, and is abandoned if the client hangs up."""
    return await run_in_thread(_chosen(_THREADS), partial(work, *arguments, **keywords))


async def in_counting_thread(work: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
    """`in_thread` for routes that only tokenize, so that generation never queues behind them."""
    return await run_in_thread(_chosen(_COUNTING_THREADS), partial(work, *arguments, **keywords))


def _chosen(by_size: dict[SizeClass, ThreadPoolExecutor]) -> ThreadPoolExecutor:
    """Pictures can be slow however small their body is, so a text never waits behind them."""
    exchange = current_exchange()
    return _PICTURE_THREADS if exchange.has_pictures else by_size[exchange.size]
