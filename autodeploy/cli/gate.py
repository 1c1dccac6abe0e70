"""What `check` and `eval` share as gates: the models to run, going on after a failure, and the verdict."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from autodeploy.cli.options import Target
from autodeploy.cli.output_file import check_writable, replacing
from autodeploy.configs import registry
from autodeploy.configs.layers import inline_layer
from autodeploy.configs.registry import Entry
from autodeploy.configs.schema import Config
from autodeploy.errors import AutoDeployError, ConfigError, RequestError
from autodeploy.tools.evaluation.runs import is_same_file
from autodeploy.tools.junit import Case, has_passed, junit

log = logging.getLogger("autodeploy")

WholeRegistry = Annotated[
    bool, typer.Option("--registry", help="Run every entry of --registry-file, or else of our registry, not MODEL.")
]
JunitFile = Annotated[Path | None, typer.Option("--junit", metavar="FILE", help="Write the results as JUnit XML.")]


@dataclass(frozen=True)
class Subject:
    """A model that a gate runs."""

    name: str  # This is what reports call it.
    target: Target

    @property
    def entries(self) -> list[Entry]:
        return self.target.settings.entries(self.target.argument)

    def config(self, tested: list[Entry]) -> Config:
        """Its settings, with those that the entries in `tested` have for tests alone."""
        layers = [each for entry in tested for each in inline_layer(entry, "test.settings", entry.test.settings)]
        return self.target.settings.config(self.target.argument, layers)


class Gate:
    def __init__(self, command: str, target: Target, whole_registry: bool, report: Path | None) -> None:
        if whole_registry and (target.argument or target.settings.alone.model):
            raise ConfigError("Give either a MODEL or --registry. A settings file with `model` gives a MODEL.")
        if report:
            check_writable(report)
            if is_same_file(report, target.settings.registry_file):
                raise ConfigError(f"--junit would replace the registry, {report}. Name another file.")
        self._command = command
        self._target = target
        self._whole_registry = whole_registry
        self._report = report
        self.cases: list[Case] = []

    def subjects(self) -> list[Subject]:
        settings = self._target.settings
        if not self._whole_registry:
            return [Subject(settings.name(self._target.argument), self._target)]
        entries = [entry for entry in registry.entries(settings.registry_file) if self._command in entry.test.gates]
        return [Subject(each.name, Target(each.name if each.model else each.location(), settings)) for each in entries]

    def run(self, subject: Subject, judge: Callable[[], list[Case]], planned: list[str]) -> str | None:
        """Keeps the cases that `judge` gives. If it raises, the `planned` ones fail, and this gives the reason."""
        started = time.perf_counter()
        reason = None
        try:
            cases = judge()
        except Exception as error:
            if self._ends_the_run(error):
                raise
            expected = isinstance(error, AutoDeployError)
            reason = str(error) if expected else f"{type(error).__name__}: {error}"
            log.error("%s: %s", subject.name, reason, exc_info=not expected)
            cases = [Case(subject.name, name, reason, failed=True) for name in planned]
        seconds = time.perf_counter() - started
        self.cases += [replace(case, seconds=seconds / len(cases)) for case in cases]
        return reason

    def _ends_the_run(self, error: Exception) -> bool:
        """With one model, a mistake in the command is an error, and only a fault of the model is a result."""
        if self._whole_registry:
            return False
        return not self._report or isinstance(error, ConfigError | RequestError)

    def finish(self) -> bool:
        """Writes the report, and says whether the gate has passed."""
        if all(case.skipped for case in self.cases):
            reason = "Nothing was judged, so the gate has failed. Add entries to the registry."
            log.error(reason)
            self.cases.append(Case("registry", self._command, reason, failed=True))
        if self._report:
            with replacing(self._report) as file:
                file.write(junit(self._command, self.cases).encode())
        return has_passed(self.cases)
