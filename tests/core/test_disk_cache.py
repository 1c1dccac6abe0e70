"""An entry that was made from other source code is never used."""

import shutil

import pytest

from autodeploy import custom_ops
from autodeploy.custom_ops.launch import nvrtc
from tests.helpers import open_source


@pytest.fixture
def ops(monkeypatch, tmp_path):
    """A copy of custom_ops/, which the keys then read in its place."""
    copy = shutil.copytree(nvrtc.SOURCES, tmp_path / "custom_ops", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(nvrtc, "SOURCES", copy)
    monkeypatch.setattr(custom_ops, "__file__", str(copy / "__init__.py"))
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))
    return copy


def append(file, line):
    file.write_text(f"{file.read_text()}{line}\n")


def test_an_edit_to_an_op_is_traced_anew(tiny, ops, tmp_path):
    def entries_after_a_start():
        open_source(tiny("llama", num_hidden_layers=1)[0])
        return len(list((tmp_path / "cache" / "graphs").iterdir()))

    assert entries_after_a_start() == entries_after_a_start() == 1
    append(ops / "attention" / "attention.py", "# An edit.")
    assert entries_after_a_start() == 2


@pytest.mark.parametrize("edited", ["experts/mix_experts.cu", "csrc/common.cuh"])
def test_an_edit_to_a_kernel_or_a_header_is_compiled_anew(ops, edited):
    def compiled():
        return nvrtc.compile_cubin("mix_experts.cu", "sm_80", {"BF16": 1, "TOP_K": 2, "WEIGHT_BYTES": 4})

    assert compiled().startswith(b"\x7fELF")
    append(ops / edited, "#error An edit.")
    with pytest.raises(RuntimeError, match="An edit"):
        compiled()
