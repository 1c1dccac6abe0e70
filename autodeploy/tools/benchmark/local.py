"""Run a workload on an engine in this process."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Self

from autodeploy.core.outputs import RequestOutput
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.engine.request import Request
from autodeploy.llm import LLM
from autodeploy.text.prompts import numbered
from autodeploy.tools.benchmark.timeline import Timeline
from autodeploy.tools.benchmark.workload import Session, Turn, following


@dataclass
class _Client:
    session: Session
    turn: Turn  # It is the current one, with its whole prompt.
    request: Request
    turns_done: int = 0


class LocalRun:
    """The engine asks this iterator for requests before each step. It ends for that step when none is due."""

    def __init__(self, llm: LLM, sessions: list[Session], params: SamplingParams, concurrency: int | None) -> None:
        self._llm = llm
        self._params = params
        self._free_places = concurrency or len(sessions)
        self._to_come: deque[_Client] = deque()
        for index, session in enumerate(sessions):
            with numbered(index, len(sessions)):
                self._to_come.append(_Client(session, session.turns[0], self._prepare(session.turns[0])))
        self._follow_ups: deque[tuple[_Client, float]] = deque()
        self._running: dict[str, tuple[_Client, Timeline]] = {}
        self._start = 0.0

    def run(self, finished: Callable[[Timeline], None]) -> None:
        self._start = time.perf_counter()
        while self._to_come or self._follow_ups:
            if not self._follow_ups:
                time.sleep(max(0, self._due(self._to_come[0]) - time.perf_counter()))
            with closing(self._llm.stream(self)) as outputs:
                for output in outputs:
                    if timeline := self._note(output):
                        finished(timeline)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Request:
        if self._follow_ups:
            client, sent = self._follow_ups.popleft()
        elif self._to_come and self._free_places and (sent := self._due(self._to_come[0])) <= time.perf_counter():
            client = self._to_come.popleft()
            self._free_places -= 1
        else:
            raise StopIteration
        self._running[client.request.output.request_id] = client, Timeline(sent, is_follow_up=client.turns_done > 0)
        return client.request

    def _due(self, client: _Client) -> float:
        arrival = client.session.arrival
        return time.perf_counter() if arrival is None else self._start + arrival

    def _prepare(self, turn: Turn) -> Request:
        params = self._params.unchecked(max_tokens=turn.max_tokens)
        if turn.prompt is None:
            return self._llm.prepare_chat(turn.messages or [], params)
        return self._llm.prepare(turn.prompt, params)

    def _note(self, output: RequestOutput) -> Timeline | None:
        """Gives the request's timeline once it has finished."""
        now = time.perf_counter()
        client, timeline = self._running[output.request_id]
        answer = output.outputs[0].token_ids
        timeline.arrivals += [now] * (len(answer) - len(timeline.arrivals))
        if not output.finished:
            return None
        del self._running[output.request_id]
        timeline.prompt_tokens = len(output.prompt_token_ids)
        timeline.output_tokens = len(answer)
        timeline.cached_tokens = output.num_cached_tokens
        client.turns_done += 1
        if client.turns_done == len(client.session.turns):
            self._free_places += 1
        else:
            client.turn = following(client.session.turns[client.turns_done], client.turn, answer)
            client.request = self._prepare(client.turn)
            self._follow_ups.append((client, now))
        return timeline
