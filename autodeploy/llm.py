"""The blocking interface: give it prompts, get their outputs."""

import gc
import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, Self

import torch
from tqdm.auto import tqdm

from autodeploy.configs.layers import File, load_config
from autodeploy.core.outputs import EncodeOutput, RequestOutput
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.engine.deployment import Deployment
from autodeploy.engine.encoding.facts import Wanted
from autodeploy.engine.encoding.texts import Options
from autodeploy.engine.in_process import run_requests
from autodeploy.engine.request import Request
from autodeploy.errors import AutoDeployError, RequestError
from autodeploy.runtime.devices import running_on
from autodeploy.text.prompts import Prompt, as_list, need_tokenizer, numbered

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, compiled and warmed up. `config` is one YAML file or several, and `settings` win over them."""

    def __init__(self, model: File, config: File | Sequence[File] | None = None, **settings: Any) -> None:
        name = os.fspath(model)
        self._open: Deployment | None = Deployment(name, load_config(name, config, settings))
        self._turn = threading.RLock()  # calls from several threads run one after another
        if self._deployment.plan.program.device.type == "cuda":
            gc.collect()  # start-up has made a full collection due, which would stall traffic for a quarter second

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continue one prompt or many, each a string or token ids. If one is invalid, none runs."""
        return self._complete(self.prepare, as_list(prompts), params, use_tqdm)

    def chat(
        self, messages: Sequence[Any], params: Params = None, use_tqdm: bool = True, tools: Sequence[Any] | None = None
    ) -> list[RequestOutput]:
        """Answer one conversation, a list of messages, or a list of conversations."""
        many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations = list(messages) if many else [messages]
        return self._complete(lambda each, own: self.prepare_chat(each, own, tools), conversations, params, use_tqdm)

    def encode(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling: str | None = None,
        normalize: bool | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[EncodeOutput]:
        """What the checkpoint is for, or with `pooling` (mean, cls, last or none) its pooled hidden states.

        A prompt past the model's limit is refused, unless `truncate_prompt_tokens` gives a length or is -1.
        """
        wanted = Wanted(pooling, normalize)
        with self._turn, running_on(self._deployment.device):
            return self._deployment.encoder.encode(as_list(prompts), wanted, Options(truncate_prompt_tokens))

    def score(
        self, query: str | Sequence[str], documents: str | Sequence[str], truncate_prompt_tokens: int | None = None
    ) -> list[float]:
        """How well each document answers the query, or its own one: a reranker's score, or an embedding's cosine."""
        with self._turn, running_on(self._deployment.device):
            return self._deployment.encoder.score(query, documents, Options(truncate_prompt_tokens))

    def stats(self) -> dict[str, Any]:
        return self._deployment.stats()

    def close(self) -> None:
        """Free all device memory. Closing twice is harmless."""
        with self._turn:
            if self._open:
                self._open.close()
            self._open = None
        gc.collect()  # graphs hold their weights in reference cycles
        torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The rest is private to this package: the command line uses it.

    @property
    def vocab_size(self) -> int:
        return self._deployment.intake.vocab_size

    @property
    def max_seq_len(self) -> int:
        return self._deployment.intake.max_seq_len

    @property
    def tokenizer(self) -> Any:
        return need_tokenizer(self._deployment.intake.tokenizer, "Evaluation")

    def encoder_ids(self, text: str, truncate_prompt_tokens: int | None) -> list[int]:
        """The tokens that `encode` would run for a text."""
        [sequence] = self._deployment.encoder.texts.for_encoding([text], Options(truncate_prompt_tokens))
        return sequence.ids

    def prepare(self, prompt: Prompt, params: SamplingParams | None = None) -> Request:
        return self._deployment.intake.prepare(prompt, params)

    def prepare_chat(
        self, messages: Sequence[Any], params: SamplingParams | None = None, tools: Sequence[Any] | None = None
    ) -> Request:
        return self._deployment.intake.prepare_chat(messages, params, tools)

    def stream(
        self, requests: Iterable[Request], concurrency: int | None = None, keep_going: bool = False
    ) -> Generator[RequestOutput, None, None]:
        """Run the requests, at most `concurrency` at once, and yield a request's output each time that it grows.

        A request that fails raises its error. With `keep_going` it only finishes, and the caller reads `request.error`.
        """
        updates = run_requests(self._deployment.engine, requests, concurrency)
        with self._turn, running_on(self._deployment.device), closing(updates):
            for request in updates:
                if request.error and not keep_going:
                    raise request.error
                yield request.output

    @property
    def _deployment(self) -> Deployment:
        if self._open is None:
            raise AutoDeployError("This LLM is closed. Create a new one.")
        return self._open

    def _complete(
        self, prepare: Callable[[Any, Any], Request], items: list[Any], params: Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        each = params if isinstance(params, list | tuple) else [params] * len(items)
        if len(each) != len(items):
            raise RequestError(f"{len(items)} prompts have {len(each)} SamplingParams. Give one, or one for each.")
        requests = []
        for index, (item, own) in enumerate(zip(items, each, strict=True)):
            with numbered(index, len(items)):
                requests.append(prepare(item, own))
        with (
            tqdm(total=len(requests), unit="prompt", disable=not use_tqdm) as bar,
            closing(self.stream(requests)) as outputs,
        ):
            for output in outputs:
                if output.finished:
                    bar.update()
        return [request.output for request in requests]
