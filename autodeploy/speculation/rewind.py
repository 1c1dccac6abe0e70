"""Take a recurrent state back to the last accepted token.

Keys and values past that token are simply overwritten later, but a state has absorbed the rejected drafts. So the
states are saved before a round, and afterwards only the ops that advance them run again, on the accepted tokens.
Keeping a state for every draft would instead multiply the largest part of a hybrid's memory.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.core.cache_spec import NULL_BLOCK
from autodeploy.runtime.network import Network
from autodeploy.speculation.drafter import Round


class _Call(NamedTuple):
    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class StateRewind:
    def __init__(self, network: Network, name: str, states: Tensor) -> None:
        """`states` is the network's input of that name."""
        self._states = states
        self._calls: list[_Call] | None = None  # Calls are noted only between `save` and `replay`.
        self._saved: tuple[Tensor, Tensor] | None = None  # These are the rows of the states, and what they held.
        network.wrap_users(name, self._noting)

    def save(self, current: Round) -> None:
        rows = torch.where(current.counts >= 0, len(self._states) - 1 - current.slots, NULL_BLOCK).long()
        self._saved = rows, self._states.index_select(0, rows)
        self._calls = []

    def replay(self, verified: Mapping[str, Tensor], accepted: Mapping[str, Tensor]) -> None:
        """Run the calls again from the saved states, with the `accepted` batch in place of the `verified` one."""
        assert self._saved and self._calls
        self._states.index_copy_(0, *self._saved)
        shorter = {id(tensor): accepted[name] for name, tensor in verified.items()}
        for op, args, kwargs in self._calls:
            op(
                *[shorter.get(id(argument), argument) for argument in args],
                **{name: shorter.get(id(argument), argument) for name, argument in kwargs.items()},
            )
        self._saved = None
        self._calls = None

    def _noting(self, op: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            if self._calls is not None:
                self._calls.append(_Call(op, args, kwargs))
            return op(*args, **kwargs)

        return noted
