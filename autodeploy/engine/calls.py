"""Functions for `EngineClient.call`, which runs them in the engine's process between two steps.

They travel by name, so the client imports this module, and must not need torch for that.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from autodeploy.core.sampling_params import SamplingParams
from autodeploy.text.prompts import Prompt

if TYPE_CHECKING:
    from autodeploy.engine.deployment import Deployment


def stats(deployment: "Deployment") -> dict[str, Any]:
    return deployment.stats()


def check_grammar(deployment: "Deployment", params: SamplingParams) -> Future[None]:
    """Compile a grammar into the cache, beside the loop. The future's error refuses it."""

    def compile_it() -> None:
        deployment.intake.grammars.matcher(params)

    return deployment.threads.submit(compile_it)


def encode(
    deployment: "Deployment", prompts: list[Prompt], pooling: str | None, normalize: bool | None
) -> list[dict[str, Any]]:
    """With arrays, since a tensor would travel through shared memory, and need torch at the other end."""
    outputs = deployment.encoder.encode(prompts, pooling, normalize)
    return [{**vars(output), "data": output.data.numpy()} for output in outputs]


def score(deployment: "Deployment", query: str, documents: Sequence[str]) -> tuple[list[float], int]:
    return deployment.encoder.score(query, documents)
