import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAPPED = ["configs", "custom_ops", "transforms"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the sdist, from a copy, so that the checkout gets no build files."""
    pytest.importorskip("build.env")
    copy = tmp_path_factory.mktemp("source")
    for name in ["autodeploy", *MAPPED]:
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["pyproject.toml", "README.md"]:
        shutil.copy(ROOT / name, copy)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=copy, check=True)
    [file] = copy.glob("dist/*.whl")
    with zipfile.ZipFile(file) as archive:
        yield archive


def test_the_wheel_holds_every_source_file_under_autodeploy(wheel):
    def files(folder):
        found = (file for file in (ROOT / folder).rglob("*") if file.is_file() and "__pycache__" not in file.parts)
        return {file.relative_to(ROOT).as_posix() for file in found}

    expected = files("autodeploy") | {f"autodeploy/{file}" for folder in MAPPED for file in files(folder)}
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_the_wheel_runs_beside_a_users_own_modules(wheel, tmp_path):
    wheel.extractall(tmp_path)
    for name in MAPPED:
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    arguments = [
        "generate",
        "openai-community/gpt2",
        "A, B, C, D,",
        "--temperature=0",
        "--max-tokens=2",
        "--max-seq-len=64",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "autodeploy", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout == " E,\n", result.stderr
