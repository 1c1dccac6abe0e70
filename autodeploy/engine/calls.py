"""Functions for `EngineClient.call`, which runs them in the engine's process between two steps.

They travel by name, so the client imports this module, and must not need torch for that.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from autodeploy.core.encoder_input import Tokens
from autodeploy.core.sampling_params import SamplingParams, StructuredOutputsParams
from autodeploy.engine.encoding.facts import EncoderFacts, Row, Wanted

if TYPE_CHECKING:
    from autodeploy.engine.deployment import Deployment


def stats(deployment: "Deployment") -> dict[str, Any]:
    return deployment.stats()


def check_grammar(deployment: "Deployment", wanted: StructuredOutputsParams) -> Future[None]:
    """Compile a grammar into the cache, beside the loop. The future's error refuses it."""

    def compile_it() -> None:
        deployment.intake.grammars.matcher(SamplingParams(structured_outputs=wanted))

    return deployment.threads.submit(compile_it)


def encoder_facts(deployment: "Deployment") -> EncoderFacts:
    return deployment.encoder.facts


def encode(deployment: "Deployment", sequences: list[Tokens], wanted: Wanted) -> list[Row]:
    return deployment.encoder.run(sequences, wanted)


def load_adapter(deployment: "Deployment", location: str) -> Future[str]:
    """Read an adapter beside the loop. Its digest is given back with a `Release`."""
    return deployment.threads.submit(deployment.adapters.load, location)


def update_weights(deployment: "Deployment", folder: str) -> None:
    deployment.control.update_weights(folder)


def sleep(deployment: "Deployment", level: int) -> None:
    deployment.control.sleep(level)


def wake_up(deployment: "Deployment", tags: Sequence[str] | None) -> None:
    deployment.control.wake_up(tags)


def is_sleeping(deployment: "Deployment") -> bool:
    return deployment.control.is_sleeping


def reset_prefix_cache(deployment: "Deployment") -> None:
    deployment.control.reset_prefix_cache()


# These wait for the running requests to end, and later requests wait for them. So no request sees two versions.
BETWEEN_REQUESTS = (update_weights, sleep, wake_up, reset_prefix_cache)
