"""One prompt's work: its sequences, and the output that grows as they run."""

from dataclasses import dataclass

from autodeploy.core.outputs import CompletionOutput, Logprobs, RequestOutput
from autodeploy.errors import AutoDeployError
from autodeploy.scheduling.sequence import Sequence
from autodeploy.text.detokenizer import Detokenizer
from autodeploy.text.grammar import Matcher


@dataclass(eq=False, slots=True)
class Completion:
    """One of a prompt's `n` sequences."""

    sequence: Sequence
    output: CompletionOutput
    detokenizer: Detokenizer | None
    named_stops: frozenset[int]  # the sequence's own stop tokens, as opposed to end-of-sequence
    matcher: Matcher | None = None  # for structured output
    keeps_stop_token: bool = False  # in the text

    def append(self, token: int, logprobs: Logprobs | None, reason: str | None) -> None:
        """Take a committed token, and the reason why it is the last, if the engine has one."""
        output = self.output
        output.token_ids.append(token)
        if logprobs and output.logprobs is not None:
            output.logprobs.append(logprobs)
        in_text = not reason or self.keeps_stop_token or token not in self.sequence.stop_tokens
        if self.detokenizer and in_text and (stop := self.detokenizer.push(token)):
            self.finish("stop", stop)
        elif reason:
            self.finish(reason, token if token in self.named_stops else None)
        elif self.detokenizer:
            output.text = self.detokenizer.text

    def finish(self, reason: str, stop_reason: str | int | None = None) -> None:
        if self.detokenizer:
            self.detokenizer.finish()
            self.output.text = self.detokenizer.text
        self.output.finish_reason, self.output.stop_reason = reason, stop_reason


@dataclass(eq=False, slots=True)
class Request:
    output: RequestOutput
    completions: list[Completion]
    error: AutoDeployError | None = None  # why it was aborted, if not by its caller

    def snapshot(self) -> RequestOutput:
        """A copy that later tokens leave alone. It is made for every token, so not with the slower `replace`."""
        whole = self.output
        outputs = [
            CompletionOutput(
                each.index,
                each.text,
                each.token_ids.copy(),
                None if each.logprobs is None else each.logprobs.copy(),
                each.finish_reason,
                each.stop_reason,
            )
            for each in whole.outputs
        ]
        return RequestOutput(**{**vars(whole), "outputs": outputs})
