"""Hold sequences to their grammars, beside the engine's loop.

A mask depends on the token before it, so it is computed while the device runs the step that needs it. A grammar whose
masks are slow would then hold up the whole batch. Its sequence is paused instead, while a thread computes the mask.
"""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autodeploy.errors import RequestError
from autodeploy.scheduling.sequence import Sequence
from autodeploy.text.grammar import Matcher, masks

Mask = NDArray[np.int32]

_USUAL_SECONDS = 0.0001  # A batch of usual masks takes about this long for each.
_SLOW_SECONDS = 0.004
_IDLE_SECONDS = 0.002  # The engine waits this long for a slow mask before it looks for new work again.


class _TimedMask(NamedTuple):
    mask: Mask
    seconds: float


class Constraints:
    def __init__(self) -> None:
        self._matchers: dict[Sequence, Matcher] = {}
        # A slow sequence has its next mask here, or None until the token before that mask is back.
        self._slow: dict[Sequence, Future[_TimedMask] | None] = {}
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="slow-masks")

    def __bool__(self) -> bool:
        return bool(self._matchers)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._matchers

    def add(self, sequence: Sequence, matcher: Matcher) -> None:
        self._matchers[sequence] = matcher
        sequence.takes_drafts = False  # Drafts never reach the host, where their masks would have to be made.

    def remove(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence, None)
        if mask := self._slow.pop(sequence, None):
            mask.cancel()

    def error(self, sequence: Sequence) -> RequestError | None:
        return self._matchers[sequence].error

    def masks(self, sequences: list[Sequence]) -> dict[Sequence, Mask]:
        """The tokens that each sequence allows next. Check their errors afterwards."""
        found = {}
        for sequence in sequences:
            if future := self._slow.pop(sequence, None):
                found[sequence], seconds = future.result()
                sequence.paused = False
                if seconds > _SLOW_SECONDS / 2:
                    self._set_aside(sequence)
        if rest := [sequence for sequence in sequences if sequence not in found]:
            matchers = [self._matchers[sequence] for sequence in rest]
            started = time.perf_counter()
            found.update(zip(rest, masks(matchers), strict=True))
            if time.perf_counter() - started > _SLOW_SECONDS + len(rest) * _USUAL_SECONDS:
                # The culprit is not known, so each is timed alone on its next mask.
                for sequence in rest:
                    self._set_aside(sequence)
        return found

    def advance(self, sequence: Sequence, token: int) -> bool:
        """Take a committed token. True if that completes the sequence's output."""
        matcher = self._matchers.get(sequence)
        if matcher is None:
            return False
        if matcher.advance(token):
            return True
        if sequence in self._slow:
            self._slow[sequence] = self._threads.submit(_timed_mask, matcher)
        return False

    def resume(self, idle: bool) -> None:
        """Let each sequence go on whose mask is ready. If the engine is `idle`, first wait a moment for one."""
        if idle:
            wait(filter(None, self._slow.values()), _IDLE_SECONDS, FIRST_COMPLETED)
        for sequence, mask in self._slow.items():
            if mask and mask.done():
                sequence.paused = False

    def _set_aside(self, sequence: Sequence) -> None:
        self._slow[sequence] = None
        sequence.paused = True


def _timed_mask(matcher: Matcher) -> _TimedMask:
    started = time.perf_counter()
    [mask] = masks([matcher])
    return _TimedMask(mask, time.perf_counter() - started)
