import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from autodeploy import ConfigError
from autodeploy.configs import registry
from autodeploy.configs.registry import Reference
from autodeploy.configs.yaml_edit import put
from autodeploy.configs.yaml_file import parse_yaml
from autodeploy.tools.evaluation.record import with_references

NEW = Reference(task="t", scores={"acc": 0.5, "ppl": 1e20}, samples=9, source="a: b", first_document="12345e678901")
FILES = [
    "",
    "# Only a comment",
    "---\n",
    "models:",
    "models:  # none yet\n  # - name: x/y\n",
    "models: []\n",
    "[]",
    "- name: a/b\n",
    "models:\n- name: a/b  # ours\n\n# The other\n- name: c/d",
    "models:\n    -   name: 'A/B'\n        references:  # soon\n        test: {task: generate}\n...\n",
    "models: [{name: c/d}, {name: a/b, references: []},]  # flow",
    '{"models": [\n  {"name": "a/b"}\n]}',
    "models:\n  - name: a/b\n    references:\n      - task: other\n        # why\n  - name: c/d  # é😀\n",
    "models:\n  - name: a/b\n    references:\n      - {task: t, limit: 5}  # to record\n",
    "- name: a/b\n  references:\n  - task: t\n    scores:\n      acc: 0.1  # low\n    samples: 3\n    source: |\n"
    "      an old\n      one\n# next\n- name: c/d\n",
    "- name: a/b\n  references:\n  - task: t\n    scores:\n      old: 0.1\n    # kept\n    samples: 3\n    source: s\n",
    "- name: c/d\n  settings: &small\n    max_batch_size: 2\n- name: a/b\n  settings: *small\n",
]


@pytest.mark.parametrize("text", FILES, ids=range(len(FILES)))
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_recording_keeps_a_files_comments_order_and_encoding(tmp_path, text, encoding, newline):
    file = tmp_path / "registry.yaml"
    content = text.replace("\n", newline).encode(encoding)
    before = registry.parse(parse_yaml(content, "before"), file)
    file.write_bytes(with_references(content, file, "a/b", [NEW]))
    after = registry.entries(file)
    assert registry.find("a/b", after).references[-1] == NEW
    assert [entry.name for entry in after][: len(before)] == [entry.name for entry in before]
    written = file.read_bytes().decode(encoding)
    assert comments(written) == comments(text)
    assert "\n" not in text or set(re.findall(r"\r\n?|\n", written)) == {newline}
    assert with_references(file.read_bytes(), file, "a/b", [NEW]) == file.read_bytes()


def comments(text):
    return [line.partition("#")[2] for line in text.splitlines() if "#" in line]


def test_an_edit_that_would_reach_another_entry_is_refused(tmp_path):
    content = b"- name: a/b\n  references: &both\n  - task: t\n- name: c/d\n  references: *both\n"
    with pytest.raises(ConfigError, match="Write out the YAML aliases"):
        with_references(content, tmp_path / "registry.yaml", "a/b", [NEW])


WORDS = st.text("a1e.-: #'\"\né", max_size=4)


@given(st.dictionaries(st.sampled_from("abc"), WORDS | st.lists(WORDS, max_size=2)), WORDS, st.booleans())
def test_any_text_is_put_as_text(data, value, flow):
    text = put(yaml.safe_dump({"x": data, "y": 1}, default_flow_style=flow), ["x", "b"], value)
    expected = yaml.safe_load(text)
    assert expected == {"x": data | {"b": value}, "y": 1}
    assert parse_yaml(text, "edited").data["x"]["b"] == value
