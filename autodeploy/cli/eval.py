"""autodeploy eval"""

import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autodeploy.cli.gate import Gate, JunitFile, Subject, WholeRegistry
from autodeploy.cli.input_file import parse_line, read_lines
from autodeploy.cli.options import AsJson, Target, start
from autodeploy.cli.output_file import check_writable, replacing
from autodeploy.cli.terminal import print_json, print_table, printable
from autodeploy.configs.registry import Reference
from autodeploy.configs.schema import Config
from autodeploy.core.disk_cache import locked
from autodeploy.errors import ConfigError, RequestError
from autodeploy.tools.evaluation.record import as_references, with_references
from autodeploy.tools.evaluation.runs import Options, Run, digest, plan_runs, references_of
from autodeploy.tools.evaluation.scores import Score, judged
from autodeploy.tools.junit import Case

if TYPE_CHECKING:
    from autodeploy.tools.evaluation.tasks import Tasks

log = logging.getLogger("autodeploy")

Runs = dict[Run, list[Reference]]


def eval(
    target: Target,
    tasks: Annotated[
        list[str] | None,
        typer.Option("--task", metavar="NAME", help="An lm-eval task, or the YAML file of one. Repeatable."),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON Lines file of documents, in place of the task's own.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Score only the first N documents.")] = None,
    num_fewshot: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Examples in each prompt, in place of the task's number.")
    ] = None,
    record: Annotated[
        bool, typer.Option("--record", help="Measure with transformers, and write that into --registry-file.")
    ] = False,
    registry: WholeRegistry = False,
    junit: JunitFile = None,
    as_json: AsJson = False,
) -> None:
    """Measure accuracy through lm-eval. Exits 1 if a score is worse than the registry's reference.

    With --registry, --registry-file or --junit it is a gate, which also fails on a score that it cannot judge.
    """
    gate = Gate("eval", target, registry, junit)
    own_registry = target.settings.registry_file
    if data and tasks and len(tasks) > 1:
        raise ConfigError("--data holds the documents of one task. Give --task once.")
    if record:
        _prepare_to_record(target, data)
    read = cache(_read_documents)
    first_document = digest(read(data)[0]) if data else None
    if not find_spec("lm_eval"):
        raise ConfigError("eval needs lm-eval. Install the extra: pip install 'autodeploy-fx[eval]'.")
    from autodeploy.tools.evaluation.tasks import Tasks

    options = Options(tasks or [], data, first_document, limit, num_fewshot)
    evaluation = _Evaluation(cache(lambda run: Tasks(run, read(run.data) if run.data else None)))
    skipped: dict[str, str] = {}
    for subject in gate.subjects():
        runs = plan_runs(references_of(subject.entries), options)
        if registry and not own_registry and not any(runs.values()):
            # Most of our entries are for `check`. A user's entry with no reference fails.
            skipped[subject.name] = f"It has no reference for {' or '.join(run.task for run in runs)}."
            gate.cases.append(Case(subject.name, "eval", skipped[subject.name], skipped=True))
            continue
        judge = partial(evaluation.record if record else evaluation.judge, subject, runs)
        if reason := gate.run(subject, judge, _planned_cases(runs)):
            skipped[subject.name] = reason

    is_gate = registry or own_registry or junit
    passed = gate.finish() if is_gate else all(score.passed is not False for _, score in evaluation.rows)
    if as_json:
        scores = [{"model": model, **asdict(score)} for model, score in evaluation.rows]
        print_json({"scores": scores, "skipped": skipped, "first_document": first_document, "passed": passed})
    else:
        _print(evaluation.rows, skipped, unjudged="FAIL" if is_gate and not record else "")
    raise typer.Exit(0 if passed else 1)


class _Evaluation:
    def __init__(self, load: Callable[[Run], "Tasks"]) -> None:
        self._load = load
        self.rows: list[tuple[str, Score]] = []

    def judge(self, subject: Subject, runs: Runs) -> list[Case]:
        from autodeploy.tools.evaluation.engine_backend import EngineBackend

        loaded = list(map(self._load, runs))  # A mistake in a task should not wait for the weights.
        cases = []
        with start(_config(subject)) as llm:
            for tasks in loaded:
                scores = tasks.judge(tasks.score(EngineBackend(llm)), runs[tasks.run])
                self.rows += [(subject.name, score) for score in scores]
                cases += _cases(subject.name, scores, runs[tasks.run])
        return cases

    def record(self, subject: Subject, runs: Runs) -> list[Case]:
        from autodeploy.tools.evaluation.transformers_backend import TransformersBackend

        loaded = list(map(self._load, runs))
        backend = TransformersBackend(_config(subject))
        references = []
        for tasks in loaded:
            scores = tasks.score(backend)
            own = as_references(tasks.run, scores, tasks.first_document, backend.description)
            references += own
            # Held to itself, a score shows the limit that the gate will set, and whether that can tell anything.
            by_task = {reference.task: reference for reference in own}
            self.rows += [(subject.name, judged(score, by_task[score.task])) for score in scores]
        settings = subject.target.settings
        assert settings.registry_file
        _write_references(settings.registry_file, settings.name(subject.target.argument), references)
        log.info("The references of %s are in %s.", subject.name, settings.registry_file)
        return [Case(subject.name, reference.task, "Recorded.") for reference in references]


