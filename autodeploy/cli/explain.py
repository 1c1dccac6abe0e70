"""autodeploy explain"""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autodeploy.cli.options import AsJson, Target
from autodeploy.cli.output_file import replacing
from autodeploy.cli.plan import GpuName, Memory, make_plan, print_plan
from autodeploy.cli.terminal import print_json, print_table, say
from autodeploy.errors import ConfigError

if TYPE_CHECKING:
    from autodeploy.tools.explanation.report import Report


def explain(
    target: Target,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Also write a page that draws the graphs.")
    ] = None,
    gpu: GpuName = None,
    memory: Memory = None,
    as_json: AsJson = False,
) -> None:
    """Show what each transform did. Needs no weights, except with --verify, which exits 1 on a mismatch."""
    if html and not html.parent.is_dir():
        raise ConfigError(f"Cannot write {html}: there is no folder {html.parent}. Create it.")
    if html and not importlib.util.find_spec("graphlay"):
        raise ConfigError("--html needs the package graphlay. Install autodeploy-fx[html], or leave the flag out.")
    plan = make_plan(target, gpu, memory)
    from autodeploy.compiler import compiler
    from autodeploy.tools.explanation.report import report

    result = report(plan)
    if as_json:
        print_json(result.facts)
    else:
        _print(result)
    if html:
        from autodeploy.tools.explanation.page import page

        with replacing(html) as file:
            file.write(page(result).encode(errors="replace"))
    guilty = [each for each in result.facts["transforms"] if each["verify"] and each["verify"]["fault"]]
    for each in guilty:
        say(compiler.mismatch_message(each["name"], each["verify"]["fault"]))
    if guilty:
        raise typer.Exit(1)


def _print(report: "Report") -> None:
    facts = report.facts
    header = "Transform", "Matches", "Nodes before", "Nodes after", "Time"
    print_table(map(_row, facts["transforms"]), (*header, "Verified") if report.plan.config.verify else header)
    print()
    if facts["generated"]:
        rows = [(" ".join(each["ops"]), f"{each['count']:,}", each["source"] or "") for each in facts["generated"]]
        print_table(rows, ("Generated kernel", "Count", "From"))
        print()
    unfused = [(entry["op"], f"{entry['count']:,}", ", ".join(entry["sources"])) for entry in facts["unfused"]]
    print_table(unfused, ("Left unfused", "Count", "From"))
    print()
    print_plan(report.plan)
    print()
    print_table(report.fixed())


def _row(transform: dict[str, Any]) -> list[str]:
    counts = (f"{transform[key]:,}" for key in ("matches", "nodes_before", "nodes_after"))
    row = [transform["name"], *counts, f"{1000 * transform['seconds']:,.0f} ms"]
    if not (verdict := transform["verify"]):
        return row
    if verdict["fault"]:
        return [*row, f"DIFFERS at {verdict['node']}"]
    return [
        *row,
        f"{verdict['compared']:,} compared, at most {verdict['worst']:.0%} of the bound"
        if verdict["compared"]
        else "-",
    ]
