"""The engine's own process. It sees only token ids, so no text or HTTP work competes with it for the GIL.

The other end is engine_client.py.
"""

import gc
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty
from typing import Any

from autodeploy.engine import calls
from autodeploy.engine.child import Call, Parent, Reply
from autodeploy.engine.deployment import Deployment
from autodeploy.engine.distributed import ranks
from autodeploy.engine.events import Failure
from autodeploy.engine.messages import Abort, Add, Cancel, Ready, Release, Stage, Start, Stepped
from autodeploy.errors import AutoDeployError
from autodeploy.runtime.devices import running_on
from autodeploy.scheduling.sequence import Sequence
from autodeploy.text.grammar import Matcher

_IDLE_SECONDS = 1.0  # With no work, a sign of life is sent this often.


@dataclass
class _Compiled:
    """A message from one of this process's own threads: a sequence's grammar is ready, or has failed."""

    sequence: Sequence
    matcher: Future[Matcher | None]


class _Worker:
    def __init__(self, deployment: Deployment, parent: Parent) -> None:
        self._deployment = deployment
        self._parent = parent
        self._compiling: dict[int, Future[Matcher | None]] = {}  # The keys are sequence ids.
        self._answering: dict[int, Future[Any]] = {}  # The keys are the tickets of calls.
        self._held: deque[object] = deque()  # The first is a call that waits for the engine to be idle.

    def run(self) -> None:
        inbox = self._parent.inbox
        engine = self._deployment.engine if self._deployment.generates else None
        while True:
            self._release()
            busy = engine is not None and engine.has_work
            # Only what is there now is taken, so that a flood of messages cannot keep a step from running.
            for _ in range(inbox.qsize() or not busy):
                with suppress(Empty):
                    self.take(inbox.get(timeout=_IDLE_SECONDS))
            self._deployment.check_ranks()
            self._parent.send(Stepped(engine.step() if engine else []))

    def take(self, message: object) -> None:
        waits = isinstance(message, Call) and message.function in calls.BETWEEN_REQUESTS
        if waits or (self._held and isinstance(message, Add | Abort)):
            self._held.append(message)
            if not isinstance(message, Abort):  # An abort may be for a running sequence, or for a held one.
                return
        self._handle(message)

    def _release(self) -> None:
        """Handles the held messages in their order, up to a call that must wait for running requests."""
        deployment = self._deployment
        while self._held:
            is_busy = bool(self._compiling) or (deployment.generates and deployment.engine.has_work)
            if is_busy and isinstance(self._held[0], Call):
                return
            self._handle(self._held.popleft())

    def _handle(self, message: object) -> None:
        match message:
            case Add(sequences):
                for sequence in sequences:
                    self._add(sequence)
            case _Compiled(sequence, matcher):
                self._add_compiled(sequence, matcher)
            case Abort(sequence_ids):
                self._abort(sequence_ids)
            case Release(digest):
                self._deployment.adapters.released.append(digest)
                self._deployment.adapters.collect()
            case Call():
                self._call(message)
            case Cancel(ticket) if work := self._answering.get(ticket):
                work.cancel()

    def _add(self, sequence: Sequence) -> None:
        try:
            self._deployment.prepare_for(sequence)
        except AutoDeployError as error:
            self._parent.send(Stepped([Failure(sequence.id, error)]))
            return
        if sequence.params.structured_outputs is None and not sequence.params.filters_tokens:
            self._deployment.engine.add(sequence)
            return
        # The client has had the grammar compiled, but the cache may have let it go since.
        matcher = self._deployment.threads.submit(self._deployment.intake.matcher, sequence.params)
        self._compiling[sequence.id] = matcher
        matcher.add_done_callback(lambda _: self._parent.inbox.put(_Compiled(sequence, matcher)))

    def _add_compiled(self, sequence: Sequence, matcher: Future[Matcher | None]) -> None:
        if self._compiling.pop(sequence.id, None) is None:
            return  # It was aborted meanwhile.
        if error := _error_of(matcher):
            self._parent.send(Stepped([Failure(sequence.id, error)]))
        else:
            self._deployment.engine.add(sequence, matcher.result())

    def _abort(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            if matcher := self._compiling.pop(sequence_id, None):
                matcher.cancel()
        self._deployment.engine.abort(sequence_ids)

    def _call(self, call: Call) -> None:
        """Every call gets a reply. A function that gives a future is answered when that is done."""
        try:
            result = call.run(self._deployment)
        except AutoDeployError as error:
            result = error
        if isinstance(result, Future):
            self._answering[call.ticket] = result
            result.add_done_callback(partial(self._reply_with, call.ticket))
        else:
            self._parent.send(Reply(call.ticket, result))

    def _reply_with(self, ticket: int, done: Future[Any]) -> None:
        del self._answering[ticket]
        result = None if done.cancelled() else _error_of(done) or done.result()
        self._parent.send(Reply(ticket, result))


def _error_of(done: Future[Any]) -> AutoDeployError | None:
    """Any failure of a thread, llguidance's panics too, as an error that can be sent."""
    error = done.exception()
    if error is None or isinstance(error, AutoDeployError):
        return error
    return AutoDeployError(f"Preparing the request failed with {error!r}. Send it again.")


def main(parent: Parent) -> None:
    parent.before_exit = ranks.close_all
    start = parent.inbox.get()
    assert isinstance(start, Start)
    deployment = Deployment(start.model, start.config, lambda name: parent.send(Stage(name)))
    if deployment.generates:
        deployment.intake.grammars.vocabulary()  # It takes a second, which is better spent now than between two steps.
    gc.collect()
    gc.freeze()  # Each full collection would otherwise stall the GPU while it walks torch and transformers.
    source = deployment.plan.source
    parent.send(Ready(deployment.facts, source.tokenizer_spec, deployment.stats()))
    with running_on(deployment.device):
        _Worker(deployment, parent).run()
