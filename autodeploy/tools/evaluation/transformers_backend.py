"""transformers as an lm-eval model, to measure references. It runs one prompt at a time, so nothing is padded."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers

from autodeploy.configs.schema import Config
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.errors import ConfigError
from autodeploy.model.source import Source
from autodeploy.model.task import Task
from autodeploy.runtime.devices import choose_device
from autodeploy.text.prompts import need_tokenizer
from autodeploy.tools.evaluation.backend import Backend, Continuation, Likelihood

# transformers' name for each sampling field that a task may set.
_OPTIONS = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "repetition_penalty": "repetition_penalty",
}
_RANDOM_OPTIONS = ("temperature", "top_p", "top_k", "min_p")


class TransformersBackend(Backend):
    def __init__(self, config: Config) -> None:
        """The weights are as they are stored: a variant that quantises them is held to the unquantised model."""
        device = choose_device(config.device)
        plain = config.model_copy(update={"quantization": None, "dtype": "auto"})
        source = Source(config.model_location, plain, device)
        if source.task is not Task.GENERATE:
            raise ConfigError(f"{source.files.name} does not generate text, so lm-eval cannot score it.")
        super().__init__(need_tokenizer(source.tokenizer(), "Evaluation"), config.max_seq_len or source.context_length)
        self._model = source.reference(source.dtype)
        dtype = str(source.dtype).removeprefix("torch.")
        self.description = f"transformers {transformers.__version__} in {dtype}"

    @torch.no_grad()
    def likelihoods(self, continuations: list[Continuation]) -> Iterator[tuple[int, Likelihood]]:
        for index, (tokens, scored) in enumerate(continuations):
            ids = torch.tensor(tokens, device=self._model.device)
            first = len(tokens) - scored
            logits = self._model(ids[None, :-1], use_cache=False).logits[0, first - 1 :]
            rows = logits.float().log_softmax(-1)
            actual = rows.gather(1, ids[first:, None])[:, 0]
            yield index, Likelihood(actual.sum().item(), bool((actual == rows.amax(-1)).all()))

    def texts(self, prompts: list[list[int]], params: list[SamplingParams]) -> Iterator[tuple[int, str]]:
        for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
            yield index, self._generate(prompt, own)

    def _generate(self, prompt: list[int], params: SamplingParams) -> str:
        before = self._decode(prompt)

        def text(ids: torch.Tensor) -> str:
            """It is decoded with the prompt, or a SentencePiece tokenizer would drop its first space."""
            return self._decode(ids[0].tolist())[len(before) :]

        def has_stop(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            so_far = text(ids)
            return torch.tensor([any(stop in so_far for stop in params.stop)], device=ids.device)

        samples = params.temperature != 0
        names = _OPTIONS | ({name: name for name in _RANDOM_OPTIONS} if samples else {})
        options = {theirs: getattr(params, ours) for ours, theirs in names.items() if getattr(params, ours) is not None}
        torch.manual_seed(params.seed or 0)
        ids = torch.tensor([prompt], device=self._model.device)
        result = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=samples,
            stopping_criteria=transformers.StoppingCriteriaList([has_stop]),
            pad_token_id=self.eot_token_id,
            **options,
        )
        answer = text(result)
        return answer[: min((answer.index(stop) for stop in params.stop if stop in answer), default=None)]

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
