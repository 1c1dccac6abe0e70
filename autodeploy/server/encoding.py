"""What the routes of embedding models, classifiers and rerankers share."""

import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from autodeploy.core.encoder_input import Tokens
from autodeploy.engine.encoding.client import EncoderClient
from autodeploy.engine.encoding.facts import Row, Wanted
from autodeploy.engine.encoding.texts import Options
from autodeploy.server import limits
from autodeploy.server.bodies import Body
from autodeploy.server.errors import ApiError
from autodeploy.server.exchange import current_exchange
from autodeploy.server.large_json import LargeJson, Parts
from autodeploy.server.service import Service
from autodeploy.server.threads import in_thread

_ROUTES = {
    "embed": "is an embedding model. Use /v1/embeddings, /score or /rerank",
    "classify": "is a classifier. Use /classify, or if it has one label, /score or /rerank",
    "generate": "generates text, and neither embeds nor ranks. Serve an embedding model, a classifier or a reranker",
}


class EncodingBody(Body):
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None  # unset: for a text, but not for a chat, whose template has its own
    use_activation: bool | None = None  # for an embedding, whether it is scaled to length 1
    cache_salt: str | None = None  # it holds, since an encoder keeps nothing between requests

    def options(self) -> Options:
        special = self.add_special_tokens is not False
        return Options(self.truncate_prompt_tokens, self.truncation_side, add_special_tokens=special)


class Encoded(NamedTuple):
    rows: list[Row]
    envelope: dict[str, object]  # the fields that every answer has

    def answer(self, **fields: object) -> LargeJson:
        return LargeJson(Parts(self.envelope | fields))


def encoder_of(service: Service, *kinds: str) -> EncoderClient:
    """The encoder, if the model is of one of these kinds."""
    kind = service.encoder.facts.kind if service.encoder else "generate"
    if service.encoder is None or kind not in kinds:
        raise ApiError(400, f"{service.name} {_ROUTES[kind]}.", "model")
    return service.encoder


async def encode(
    service: Service,
    count: int,
    tokenize: Callable[[], list[Tokens]],
    wanted: Wanted,
    id_prefix: str,
) -> Encoded:
    """Run about `count` sequences."""
    encoder = encoder_of(service, "embed", "classify")
    encoder.facts.check(wanted)
    exchange = current_exchange()
    exchange.until_sent.enter_context(service.queue.taken(count))
    sequences = await in_thread(tokenize)
    exchange.release_body()
    tokens = sum(len(sequence.ids) for sequence in sequences)
    if wanted.pooling == "none":
        _check_numbers(tokens * (encoder.facts.hidden_size or 0))
    exchange.facts["prompt_tokens"] = tokens
    with service.metrics.encoding(sequences, exchange.arrived):
        rows = await encoder.run(sequences, wanted)
    fields: dict[str, object] = {"id": f"{id_prefix}-{exchange.id}", "created": int(time.time()), "model": service.name}
    usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
    return Encoded(rows, fields | {"usage": usage})


def check_count(field: str, count: int) -> None:
    if not 1 <= count <= limits.SEQUENCES:
        raise ApiError(400, f"{field} must hold 1 to {limits.SEQUENCES} texts, not {count}.", field)


def _check_numbers(count: int) -> None:
    if count > limits.NUMBERS:
        message = f"The answer would hold {count} numbers, and the limit is {limits.NUMBERS}. Send fewer texts at once."
        raise ApiError(400, message, "input")