def _config(subject: Subject) -> Config:
    """The test settings of an entry with random weights cut the model down, and are for `check` alone."""
    return subject.config([entry for entry in subject.entries if not entry.test.random_weights])


def _prepare_to_record(target: Target, data: Path | None) -> None:
    settings = target.settings
    if settings.registry_file is None:
        raise ConfigError("--record needs the file to write to. Give --registry-file, or set AUTODEPLOY_REGISTRY.")
    if data and not data.is_file():
        raise ConfigError(f"--record keeps the path of --data for later runs, but {data} is not a file.")
    check_writable(settings.registry_file)
    settings.registry_may_be_new = True
    if given := sorted({each.written for each in settings.given} - {"registry_file", "model", "device", ""}):
        log.warning("--record keeps no settings. For the gate to use %s, put that in the entry.", ", ".join(given))


def _write_references(file: Path, name: str, references: list[Reference]) -> None:
    """The file is read again under a lock, since another run may have recorded while this one measured."""
    with locked(file.resolve().parent):
        content = with_references(file.read_bytes() if file.exists() else b"", file, name, references)
        with replacing(file) as stream:
            stream.write(content)


def _case_name(task: str, metric: str) -> str:
    return f"{task}: {metric}"


def _planned_cases(runs: Runs) -> list[str]:
    references = [reference for own in runs.values() for reference in own]
    names = [_case_name(reference.task, metric) for reference in references for metric in reference.scores]
    return names or [run.task for run in runs]


def _cases(model: str, scores: list[Score], references: list[Reference]) -> list[Case]:
    cases = []
    for score in scores:
        message = score.reason or f"It is {score.value:.4f}, and the reference is {score.reference:.4f}."
        excused = _is_excused(score, scores)
        failed = not score.passed and not excused
        cases.append(Case(model, _case_name(score.task, score.metric), message, failed, skipped=excused))
    for task in sorted({reference.task for reference in references} - {score.task for score in scores}):
        cases.append(Case(model, task, "The task that ran gave no score under this name.", failed=True))
        log.error("%s has a reference for %s, but the task that ran has another name.", model, task)
    return cases


def _is_excused(score: Score, scores: list[Score]) -> bool:
    """A reference of 0 tells nothing, however many samples there are. The task's other metrics must then tell."""
    return score.cannot_be_worse and any(other.task == score.task and other.passed is not None for other in scores)


def _read_documents(path: Path) -> list[dict[str, Any]]:
    documents: list[dict[str, Any]] = []
    for number, line in read_lines(path, "documents").items():
        try:
            documents.append(parse_line(line))
        except RequestError as error:
            raise RequestError(f"{path}:{number}: {error}") from None
        if documents[-1].keys() != documents[0].keys():
            raise RequestError(f"{path}:{number}: Give every line the keys of the first: {', '.join(documents[0])}.")
    return documents


def _print(rows: list[tuple[str, Score]], skipped: dict[str, str], unjudged: str) -> None:
    def cells(model: str, score: Score) -> list[str]:
        numbers = score.value, score.stderr, score.reference, score.limit
        shown = ["" if number is None else f"{number:.4f}" for number in numbers]
        verdict = {True: "pass", False: "FAIL", None: unjudged}[score.passed]
        if _is_excused(score, [other for name, other in rows if name == model]):
            verdict = ""
        return [model, score.task, f"{score.samples:,}", score.metric, *shown, verdict]

    header = "Model", "Task", "Samples", "Metric", "Score", "Std. error", "Reference", "Limit", "Result"
    print_table([cells(*row) for row in rows], header)
    notes = [f"Reference for {model} on {score.task}: {score.source}" for model, score in rows if score.source]
    for model, score in rows:
        if score.passed is None:
            notes.append(f"Not judged: {score.metric} of {model} on {score.task}. {score.reason}")
    notes += [f"Not run: {model}. {reason}" for model, reason in skipped.items()]
    if notes:
        print("", *map(printable, dict.fromkeys(notes)), sep="\n")
