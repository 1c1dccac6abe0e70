"""scripts/environment.py, with a real .venv and a pip that only records what it is asked."""

import importlib.metadata
import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def script(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    spec = importlib.util.spec_from_file_location("environment", tmp_path / "scripts" / "environment.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    script.installs, script.fails = [], lambda arguments: False

    def pip(*arguments, silent=False):
        script.installs.append(arguments)
        return not script.fails(arguments)

    script.pip = pip
    script.create = lambda: script.venv.create(script.VENV, symlinks=True)
    return script


def test_a_torch_that_is_there_is_kept(script):
    script.main(["dev"])
    assert script.installs == [("--editable", f"{script.ROOT}[dev]"), ("--no-deps", *script.REFERENCES)]
    assert script.ask("import importlib.metadata as m; print(m.version('torch'))") == importlib.metadata.version(
        "torch"
    )


def test_it_installs_again_only_after_a_change_or_a_failure(script):
    script.main([])
    script.main([])
    assert len(script.installs) == 1
    with (script.ROOT / "pyproject.toml").open("a") as project:
        project.write("# changed\n")
    script.fails = lambda arguments: True
    with pytest.raises(SystemExit, match="pip could not install"):
        script.main([])
    script.fails = lambda arguments: False
    script.main([])
    assert len(script.installs) == 3


def test_an_unsupported_torch_is_not_kept(script, capsys):
    assert not script.borrow_torch("torch>=1.0,<1.13")
    assert "outside torch>=1.0,<1.13" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the ordinary build is the CPU build")
@pytest.mark.parametrize(("gpu", "unavailable", "attempts"), [(True, False, 0), (False, False, 1), (False, True, 2)])
def test_the_cpu_build_is_sought_only_without_a_gpu(script, capsys, gpu, unavailable, attempts):
    script.borrow_torch, script.has_gpu = lambda _: False, lambda: gpu
    script.fails = lambda arguments: unavailable and script.CPU_TORCH in arguments
    script.main([])
    assert [script.CPU_TORCH in arguments for arguments in script.installs] == [True] * attempts + [False]
    assert ("Taking the ordinary one" in capsys.readouterr().err) == unavailable
