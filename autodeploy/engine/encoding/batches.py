"""Fill an encoder's batches from all waiting requests in turn."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from autodeploy.core.encoder_input import Tokens
from autodeploy.engine.encoding.facts import Row, Wanted, check_finite


class _Kind(NamedTuple):
    """Only requests of one kind share a batch."""

    wanted: Wanted
    is_small: bool  # It fits in one batch, which should not be filled up from a request that will take long anyway.


@dataclass(eq=False)
class _Waiting:
    sequences: list[Tokens]
    taken: int = 0
    rows: dict[int, Row] = field(default_factory=dict)
    result: Future[list[Row]] = field(default_factory=Future)


class SharedBatches:
    """A large request delays a small one by the batches in flight, and an abandoned one costs no more than those."""

    def __init__(
        self, run: Callable[[list[Tokens], Wanted], list[Row]], max_size: int, max_tokens: int, in_flight: int
    ) -> None:
        self._run = run
        self._max_size = max_size
        self._max_tokens = max_tokens
        self._in_flight = in_flight
        self._lock = threading.Lock()
        self._queues: dict[_Kind, deque[_Waiting]] = {}
        self._latest: _Kind | None = None
        self._threads = 0

    def submit(self, sequences: list[Tokens], wanted: Wanted) -> Future[list[Row]]:
        """Cancelling the future drops the sequences that have not been sent."""
        request = _Waiting(sequences)
        if not sequences:
            request.result.set_result([])
            return request.result
        tokens = sum(len(sequence.ids) for sequence in sequences)
        kind = _Kind(wanted, is_small=len(sequences) <= self._max_size and tokens <= self._max_tokens)
        with self._lock:
            self._queues.setdefault(kind, deque()).append(request)
            while self._threads < self._in_flight:
                self._threads += 1
                threading.Thread(target=self._work, daemon=True).start()
        return request.result

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queues:
                    self._threads -= 1
                    return
                wanted, batch = self._take_batch()
            if batch:
                self._run_batch(wanted, batch)

    def _take_batch(self) -> tuple[Wanted, list[tuple[_Waiting, int]]]:
        """One sequence from each request, round and round. Kinds also take turns."""
        kind = next((each for each in self._queues if each != self._latest), next(iter(self._queues)))
        self._latest = kind
        queue = self._queues.pop(kind)
        batch: list[tuple[_Waiting, int]] = []
        tokens = 0
        while queue and len(batch) < self._max_size:
            request = queue[0]
            if request.result.done():
                queue.popleft()
                continue
            tokens += len(request.sequences[request.taken].ids)
            if batch and tokens > self._max_tokens:
                break
            batch.append((request, request.taken))
            request.taken += 1
            queue.popleft()
            if request.taken < len(request.sequences):
                queue.append(request)
        if queue:
            self._queues[kind] = queue
        return kind.wanted, batch

    def _run_batch(self, wanted: Wanted, batch: list[tuple[_Waiting, int]]) -> None:
        try:
            rows = self._run([request.sequences[index] for request, index in batch], wanted)
        except Exception as error:
            for request, _ in batch:
                with suppress(InvalidStateError):  # it was cancelled, or has failed already
                    request.result.set_exception(error)
            return
        for (request, index), row in zip(batch, rows, strict=True):
            with suppress(InvalidStateError):
                self._deliver(request, index, row)

    def _deliver(self, request: _Waiting, index: int, row: Row) -> None:
        try:
            check_finite(row)
        except Exception as error:
            request.result.set_exception(error)
            return
        request.rows[index] = row
        if len(request.rows) == len(request.sequences):
            request.result.set_result([request.rows[place] for place in range(len(request.rows))])
