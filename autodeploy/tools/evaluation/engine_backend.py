"""Our engine as an lm-eval model."""

from collections.abc import Iterable, Iterator
from contextlib import closing

from autodeploy.core.outputs import RequestOutput
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.engine.request import Request
from autodeploy.llm import LLM
from autodeploy.tools.evaluation.backend import Backend, Continuation, Likelihood

_IN_FLIGHT = 512  # enough to fill any batch; a whole task's log-probabilities could take gigabytes
_SCORE_PROMPT = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)


class EngineBackend(Backend):
    def __init__(self, llm: LLM) -> None:
        super().__init__(llm.get_tokenizer(), llm.max_seq_len)
        self._llm = llm

    def likelihoods(self, continuations: list[Continuation]) -> Iterator[tuple[int, Likelihood]]:
        for index, output in self._run(map(self._scoring_request, continuations)):
            tokens, scored = continuations[index]
            rows = (output.prompt_logprobs or [])[1:]
            scores = [(row or {})[token] for row, token in zip(rows, tokens[len(tokens) - scored :], strict=True)]
            yield index, Likelihood(sum(each.logprob for each in scores), all(each.rank == 1 for each in scores))

    def texts(self, prompts: list[list[int]], params: list[SamplingParams]) -> Iterator[tuple[int, str]]:
        for index, output in self._run(map(self._llm.prepare, prompts, params)):
            yield index, output.outputs[0].text

    def _scoring_request(self, continuation: Continuation) -> Request:
        request = self._llm.prepare(continuation.tokens, _SCORE_PROMPT)
        # As if the context were scored already: it then needs no logits, and block reuse may supply it.
        sequence = request.completions[0].sequence
        sequence.scored = sequence.prompt_len - 1 - continuation.scored
        return request

    def _run(self, requests: Iterable[Request]) -> Iterator[tuple[int, RequestOutput]]:
        """Each request's index and output, as it finishes. A request is made only when there is room for it."""
        indices = {}

        def numbered() -> Iterator[Request]:
            for index, request in enumerate(requests):
                indices[request.output.request_id] = index
                yield request

        with closing(self._llm.stream(numbered(), _IN_FLIGHT)) as outputs:
            for output in outputs:
                if output.finished:
                    yield indices.pop(output.request_id), output
