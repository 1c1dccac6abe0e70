"""The asynchronous interface: each request is a stream, and all of them share the engine's batches."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Self

from autodeploy.configs.layers import File, load_config
from autodeploy.core.abandon import run_in_thread
from autodeploy.core.outputs import EncodeOutput, RequestOutput
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.engine.encoding.client import EncoderClient
from autodeploy.engine.encoding.facts import Wanted, encode_outputs
from autodeploy.engine.encoding.texts import Options, as_texts
from autodeploy.engine.engine_client import EngineClient
from autodeploy.engine.request import Request, snapshot
from autodeploy.text.prompts import Prompt, as_list

Stream = AsyncGenerator[RequestOutput, None]


class AsyncLLM:
    """A model, warmed up in a process of its own. It takes what `LLM` takes.

    A stream yields the whole output so far, as an object that never changes. A slow reader skips ahead.
    Cancelling or closing a stream aborts its request.
    """

    def __init__(self, model: File, config: File | Sequence[File] | None = None, **settings: Any) -> None:
        name = os.fspath(model)
        self._client = EngineClient(name, load_config(name, config, settings))
        self._encoder_client: EncoderClient | None = None
        self._close = weakref.finalize(self, self._client.close)

    def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Stream:
        """Continue one prompt, a string or token ids."""
        return self._stream(self._client.intake.prepare, prompt, params)

    def chat(
        self, messages: Sequence[Any], params: SamplingParams | None = None, tools: Sequence[Any] | None = None
    ) -> Stream:
        """Answer one conversation."""
        return self._stream(self._client.intake.prepare_chat, messages, params, tools)

    async def encode(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling: str | None = None,
        normalize: bool | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[EncodeOutput]:
        encoder = await self._encoder()
        listed = as_list(prompts)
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

    async def _stream(self, prepare: Callable[..., Request], *arguments: Any) -> Stream:
        request = await run_in_thread(None, partial(prepare, *arguments))  # A long prompt would hold up other streams.
        async with aclosing(self._client.stream([request])) as updates:
            async for outputs in updates:
                yield snapshot(outputs[0])
