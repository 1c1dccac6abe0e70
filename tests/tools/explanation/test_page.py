import html
import json
import os
import re
import shutil
import subprocess

import pytest

from autodeploy.compiler.planner import plan
from autodeploy.configs.layers import load_config
from autodeploy.tools.explanation.layers import ranges
from autodeploy.tools.explanation.page import page
from autodeploy.tools.explanation.report import report
from tests.tiny import tiny_config

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
NAME = "<b id=x>A & 'B'"
PLUGIN = f"""
from autodeploy import transform

@transform
def rename_sources(program):
    {NAME!r}
    for node in program.graph.nodes:
        node.meta["source"] = {NAME!r}
    return 0
"""
# The page allows no script, so one in a frame around it clicks each transform and looks.
PROBE = """
<iframe width="1400" height="900" srcdoc="{page}" onload="
  const page = this.contentDocument, all = (query, under = page) => [...under.querySelectorAll(query)];
  const seen = {{title: page.querySelector('h1').textContent, injected: all('#x').length, stages: {{}}}};
  seen.bar = all('.bar div').map(part => part.getBoundingClientRect().width);
  for (const row of all('label.row')) {{
    row.click();
    const shown = all('.stage').filter(stage => stage.offsetHeight), first = shown[0].querySelector('details[open]');
    const marked = side => first ? all(side + ' .marked text:first-of-type', first).map(text => text.textContent) : [];
    const boxes = first ? all('g', first) : [], width = (box, tag) => all(tag, box).map(each => each.getBBox().width);
    seen.stages[row.querySelector('b').textContent.trim()] = {{
      shown: shown.map(stage => stage.querySelector('h2').textContent),
      parts: all('summary', shown[0]).map(part => part.textContent.trim()),
      before: marked('.before'),
      after: marked('.after'),
      overflows: boxes.some(box => Math.max(...width(box, 'text')) > width(box, 'rect')[0]),
    }};
  }}
  document.body.textContent = JSON.stringify(seen);
"></iframe>
"""


@pytest.fixture(scope="module")
def markup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page") / NAME
    tiny_config("gemma2", layer_types=["sliding_attention"] * 3 + ["full_attention"]).save_pretrained(folder)
    (folder / "plugin.py").write_text(PLUGIN)
    transforms = {"rename_sources": {"before": "normalize_sliding_window"}}
    settings = {"plugins": [folder / "plugin.py"], "transforms": transforms}
    return page(report(plan(str(folder), load_config(str(folder), None, settings), memory=8 << 30)))


def test_the_page_fetches_nothing_and_names_stay_text(markup):
    assert not re.search(r"<script|<link|<img|\b(src|href)=|@import|url\((?!#)", markup)
    assert "<b id=x>" not in markup
    assert NAME in html.unescape(markup)


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_in_a_browser_each_transform_shows_its_own_marked_graphs(markup, tmp_path):
    (tmp_path / "probe.html").write_text("<meta charset=utf-8>" + PROBE.format(page=html.escape(markup)), "utf-8")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    command = [
        CHROMIUM,
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'user'}",
    ]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    command += ["--dump-dom", (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))

    assert (seen["title"].endswith(NAME), seen["injected"]) == (True, 0)
    assert len(seen["bar"]) == 5  # weights, working memory, two pools, and what is left
    assert all(stage["shown"] == [name] and not stage["overflows"] for name, stage in seen["stages"].items())
    caching, norms = seen["stages"]["insert_cached_attention"], seen["stages"]["fuse_norms"]
    assert (caching["before"], caching["after"]) == (["attention"], ["write_kv", "cached_attention"])
    assert caching["parts"] == ["Layer 1 stands for 3 layers: 0\N{EN DASH}2", "Layer 3"]
    assert (norms["before"].count("rsqrt"), norms["after"]) == (4, ["norm"] * 4)
    assert seen["stages"]["gather_logits"]["parts"] == ["Outside the layers"]
    assert seen["stages"]["rename_sources"]["parts"] == []


def test_runs_of_layers_are_folded():
    assert ranges([0, 1, 2, 4, 6, 7]).replace("\N{EN DASH}", "-") == "0-2, 4, 6-7"
