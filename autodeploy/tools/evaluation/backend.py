"""Our engine as an lm-eval model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm.auto import tqdm

from autodeploy.core.outputs import RequestOutput
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.engine.request import Request
from autodeploy.errors import RequestError
from autodeploy.llm import LLM

log = logging.getLogger("autodeploy")

_IN_FLIGHT = 512  # enough to fill any batch; a whole task's log-probabilities could take gigabytes
_SCORE_PROMPT = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)


class _Prompt(NamedTuple):
    tokens: list[int]
    params: SamplingParams
    scored: int = 0  # how many tokens, at its end


class Backend(TemplateLM):  # type: ignore[misc]
    def __init__(self, llm: LLM) -> None:
        super().__init__()
        self._llm, self.tokenizer = llm, llm.tokenizer

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """What a text's first token is conditioned on."""
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens is not False, verbose=False)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether all of it is the greedy choice."""
        targets = [target for *_, target in requests]
        if (longest := max(map(len, targets), default=0)) + 2 > self._llm.max_seq_len:
            raise RequestError(f"The task scores {longest} tokens at once. Set max_seq_len to {longest + 2} or more.")
        results = [(0.0, True)] * len(requests)
        prompts = [_Prompt(context + target, _SCORE_PROMPT, len(target)) for _, context, target in requests]
        for index, output in self._run(prompts):
            rows: Any = output.prompt_logprobs
            scores = [row[token] for row, token in zip(rows[1:], targets[index], strict=True)]
            results[index] = sum(score.logprob for score in scores), all(score.rank == 1 for score in scores)
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        width = self._llm.max_seq_len - 2  # less a token to condition on, and the one that is sampled
        windows: list[Any] = [
            (index, *make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, width, 1)
        ]
        totals = [0.0] * len(requests)
        for (index, *_), (logprob, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += logprob
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        prompts = [
            _Prompt(self.tok_encode(context) or [self.prefix_token_id], _sampling(options, seed))
            for seed, (context, options) in enumerate(request.args for request in requests)
        ]
        texts = {index: output.outputs[0].text for index, output in self._run(prompts)}
        return [texts[index] for index in range(len(prompts))]

    def _run(self, prompts: list[_Prompt]) -> Iterator[tuple[int, RequestOutput]]:
        """Each prompt's index and output, as it finishes. Like lm-eval's own backends, this cuts a long one's start."""
        limit, indices, cut = self._llm.max_seq_len, {}, 0

        def requests() -> Iterator[Request]:
            nonlocal cut
            for index, (tokens, params, scored) in enumerate(prompts):
                if (room := limit - (params.max_tokens or 1)) < 1:
                    raise RequestError(f"The task generates {params.max_tokens} tokens. Raise max_seq_len past that.")
                cut += len(tokens) > room
                request = self._llm.prepare(tokens[-room:], params)
                if params is _SCORE_PROMPT:
                    # As if the context were scored already: it then needs no logits, and block reuse may supply it.
                    sequence = request.completions[0].sequence
                    sequence.scored = sequence.prompt_len - 1 - scored
                indices[request.output.request_id] = index
                yield request

        with (
            tqdm(total=len(prompts), unit="request", disable=None) as bar,
            closing(self._llm.stream(requests(), _IN_FLIGHT)) as outputs,
        ):
            for output in outputs:
                if output.finished:
                    bar.update()
                    yield indices.pop(output.request_id), output
        if cut:
            log.warning("%d of %d prompts lost their start to fit max_seq_len, %d.", cut, len(prompts), limit)


def _sampling(options: dict[str, Any], seed: int) -> SamplingParams:
    fields = dict(normalize_gen_kwargs(options))
    if not fields.pop("do_sample"):
        fields["temperature"] = 0
    if fields.pop("num_beams", 1) != 1:
        raise RequestError("The task asks for beam search, which the engine does not do. Remove num_beams from it.")
    stop, max_tokens = [text for text in fields.pop("until") if text], fields.pop("max_gen_toks")
    return SamplingParams(**{"seed": seed, **fields}, stop=stop, max_tokens=max_tokens)
