"""autodeploy check"""

import os
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from autodeploy.cli.gate import Gate, JunitFile, Subject, WholeRegistry
from autodeploy.cli.options import AsJson, Target, start
from autodeploy.cli.terminal import print_json, print_table
from autodeploy.configs.paths import file_in
from autodeploy.configs.registry import FOLDER, Entry
from autodeploy.configs.schema import Config
from autodeploy.errors import ConfigError
from autodeploy.tools.junit import Case

if TYPE_CHECKING:
    from autodeploy.tools.check import Report

_CASE = "matches transformers"


def check(
    target: Target,
    length: Annotated[int, typer.Option(min=1, help="The longest prompt. Go past any sliding window.")] = 600,
    registry: WholeRegistry = False,
    junit: JunitFile = None,
    as_json: AsJson = False,
) -> None:
    """Compare the compiled model with transformers, and exit 1 on a mismatch.

    With --load-format dummy both get the same random weights, and none are downloaded.
    """
    gate = Gate("check", target, registry, junit)
    reports: dict[str, Report] = {}

    def judge(subject: Subject) -> list[Case]:
        from autodeploy.tools import check

        report = check.check(start(_tested_config(subject) if registry else target.config), length)
        reports[subject.name] = report
        return [Case(subject.name, f"{_CASE}: {report.measure}", _figures(report), failed=not report.passed)]

    for subject in gate.subjects():
        gate.run(subject, partial(judge, subject), [_CASE])
    passed = gate.finish()
    if registry:
        _print_cases(gate.cases, reports, passed, as_json)
    else:
        for report in reports.values():
            _print_report(report, as_json)
    raise typer.Exit(0 if passed else 1)


def _tested_config(subject: Subject) -> Config:
    config = subject.config(subject.entries)
    entry = subject.entries[-1]
    if not entry.test.random_weights:
        return config
    folder = _config_folder(entry, entry.test.random_weights)
    changes = {"model": folder, "revision": None} if folder else {}
    changes |= {"tokenizer": None, "chat_template": None}
    return config.model_copy(update={**changes, "load_format": "dummy", "skip_tokenizer_init": True})


def _config_folder(entry: Entry, name: str) -> str | None:
    """Ours are in the checkout's tests. A wheel has none of them, and reads the model's config from the hub."""
    for parent in entry.folder, FOLDER.resolve().parent / "tests" / "models":
        if os.path.isdir(folder := file_in(parent, name)):
            return folder
    if entry.folder != FOLDER:
        raise ConfigError(f"{entry.origin('test.random_weights')}: there is no folder {name} beside the registry.")
    return None


def _figures(report: "Report") -> str:
    return f"{report.error:.2g} against float32, with {report.allowed:.2g} allowed"


def _print_cases(cases: list[Case], reports: dict[str, "Report"], passed: bool, as_json: bool) -> None:
    if as_json:
        rows = [
            {"model": case.model, "passed": not case.failed, "message": case.message}
            | (asdict(reports[case.model]) if case.model in reports else {})
            for case in cases
        ]
        print_json({"models": rows, "passed": passed})
    else:
        header = "Model", "Check", "Result", "Detail"
        print_table(
            [(case.model, case.name, "FAIL" if case.failed else "pass", case.message) for case in cases], header
        )


def _print_report(report: "Report", as_json: bool) -> None:
    if as_json:
        print_json({**asdict(report), "passed": report.passed})
        return
    print_table(
        [
            ("Result", "matches transformers" if report.passed else "DIFFERS from transformers"),
            ("Prompt lengths", ", ".join(map(str, report.prompt_lengths))),
            (report.quantity.capitalize(), f"{report.compared:,}, in {report.dtype}"),
            (report.measure.capitalize(), _figures(report)),
            *([("Images", report.images)] if report.images else []),
            *_ledger_rows(report),
            *report.chat_format.items(),
        ]
    )


def _ledger_rows(report: "Report") -> list[tuple[str, str]]:
    if report.used_tensors is None:
        return []
    unused = [f"{len(keys):,} {reason}, such as {keys[0]}" for reason, keys in report.unused_tensors.items()]
    return [("Tensors used", f"{report.used_tensors:,}"), *(("Tensors unused", line) for line in unused)]
