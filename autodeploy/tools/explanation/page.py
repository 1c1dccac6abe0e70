"""A report as one HTML page, with no script and nothing to fetch."""

import inspect
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from pydantic import ByteSize

from autodeploy.compiler.compiler import Rewrite
from autodeploy.compiler.planner import Plan
from autodeploy.compiler.verify.changes import Changes
from autodeploy.tools.explanation.drawing import Drawing, Painter
from autodeploy.tools.explanation.layers import OUTSIDE, fold, ranges
from autodeploy.tools.explanation.report import Report


class Figure(NamedTuple):
    title: str
    stands_for: str
    before: Drawing
    after: Drawing


def page(report: Report) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["size"] = lambda count: ByteSize(count).human_readable(separator=" ")
    environment.filters["number"] = "{:,}".format
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    groups = fold(report.rewrites[0].before.graph)
    stages = [
        {**facts, "about": _summary(rewrite.stage.function), "figures": _figures(rewrite, groups)}
        for facts, rewrite in zip(report.facts["transforms"], report.rewrites, strict=True)
    ]
    faulty = [stage for stage in stages if stage["verify"] and stage["verify"]["fault"]]
    busiest = max(stages, key=lambda stage: stage["nodes_before"] - stage["nodes_after"])
    shown = [*faulty, busiest][0]["name"]
    return template.render(report.facts, stages=stages, shown=shown, memory=_memory(report.plan), fixed=report.fixed())


def _summary(function: object) -> str:
    return (inspect.getdoc(function) or "").partition("\n\n")[0]


def _figures(rewrite: Rewrite, groups: list[list[int]]) -> list[Figure]:
    """One layer of each kind that the transform changed, then what lies outside the layers."""
    old = rewrite.before.graph
    new = rewrite.after.graph
    added = {node.name for node in Changes(old, new).rewritten}
    kept = {node.name for node in new.nodes} - added
    painters = Painter(rewrite.before, {node.name for node in old.nodes} - kept), Painter(rewrite.after, added)
    figures = []
    for group in [*groups, [OUTSIDE]]:
        if changed := [layer for layer in group if any(painter.touches(layer) for painter in painters)]:
            layer = changed[:2][-1]  # the first layer begins differently
            title = "Outside the layers" if layer == OUTSIDE else f"Layer {layer}"
            stands_for = f"stands for {len(changed)} layers: {ranges(changed)}" if len(changed) > 1 else ""
            figures.append(Figure(title, stands_for, *(painter.draw(layer) for painter in painters)))
    return figures


def _memory(plan: Plan) -> list[dict[str, Any]]:
    parts = [("Weights", plan.weight_bytes, "weights"), ("Working memory", plan.working_bytes, "working")]
    for index, pool in enumerate(plan.pools):
        window = f" {pool['window']:,}" if pool["window"] else ""
        parts.append(
            (f"{pool['kind'].capitalize()}{window} pool, {pool['layers']} layers", pool["bytes"], f"pool{index % 3}")
        )
    if plan.memory:
        parts.append(("Left free", max(0, plan.memory - sum(size for _, size, _ in parts)), "free"))
    return [{"name": name, "bytes": size, "style": style} for name, size, style in parts]
