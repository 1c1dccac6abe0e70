"""Limits on which sequences may run together, beyond those on slots, tokens and blocks."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import Protocol

from autodeploy.scheduling.sequence import Sequence

_PATIENCE = 256  # A sequence is overtaken by at most this many others.


class Verdict(Enum):
    START = auto()
    SKIP = auto()  # It waits, and later sequences may start.
    STOP = auto()  # It waits, and so do all later ones.


class Gate(Protocol):
    def open(self, running: Iterable[Sequence]) -> None:
        """A round of admissions begins."""

    def judge(self, sequence: Sequence) -> Verdict:
        """This is asked of the waiting sequences in their order."""

    def started(self, sequence: Sequence) -> None: ...


class FewValues:
    """The running sequences have at most `most` different values of one of their extras, such as their adapter.

    Later sequences overtake one that must wait, which keeps the batch full. They do so only for a while, or a value
    that is rarely asked for could wait for ever.
    """

    def __init__(self, name: str, most: int) -> None:
        self._name = name
        self._most = most
        self._in_use: set[object] = set()
        self._first_waiting: Sequence | None = None
        self._is_held_up = False  # whether a sequence has been skipped in this round
        self._overtaken = 0

    def open(self, running: Iterable[Sequence]) -> None:
        self._in_use = {sequence.extras.get(self._name) for sequence in running} - {None}
        self._is_held_up = False

    def judge(self, sequence: Sequence) -> Verdict:
        value = sequence.extras.get(self._name)
        if value is None or value in self._in_use or len(self._in_use) < self._most:
            return Verdict.STOP if self._is_held_up and self._overtaken >= _PATIENCE else Verdict.START
        if not self._is_held_up and sequence is not self._first_waiting:
            self._first_waiting = sequence
            self._overtaken = 0
        self._is_held_up = True
        return Verdict.SKIP

    def started(self, sequence: Sequence) -> None:
        self._overtaken += self._is_held_up
        if (value := sequence.extras.get(self._name)) is not None:
            self._in_use.add(value)
