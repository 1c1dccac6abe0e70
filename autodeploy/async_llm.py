"""The asynchronous interface: each request is a stream, and all of them share the engine's batches."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any, Self

from autodeploy.configs.layers import File, load_config
from autodeploy.core.outputs import EncodeOutput, RequestOutput
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.engine import calls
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
        self, prompts: Prompt | Sequence[Prompt], pooling: str | None = None, normalize: bool | None = None
    ) -> list[EncodeOutput]:
        results = await asyncio.wrap_future(self._client.call(calls.encode, as_list(prompts), pooling, normalize))
        import torch

        return [EncodeOutput(**{**each, "data": torch.from_numpy(each["data"])}) for each in results]

    async def score(self, query: str, documents: Sequence[str]) -> list[float]:
        scores, _ = await asyncio.wrap_future(self._client.call(calls.score, query, documents))
        return scores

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

    async def _stream(self, prepare: Callable[..., Request], *arguments: Any) -> Stream:
        request = await asyncio.to_thread(prepare, *arguments)  # a long prompt would hold up the other streams
        async with aclosing(self._client.stream([request])) as updates:
            async for outputs in updates:
                yield snapshot(outputs[0])
