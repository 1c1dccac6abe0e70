"""Bound the work of a chat template, which Jinja can neither limit nor interrupt.

Some templates look through all other messages for each one, which for a large body would take hours. Jinja's sandbox
calls a Python function for every value that a template reads, so a trace function sees that work and can end it.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from autodeploy.core.abandon import stop_if_abandoned
from autodeploy.errors import RequestError

UNMETERED_MESSAGES = 2048  # Tracing triples a template's time, and so few messages take under a minute at worst.
# A usual template makes about 100 calls for each message. A limit on time would give other answers on a busy host.
MOST_CALLS = 20_000_000
_CALLS_BETWEEN_CHECKS = 1000


class TooMuchWorkError(RequestError):
    """Unlike a template's own complaint, no repair of the conversation helps against it."""


class _Stop(BaseException):
    """No `except Exception` on its way may swallow it."""


@contextmanager
def metered(messages: int) -> Iterator[None]:
    """Within this, the thread renders so many messages."""
    if messages <= UNMETERED_MESSAGES:
        yield
        return
    calls = count(1)

    def on_call(*_: object) -> None:
        so_far = next(calls)
        if so_far % _CALLS_BETWEEN_CHECKS == 0:
            stop_if_abandoned()
            if so_far > MOST_CALLS:
                raise _Stop

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    except _Stop:
        cause = f"The model's chat template takes too long over {messages} messages."
        raise TooMuchWorkError(f"{cause} Join some of them, or leave out the earliest.", "messages") from None
    finally:
        sys.settrace(earlier)
