"""One prompt's work, on the caller's side of the engine: its sequences, and the output that their events build."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from autodeploy.core.outputs import CompletionOutput, RequestOutput
from autodeploy.core.scores import ScoreRow, read_row
from autodeploy.engine.events import Event, Failure, Progress, PromptScored
from autodeploy.errors import AutoDeployError
from autodeploy.scheduling.sequence import Sequence
from autodeploy.text.detokenizer import Detokenizer
from autodeploy.text.grammar import Matcher
from autodeploy.text.reply.reader import read_message
from autodeploy.text.reply.rules import ReplyRules


@dataclass(eq=False, slots=True)
class Completion:
    """One of a prompt's `n` sequences, and its text."""

    sequence: Sequence
    output: CompletionOutput
    detokenizer: Detokenizer | None
    named_stops: frozenset[int]  # These are the request's own stop tokens, as opposed to end-of-sequence.
    matcher: Matcher | None = None  # It is set if the output has a grammar and the engine is in this process.
    keeps_stop_token: bool = False  # With this, the token that ends the sequence is part of the text.
    rules: ReplyRules | None = None  # They are set for a chat, and say how its reply is read.
    # Without this the output gets no text, message or log-probabilities, and the caller reads the pieces and rows.
    fills_output: bool = True
    rows: list[ScoreRow] = field(default_factory=list)
    forced_end: int | None = None  # At the limit this replaces the last token, which the model never reads.

    def extend(self, progress: Progress) -> None:
        """Take committed tokens. Those after a stop string are dropped."""
        last = len(progress.tokens) - 1
        for index, token in enumerate(progress.tokens):
            row = progress.logprobs[index] if progress.logprobs else None
            self._append(token, row, progress.finish_reason if index == last else None)
            if self.output.finish_reason:
                return
        if self.detokenizer and self.fills_output:
            self.output.text = self.detokenizer.text

    def finish(self, reason: str, stop_reason: str | int | None = None) -> None:
        if self.detokenizer:
            self.detokenizer.finish()
        if self.detokenizer and self.fills_output:
            self.output.text = self.detokenizer.text
            if self.rules:
                reply = "".join(self.detokenizer.pieces)
                self.output.message = read_message(self.rules, reply, is_cut=reason != "stop")
        self.output.finish_reason = reason
        self.output.stop_reason = stop_reason

    def _append(self, token: int, row: ScoreRow | None, reason: str | None) -> None:
        output = self.output
        if (
            self.forced_end is not None
            and self.sequence.prompt_len + len(output.token_ids) + 1 == self.sequence.max_len
        ):
            token = self.forced_end
        output.token_ids.append(token)
        if row and not self.fills_output:
            self.rows.append(row)
        elif row and output.logprobs is not None:
            output.logprobs.append(read_row(row))
        in_text = not reason or self.keeps_stop_token or token not in self.sequence.stop_tokens
        if self.detokenizer and in_text and (stop := self.detokenizer.push(token)):
            self.finish("stop", stop)
        elif reason:
            self.finish(reason, token if token in self.named_stops else None)


@dataclass(eq=False, slots=True)
class Request:
    output: RequestOutput
    completions: list[Completion]
    error: AutoDeployError | None = None  # It says why the request was aborted, if not by its caller.
    scheduled_at: float | None = None  # This is time.monotonic() at its first step, known with its first token.
    prompt_rows: list[ScoreRow] = field(default_factory=list)  # They are those of the prompt's second token and on.
    held: list[object] = field(default_factory=list)  # These must outlive its sequences, as its adapter must.

    @property
    def has_unread_scores(self) -> bool:
        """The prompt's rows are whole once its first sequence has a token."""
        return bool(self.prompt_rows) and self.completions[0].fills_output and self.scheduled_at is not None

    def read_scores(self) -> None:
        """Put the prompt's scores into the output. That is slow for a long prompt, so the caller picks the thread."""
        if self.output.prompt_logprobs is not None:
            self.output.prompt_logprobs += [read_row(row) for row in self.prompt_rows]
        self.prompt_rows = []

    def copy_output(self, earlier: RequestOutput | None = None) -> RequestOutput:
        """A copy that later tokens leave alone. An `earlier` copy is brought up to date, at the cost of what is new."""
        if earlier is None:
            return _copied(self.output)
        earlier.finished = self.output.finished
        earlier.num_cached_tokens = self.output.num_cached_tokens
        for copy, output in zip(earlier.outputs, self.output.outputs, strict=True):
            copy.text = output.text
            copy.token_ids += output.token_ids[len(copy.token_ids) :]
            if copy.logprobs is not None and output.logprobs:
                copy.logprobs += output.logprobs[len(copy.logprobs) :]
            copy.finish_reason = output.finish_reason
            copy.stop_reason = output.stop_reason
            copy.message = output.message
        return earlier


def _copied(whole: RequestOutput) -> RequestOutput:
    """A copy with lists of its own for all that grows with each token."""
    outputs = []
    for output in whole.outputs:
        logprobs = None if output.logprobs is None else output.logprobs.copy()
        outputs.append(replace(output, token_ids=output.token_ids.copy(), logprobs=logprobs))
    return replace(whole, outputs=outputs)


class OpenRequests:
    """The requests that an engine is running. `abort` is how sequences are ended in that engine."""

    def __init__(self, abort: Callable[[list[int]], None]) -> None:
        self._abort = abort
        self._by_sequence: dict[int, tuple[Request, Completion]] = {}

    def add(self, request: Request) -> None:
        for completion in request.completions:
            self._by_sequence[completion.sequence.id] = request, completion

    def apply(self, events: list[Event]) -> list[Request]:
        """Build the outputs from the engine's events. Gives the requests that have changed."""
        changed: dict[Request, None] = {}
        for event in events:
            found = self._by_sequence.get(event.sequence_id)
            if found is None:
                continue  # It ended here while the engine ran on.
            request, completion = found
            if isinstance(event, PromptScored):
                request.prompt_rows += event.rows
                continue
            changed[request] = None
            if isinstance(event, Failure):
                self.abort(request, event.error)
            else:
                self._advance(request, completion, event)
        return list(changed)

    def drop(self, request: Request) -> list[Completion]:
        """End a request's unfinished sequences in the engine, and give them. Any thread may call this."""
        dropped = [each for each in request.completions if self._by_sequence.pop(each.sequence.id, None)]
        if dropped:
            self._abort([completion.sequence.id for completion in dropped])
        return dropped

    def abort(self, request: Request, error: AutoDeployError | None = None) -> None:
        """Drop a request, and say so in its output."""
        if request.output.finished:
            return
        for completion in self.drop(request):
            completion.finish("abort")
        request.error = error
        request.output.finished = True

    def _advance(self, request: Request, completion: Completion, progress: Progress) -> None:
        if progress.prompt and completion is request.completions[0]:
            request.output.num_cached_tokens = progress.prompt.cached_tokens
            request.scheduled_at = progress.prompt.scheduled_at
        completion.extend(progress)
        if completion.output.finish_reason:
            self._by_sequence.pop(progress.sequence_id, None)
            if not progress.finish_reason:
                self._abort([progress.sequence_id])  # The engine knows nothing of stop strings.
            request.output.finished = all(each.output.finish_reason for each in request.completions)
