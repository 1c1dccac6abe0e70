"""autodeploy check"""

from dataclasses import asdict
from typing import Annotated

import typer

from autodeploy.cli.options import AsJson, Target
from autodeploy.cli.terminal import print_json, print_table


def check(
    target: Target,
    length: Annotated[int, typer.Option(min=1, help="The longest prompt. Go past any sliding window.")] = 600,
    as_json: AsJson = False,
) -> None:
    """Compare the compiled model with transformers, and exit 1 on a mismatch.

    With --load-format dummy both get the same random weights, and none are downloaded.
    """
    from autodeploy.tools import check

    report = check.check(target.start(), length)
    if as_json:
        print_json({**asdict(report), "passed": report.passed})
    else:
        print_table(
            [
                ("Result", "matches transformers" if report.passed else "DIFFERS from transformers"),
                ("Prompt lengths", ", ".join(map(str, report.prompt_lengths))),
                ("Log-probabilities", f"{report.compared:,}, in {report.dtype}"),
                (report.measure.capitalize(), f"{report.error:.2g} against float32, with {report.allowed:.2g} allowed"),
            ]
        )
    raise typer.Exit(0 if report.passed else 1)
