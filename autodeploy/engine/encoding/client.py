"""An encoder in the engine's process, as the server and AsyncLLM use it. Texts are tokenized on this side."""

import asyncio

from autodeploy.core.encoder_input import Tokens
from autodeploy.engine import calls
from autodeploy.engine.encoding.batches import SharedBatches
from autodeploy.engine.encoding.facts import Row, Wanted
from autodeploy.engine.encoding.texts import Texts
from autodeploy.engine.engine_client import EngineClient

_TOKENS_ON_CPU = 1024  # A CPU gains little from a larger batch, and every other request would wait for it.


class EncoderClient:
    def __init__(self, engine: EngineClient) -> None:
        """It blocks while a language model warms up its encoder."""
        self.facts = engine.call(calls.encoder_facts).result()
        self.texts = Texts(engine.intake.tokenizer, self.facts)

        def run_batch(sequences: list[Tokens], wanted: Wanted) -> list[Row]:
            return engine.call(calls.encode, sequences, wanted).result()

        size = self.facts.max_batch_size
        tokens = self.facts.max_num_tokens
        if self.facts.on_gpu:  # One batch runs while the next is on its way.
            self._batches = SharedBatches(run_batch, size, tokens, in_flight=2)
        else:
            self._batches = SharedBatches(run_batch, size, min(tokens, _TOKENS_ON_CPU), in_flight=1)

    async def run(self, sequences: list[Tokens], wanted: Wanted) -> list[Row]:
        """The sequences share batches with those of other calls. Cancelling drops those that have not run."""
        return await asyncio.wrap_future(self._batches.submit(sequences, wanted))
