"""The engine's own process. It sees only token ids, so no text or HTTP work competes with it for the GIL.

The other end is engine_client.py.
"""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty
from typing import Any

from autodeploy.core.outputs import CompletionOutput, RequestOutput
from autodeploy.engine.child import Parent
from autodeploy.engine.deployment import Deployment
from autodeploy.engine.distributed import ranks
from autodeploy.engine.engine import Engine
from autodeploy.engine.request import Completion, Request
from autodeploy.errors import AutoDeployError, RequestError
from autodeploy.model.task import Task
from autodeploy.runtime.devices import running_on
from autodeploy.scheduling.sequence import Sequence

_IDLE_SECONDS = 1.0  # between signs of life when there is no work


class _Worker:
    """Each sequence is a request of its own here, so that the parent can end one at a stop string."""

    def __init__(self, deployment: Deployment, parent: Parent) -> None:
        self._deployment, self._parent = deployment, parent
        self._requests: dict[int, Request] = {}
        self._compiler = ThreadPoolExecutor(2)

    def run(self) -> None:
        inbox, generates = self._parent.inbox, self._deployment.generates
        while True:
            # Only what is there now, so that a flood of messages cannot keep a step from running.
            for _ in range(inbox.qsize() or not (generates and self._engine.has_work)):
                with suppress(Empty):
                    name, value = inbox.get(timeout=_IDLE_SECONDS)
                    getattr(self, name)(value)
            self._deployment.check_ranks()
            self._report(self._engine.step() if generates else [])

    @property
    def _engine(self) -> Engine:
        return self._deployment.engine

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            output = CompletionOutput(0, logprobs=None if sequence.params.logprobs is None else [])
            whole = RequestOutput("", None, [], None if sequence.prompt_top is None else [None], [output])
            request = self._requests[sequence.id] = Request(whole, [Completion(sequence, output, None, frozenset())])
            if sequence.params.structured_outputs:
                self._compiler.submit(self._compile, request)
            else:
                self._engine.add(request)

    def compiled(self, request: Request) -> None:
        if request.output.finished:
            return  # aborted meanwhile
        if request.error:
            self._report([request])
        else:
            self._engine.add(request)

    def abort(self, ids: list[int]) -> None:
        for number in ids:
            if request := self._requests.pop(number, None):
                self._engine.abort(request)

    def call(self, call: tuple[str, tuple[Any, ...]]) -> None:
        """Run one of the next three methods. Every call gets a reply, in order."""
        try:
            reply = getattr(self, call[0])(*call[1])
        except AutoDeployError as error:
            reply = error
        self._parent.send("reply", reply)

    def stats(self) -> dict[str, Any]:
        return self._deployment.stats()

    def encode(self, *arguments: Any) -> list[dict[str, Any]]:
        """With arrays, since a tensor would travel through shared memory, and need torch at the other end."""
        return [{**vars(each), "data": each.data.numpy()} for each in self._deployment.encoder.encode(*arguments)]

    def score(self, query: str, documents: list[str]) -> tuple[list[float], int]:
        return self._deployment.encoder.score(query, documents)

    def _compile(self, request: Request) -> None:
        [completion] = request.completions
        try:
            completion.matcher = self._deployment.intake.grammars.matcher(completion.sequence.params)
        except RequestError as error:
            request.error = error
        except BaseException as error:  # llguidance's panics too. The pool would swallow it, and the sequence hang.
            request.error = AutoDeployError(f"Compiling the grammar failed with {error!r}. Send the request again.")
        self._parent.inbox.put(("compiled", request))

    def _report(self, requests: list[Request]) -> None:
        """One message a step, however many tokens it has. An empty one is a sign of life."""
        tokens = []
        for request in requests:
            [completion] = request.completions
            sequence, output = completion.sequence, completion.output
            if request.error:
                self._parent.send("error", (sequence.id, request.error))
            else:
                first = (sequence.cached_tokens, request.output.prompt_logprobs) if len(output.token_ids) == 1 else None
                logprobs = output.logprobs.pop() if output.logprobs else None
                tokens.append((sequence.id, output.token_ids[-1], logprobs, output.finish_reason, first))
            if request.error or output.finish_reason:
                del self._requests[sequence.id]
        self._parent.send("tokens", tokens)


def main(parent: Parent) -> None:
    parent.before_exit = ranks.close_all
    deployment = Deployment(*parent.inbox.get()[1])
    source, stats, scheduler = deployment.plan.source, deployment.stats(), None
    if deployment.generates:
        scheduler = deployment.engine.scheduler
        deployment.intake.grammars.vocabulary()  # now, rather than between two steps
    limits = source.generation_config(), source.vocab_size, stats["max_seq_len"], scheduler
    gc.collect()
    gc.freeze()  # or each full collection would stall the GPU while it walks torch and transformers
    parent.send("ready", (source.files.folder, limits, stats, source.task is Task.EMBED))
    with running_on(deployment.device):
        _Worker(deployment, parent).run()
