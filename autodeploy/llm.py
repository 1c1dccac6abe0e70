"""The blocking interface: give it prompts, get their outputs."""

import gc
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from tqdm.auto import tqdm

from autodeploy.configs.layers import File, Files, load_config
from autodeploy.configs.schema import Config
from autodeploy.core.call_shapes import either, refuse_others, truncation, unpacked, without_images
from autodeploy.core.lora_request import LoRARequest
from autodeploy.core.outputs import Classification, Embedding, EncodeOutput, PoolingOutput, RequestOutput, Score
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.engine.adapters.catalog import Adapter, for_adapter
from autodeploy.engine.deployment import Deployment
from autodeploy.engine.encoding.facts import Wanted
from autodeploy.engine.encoding.texts import Options
from autodeploy.engine.in_process import run_requests
from autodeploy.engine.live.transport import GivenWeights, as_new_weights
from autodeploy.engine.request import Request
from autodeploy.errors import AutoDeployError, RequestError
from autodeploy.runtime.devices import running_on
from autodeploy.text.chat import Chat
from autodeploy.text.prompts import PromptOrDict, as_list, need_tokenizer, numbered

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Prompts = PromptOrDict | Sequence[PromptOrDict]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model, compiled and warmed up. `config` is one YAML file or several, and `settings` win over them."""

    def __init__(self, model: File | None = None, config: Files | Config = None, **settings: Any) -> None:
        merged = load_config(model, config, settings)
        self._open: Deployment | None = Deployment(merged.model_location, merged)
        self._turn = threading.RLock()  # calls from several threads run one after another
        try:
            self._deployment.catalog.load_modules()
        except BaseException:
            self.close()
            raise
        if self._deployment.plan.program.device.type == "cuda":
            gc.collect()  # start-up has made a full collection due, which would stall traffic for a quarter second

    def generate(
        self,
        prompts: Prompts,
        params: Params = None,
        use_tqdm: bool = True,
        *,
        sampling_params: Params = None,
        lora_request: Adapters = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Continue one prompt or many, each a string, token ids, or a dict of either. If one is invalid, none runs."""
        refuse_others(others)
        return self._complete(self.prepare, as_list(prompts), either(params, sampling_params), lora_request, use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        params: Params = None,
        use_tqdm: bool = True,
        tools: Sequence[Any] | None = None,
        *,
        sampling_params: Params = None,
        lora_request: Adapters = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, a list of messages, or a list of conversations."""
        refuse_others(others)
        many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations = list(messages) if many else [messages]
        prepare = partial(
            self.prepare_chat,
            tools=tools,
            add_generation_prompt=add_generation_prompt and not continue_final_message,
            continue_final_message=continue_final_message,
            variables=chat_template_kwargs or {},
            template=chat_template,
        )
        return self._complete(prepare, conversations, either(params, sampling_params), lora_request, use_tqdm)

    def parse_reply(self, prompt: str, reply: str, tools: Sequence[Any] | None = None) -> dict[str, Any]:
        """The assistant message for the text of a reply to a rendered prompt. Both have their special tokens."""
        return self._deployment.intake.chats.of(bool(tools)).parse(prompt, reply, tools)

    def encode(
        self,
        prompts: Prompts,
        pooling: str | None = None,
        normalize: bool | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[EncodeOutput]:
        """What the checkpoint is for, or with `pooling` (mean, cls, last or none) its pooled hidden states.

        A prompt past the model's limit is refused, unless `truncate_prompt_tokens` gives a length or is -1.
        """
        return self._encode(prompts, Wanted(pooling, normalize), truncate_prompt_tokens)

    # vLLM's `use_tqdm` is accepted below, though an encoder shows no bar.

    def embed(
        self, prompts: Prompts, *, truncate_prompt_tokens: int | None = None, use_tqdm: bool = True, **others: Any
    ) -> list[PoolingOutput[Embedding]]:
        """An embedding model's vectors. For a language model, they are its last token's state at length 1."""
        kind = self._deployment.encoder.facts.kind
        if kind == "classify":
            raise RequestError("This model is a classifier. Use classify or score, or encode with a pooling.")
        wanted = Wanted("last", normalize=True) if kind == "generate" else Wanted()
        results = self._encode(prompts, wanted, truncation(truncate_prompt_tokens, others))
        return [
            PoolingOutput(each.request_id, each.prompt_token_ids, Embedding(each.data.tolist())) for each in results
        ]

    def classify(
        self, prompts: Prompts, *, truncate_prompt_tokens: int | None = None, use_tqdm: bool = True, **others: Any
    ) -> list[PoolingOutput[Classification]]:
        """The probability of each class."""
        results = self._encode(prompts, Wanted(activation="probabilities"), truncation(truncate_prompt_tokens, others))
        return [
            PoolingOutput(each.request_id, each.prompt_token_ids, Classification(each.data.tolist()))
            for each in results
        ]

    def score(
        self,
        query: str | Sequence[str],
        documents: str | Sequence[str],
        truncate_prompt_tokens: int | None = None,
        *,
        use_tqdm: bool = True,
        **others: Any,
    ) -> list[Score]:
        """How well each document answers the query, or its own one: a reranker's score, or an embedding's cosine."""
        options = Options(truncation(truncate_prompt_tokens, others))
        with self._turn, running_on(self._deployment.device):
            return list(map(Score, self._deployment.encoder.score(query, documents, options)))

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        return need_tokenizer(self._deployment.tokenizer, "get_tokenizer")

    def get_default_sampling_params(self) -> SamplingParams:
        """A new object with the values that unset fields take for this model."""
        params = SamplingParams().with_defaults(self._deployment.facts.generation_config)
        return params.unchecked(min_tokens=params.min_tokens or None)

    def update_weights(self, source: GivenWeights) -> None:
        """Take all weights from a folder, or from pairs of a name and a tensor. A bad update changes nothing."""
        with self._turn, running_on(self._deployment.device):
            self._deployment.control.update_weights(as_new_weights(source))

    def sleep(self, level: int = 1) -> None:
        """Give the GPU's memory back. Level 1 keeps the weights in host memory, and level 2 drops them."""
        with self._turn, running_on(self._deployment.device):
            self._deployment.control.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take the memory again: that for "weights", for "kv_cache", or both."""
        with self._turn, running_on(self._deployment.device):
            self._deployment.control.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._deployment.control.is_sleeping

    def reset_prefix_cache(self) -> bool:
        with self._turn, running_on(self._deployment.device):
            self._deployment.control.reset_prefix_cache()
        return True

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

    def encoder_ids(self, text: str, truncate_prompt_tokens: int | None) -> list[int]:
        """The tokens that `encode` would run for a text."""
        [sequence] = self._deployment.encoder.texts.for_encoding([text], Options(truncate_prompt_tokens))
        return sequence.ids

    def prepare(
        self, prompt: PromptOrDict, params: SamplingParams | None = None, adapter: Adapter | None = None
    ) -> Request:
        bare, cache_salt, images = unpacked(prompt)
        request = self._deployment.intake.prepare(bare, params, cache_salt=cache_salt, images=images)
        return adapter.apply_to(request) if adapter else request

    def prepare_chat(
        self,
        messages: Sequence[Any],
        params: SamplingParams | None = None,
        tools: Sequence[Any] | None = None,
        adapter: Adapter | None = None,
        **options: Any,
    ) -> Request:
        request = self._deployment.intake.prepare_chat(for_adapter(Chat(messages, tools, **options), adapter), params)
        return adapter.apply_to(request) if adapter else request

    def stream(
        self, requests: Iterable[Request], concurrency: int | None = None, keep_going: bool = False
    ) -> Generator[RequestOutput, None, None]:
        """Run the requests, at most `concurrency` at once, and yield a request's output each time that it grows.

        A request that fails raises its error. With `keep_going` it only finishes, and the caller reads `request.error`.
        """
        updates = run_requests(self._deployment.engine, map(self._checked, requests), concurrency)
        with self._turn, running_on(self._deployment.device), closing(updates):
            self._deployment.control.check_ready()
            for request in updates:
                if request.error and not keep_going:
                    raise request.error
                yield request.output

    def find_adapter(self, wanted: LoRARequest) -> Adapter:
        return self._deployment.catalog.find(wanted)

    def _checked(self, request: Request) -> Request:
        self._deployment.prepare_for(request.completions[0].sequence)
        return request

    @property
    def _deployment(self) -> Deployment:
        if self._open is None:
            raise AutoDeployError("This LLM is closed. Create a new one.")
        return self._open

    def _encode(self, prompts: Prompts, wanted: Wanted, truncate_prompt_tokens: int | None) -> list[EncodeOutput]:
        bare = [without_images(prompt) for prompt in as_list(prompts)]
        with self._turn, running_on(self._deployment.device):
            return self._deployment.encoder.encode(bare, wanted, Options(truncate_prompt_tokens))

    def _complete(
        self,
        prepare: Callable[..., Request],
        items: list[Any],
        params: Params,
        adapters: Adapters,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        each = params if isinstance(params, list | tuple) else [params] * len(items)
        if len(each) != len(items):
            raise RequestError(f"{len(items)} prompts have {len(each)} SamplingParams. Give one, or one for each.")
        wanted: Sequence[Any] = adapters if isinstance(adapters, list | tuple) else [adapters] * len(items)
        if len(wanted) != len(items):
            message = f"{len(items)} prompts have {len(wanted)} LoRARequests. Give one, or one or None for each."
            raise RequestError(message, "lora_request")
        found = self._deployment.catalog.find_all(wanted)
        requests = []
        for index, (item, own, adapter) in enumerate(zip(items, each, found, strict=True)):
            with numbered(index, len(items)):
                requests.append(prepare(item, own, adapter=adapter))
        with (
            tqdm(total=len(requests), unit="prompt", disable=not use_tqdm) as bar,
            closing(self.stream(requests)) as outputs,
        ):
            for output in outputs:
                if output.finished:
                    bar.update()
        return [request.output for request in requests]
