"""autodeploy eval"""

from dataclasses import asdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autodeploy.cli.input_file import parse_line, read_lines
from autodeploy.cli.options import AsJson, Target
from autodeploy.cli.terminal import print_json, print_table
from autodeploy.configs import registry as known_models
from autodeploy.errors import CheckpointError, ConfigError, RequestError

if TYPE_CHECKING:
    from autodeploy.tools.evaluation.scores import Score

_DEFAULT_TASK = "lambada_openai"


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
    registry: Annotated[bool, typer.Option("--registry", help="Score every model in the registry, not MODEL.")] = False,
    as_json: AsJson = False,
) -> None:
    """Measure accuracy through lm-eval. Exits 1 if a score is worse than the registry's reference."""
    if bool(target.argument) == registry:
        raise ConfigError("Give either a MODEL or --registry.")
    if data and tasks and len(tasks) > 1:
        raise ConfigError("--data holds the documents of one task. Give --task once.")
    documents = _read_documents(data) if data else None
    if not find_spec("lm_eval"):
        raise ConfigError("eval needs lm-eval. Install the extra: pip install '.[eval]' in the clone.")
    from autodeploy.tools.evaluation.tasks import Tasks, digest

    load = cache(lambda *names: Tasks(list(names), documents, num_fewshot))
    scores: dict[str, list[Score]] = {}
    skipped: dict[str, str] = {}
    for entry in (
        known_models.entries()
        if registry
        else known_models.entries_for(target.model, None) or [known_models.Entry(name=target.model)]
    ):
        known = [] if data else [reference.task for reference in entry.references]
        names = tasks or known or [_DEFAULT_TASK]
        if registry and not any(reference.task in names for reference in entry.references):
            skipped[entry.name] = f"It has no reference for {' or '.join(names)}."
            continue
        loaded = load(*names)  # first: a mistake in a task should not wait for the weights
        try:
            llm = Target(target.argument or entry.name, target.settings).start()
        except (CheckpointError, ConfigError) as error:
            if not registry:
                raise
            skipped[entry.name] = str(error)
            continue
        with llm:
            scores[entry.name] = loaded.score(llm, limit, entry.references)

    rows = [(model, score) for model, own in scores.items() for score in own]
    if as_json:
        records = [{"model": model, **asdict(score)} for model, score in rows]
        print_json({"scores": records, "skipped": skipped, "first_document": documents and digest(documents[0])})
    else:
        _print(rows, skipped)
    if not scores:
        raise ConfigError("Every model in the registry was skipped, so nothing was checked.")
    if any(score.passed is False for _, score in rows):
        raise typer.Exit(1)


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


def _print(rows: list[tuple[str, "Score"]], skipped: dict[str, str]) -> None:
    def cells(score: "Score") -> list[str]:
        numbers = score.value, score.stderr, score.reference, score.limit
        verdict = {True: "pass", False: "FAIL", None: ""}[score.passed]
        shown = ["" if number is None else f"{number:.4f}" for number in numbers]
        return [score.task, f"{score.samples:,}", score.metric, *shown, verdict]

    header = "Model", "Task", "Samples", "Metric", "Score", "Std. error", "Reference", "Limit", "Result"
    print_table([(model, *cells(score)) for model, score in rows], header)
    sources = {f"Reference for {model} on {score.task}: {score.source}": None for model, score in rows if score.source}
    if notes := [*sources, *(f"Skipped {model}: {reason}" for model, reason in skipped.items())]:
        print("", *notes, sep="\n")
