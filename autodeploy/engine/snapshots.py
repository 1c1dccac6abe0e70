"""An output as it stands at one moment, at a cost that does not grow with its length."""

from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from autodeploy.core.outputs import CompletionOutput, Logprobs, RequestOutput

_NAMES = [each.name for each in fields(CompletionOutput)]


class _Snapshot(CompletionOutput):
    """The lists of a running output only grow, so its start can be copied when someone asks for it."""

    _growing: CompletionOutput
    _length: int

    @cached_property
    def token_ids(self) -> list[int]:  # type: ignore[override]
        return self._growing.token_ids[: self._length]

    @cached_property
    def logprobs(self) -> list[Logprobs] | None:  # type: ignore[override]
        scores = self._growing.logprobs
        return None if scores is None else scores[: self._length]

    def __eq__(self, other: object) -> bool:
        return self._plain() == other

    def __repr__(self) -> str:
        return repr(self._plain())

    def __reduce__(self) -> tuple[Any, ...]:
        return CompletionOutput, tuple(getattr(self, name) for name in _NAMES)

    def _plain(self) -> CompletionOutput:
        return CompletionOutput(**{name: getattr(self, name) for name in _NAMES})


def as_it_stands(growing: RequestOutput) -> RequestOutput:
    """A copy that later tokens leave alone."""
    return replace(growing, outputs=list(map(_snapshot, growing.outputs)))


def _snapshot(growing: CompletionOutput) -> CompletionOutput:
    if growing.finish_reason:
        return growing  # It has stopped growing.
    snapshot = _Snapshot.__new__(_Snapshot)
    vars(snapshot).update(vars(growing), _growing=growing, _length=len(growing.token_ids))
    del snapshot.token_ids, snapshot.logprobs
    return snapshot
