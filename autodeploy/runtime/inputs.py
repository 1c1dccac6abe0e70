"""Gather a graph's inputs from their providers."""

from collections.abc import Mapping

from torch import Tensor

from autodeploy.core.providers import InputProvider, Limits
from autodeploy.core.step import Step
from autodeploy.transforms.program import Program


class GraphInputs:
    """The providers that a program's transforms have named, after any that the caller has made itself."""

    def __init__(self, program: Program, limits: Limits, *made: InputProvider) -> None:
        factories = dict.fromkeys(program.providers.values())  # One provider may serve several inputs.
        self._providers = [*made, *(factory(limits) for factory in factories)]

    def prepare(self, step: Step) -> None:
        for provider in self._providers:
            provider.prepare(step)

    def inputs(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor | int]:
        inputs: dict[str, Tensor | int] = dict(batch)
        for provider in self._providers:
            inputs.update(provider.inputs(batch))
        return inputs
