"""The asynchronous interface: each request is a stream, and all of them share the engine's batches."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Self

from autodeploy.configs.layers import File, Files, load_config
from autodeploy.core.abandon import run_in_thread
from autodeploy.core.call_shapes import either, unpacked, without_images
from autodeploy.core.lora_request import LoRARequest
from autodeploy.core.outputs import EncodeOutput, RequestOutput
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.engine import calls
from autodeploy.engine.adapters.catalog import Adapter, for_adapter
from autodeploy.engine.encoding.client import EncoderClient
from autodeploy.engine.encoding.facts import Wanted, encode_outputs
from autodeploy.engine.encoding.texts import Options, as_texts
from autodeploy.engine.engine_client import EngineClient
from autodeploy.engine.live.transport import GivenWeights, as_new_weights, on_disk
from autodeploy.engine.request import Request
from autodeploy.engine.snapshots import as_it_stands
from autodeploy.text.chat import Chat
from autodeploy.text.prompts import PromptOrDict, as_list

Stream = AsyncGenerator[RequestOutput, None]


class AsyncLLM:
    """A model, warmed up in a process of its own. It takes what `LLM` takes.

    A stream yields the whole output so far, as an object that never changes. A slow reader skips ahead.
    Cancelling or closing a stream aborts its request.
    """

    def __init__(self, model: File | None = None, config: Files = None, **settings: Any) -> None:
        merged = load_config(model, config, settings)
        self._client = EngineClient(merged.model_location, merged)
        self._encoder_client: EncoderClient | None = None
        self._close = weakref.finalize(self, self._client.close)

    def generate(
        self,
        prompt: PromptOrDict,
        params: SamplingParams | None = None,
        *,
        sampling_params: SamplingParams | None = None,
        lora_request: LoRARequest | None = None,
    ) -> Stream:
        """Continue one prompt: a string, token ids, or a dict of either."""

        def prepare(own: SamplingParams | None, _: Adapter | None) -> Request:
            bare, cache_salt, images = unpacked(prompt)
            return self._client.intake.prepare(bare, own, cache_salt=cache_salt, images=images)

        return self._stream(prepare, _as_it_is_now(either(params, sampling_params)), lora_request)

    def chat(
        self,
        messages: Sequence[Any],
        params: SamplingParams | None = None,
        tools: Sequence[Any] | None = None,
        *,
        sampling_params: SamplingParams | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
    ) -> Stream:
        """Answer one conversation."""
        chat = Chat(messages, tools, variables=chat_template_kwargs or {})

        def prepare(own: SamplingParams | None, adapter: Adapter | None) -> Request:
            return self._client.intake.prepare_chat(for_adapter(chat, adapter), own)

        return self._stream(prepare, _as_it_is_now(either(params, sampling_params)), lora_request)

    def parse_reply(self, prompt: str, reply: str, tools: Sequence[Any] | None = None) -> dict[str, Any]:
        """The assistant message for the text of a reply to a rendered prompt. Both have their special tokens."""
        return self._client.intake.chats.of(bool(tools)).parse(prompt, reply, tools)

    async def encode(
        self,
        prompts: PromptOrDict | Sequence[PromptOrDict],
        pooling: str | None = None,
        normalize: bool | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[EncodeOutput]:
        encoder = await self._encoder()
        listed = [without_images(prompt) for prompt in as_list(prompts)]
        wanted = Wanted(pooling, normalize)
        encoder.facts.check(wanted)
        tokenize = partial(encoder.texts.for_encoding, listed, Options(truncate_prompt_tokens))
        sequences = await run_in_thread(None, tokenize)
        return encode_outputs(listed, sequences, await encoder.run(sequences, wanted))

    async def score(
        self, query: str | Sequence[str], documents: str | Sequence[str], truncate_prompt_tokens: int | None = None
    ) -> list[float]:
        encoder = await self._encoder()
        wanted = encoder.facts.scoring()
        documents = as_texts("documents", documents)
        options = Options(truncate_prompt_tokens)
        tokenize = partial(encoder.texts.for_scoring, as_texts("query", query), documents, options)
        rows = await encoder.run(await run_in_thread(None, tokenize), wanted)
        return encoder.facts.scores(rows, len(documents))

    # These four wait for the running requests to end, and later requests wait for them.

    async def update_weights(self, source: GivenWeights) -> None:
        """Tensors reach the engine's process through a file."""

        def update() -> None:
            with on_disk(as_new_weights(source)) as folder:
                self._client.call(calls.update_weights, folder).result()

        await asyncio.to_thread(update)

    async def sleep(self, level: int = 1) -> None:
        await asyncio.wrap_future(self._client.call(calls.sleep, level))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await asyncio.wrap_future(self._client.call(calls.wake_up, tags))

    async def reset_prefix_cache(self) -> bool:
        await asyncio.wrap_future(self._client.call(calls.reset_prefix_cache))
        return True

    async def is_sleeping(self) -> bool:
        return await asyncio.wrap_future(self._client.call(calls.is_sleeping))

    def stats(self) -> dict[str, Any]:
        """Waits for the step that is running, so that it reflects every earlier call."""
        return self._client.stats()

    def close(self) -> None:
        """Free all device memory. Unfinished streams raise an error. Closing twice is harmless."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def _encoder(self) -> EncoderClient:
        if self._encoder_client is None:
            client = await asyncio.to_thread(EncoderClient, self._client)
            self._encoder_client = self._encoder_client or client  # Calls that came at once must share one.
        return self._encoder_client

    async def _stream(
        self, prepare: Callable[..., Request], params: SamplingParams | None, wanted: LoRARequest | None
    ) -> Stream:
        adapter = None if wanted is None else await asyncio.to_thread(self._client.adapters.find, wanted)
        request = await run_in_thread(None, partial(prepare, params, adapter))  # A long prompt would hold up others.
        if adapter:
            adapter.apply_to(request)
        await self._client.check_grammar(request)
        async with aclosing(self._client.stream([request])) as updates:
            async for outputs in updates:
                yield as_it_stands(outputs[0])


def _as_it_is_now(params: SamplingParams | None) -> SamplingParams | None:
    """A stream starts when it is first read, and by then its caller may have changed the object for the next one."""
    return params.unchecked() if isinstance(params, SamplingParams) else params
