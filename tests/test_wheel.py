import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.manual import examples

ROOT = Path(__file__).parents[1]
MAPPED = ["configs", "custom_ops", "transforms"]
USERS_TRANSFORM = """
import sys
from autodeploy import transform

@transform()
def mine(program):
    print("mine ran", file=sys.stderr)
    return 0
"""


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


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Starts the installed command in a user's folder. Its environment borrows only the dependencies."""
    environment, home = tmp_path_factory.mktemp("environment"), tmp_path_factory.mktemp("home")
    venv.create(environment, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-index", wheel.filename], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))

    (home / "transforms.py").write_text(USERS_TRANSFORM)
    (home / "configs").mkdir()
    (home / "configs" / "mine.yaml").write_text("max_seq_len: 64\nplugins: [../transforms.py]\ntransforms: {mine: {}}")
    for name in "configs/__init__.py", "custom_ops.py", "tokenizers.py":
        (home / name).write_text("raise SystemExit('the wrong module')")

    def start(*arguments):
        return subprocess.Popen(
            [environment / "bin" / "autodeploy", *arguments, "--config=configs/mine.yaml", "--device=cpu"],
            cwd=home,
            env={name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "AUTODEPLOY_API_KEY")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
        )

    return start


def test_generate(installed):
    out, err = installed(
        "generate", "openai-community/gpt2", "A, B, C, D,", "--temperature=0", "--max-tokens=2"
    ).communicate()
    assert out == " E,\n", err
    assert "mine ran" in err


def test_encode(installed):
    out, err = installed("encode", "sentence-transformers/all-MiniLM-L6-v2", "hello world").communicate()
    assert out, err
    assert json.loads(out)[:3] == pytest.approx([-0.0345, 0.0310, 0.0067], abs=1e-4)


def test_serve_answers_the_manuals_client_and_stops_at_ctrl_c(installed):
    [client] = [code for page, code in examples("python") if page == "serving.md" and "OpenAI(" in code]
    with installed("serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--port=0") as server:
        try:
            log = ""
            while "Serving" not in log:
                line = server.stderr.readline()
                assert line, log
                log += line
            names = {}
            exec(client.replace("http://127.0.0.1:8000", re.search(r"http://\S+", line)[0]), names)
            assert names["answer"].usage.prompt_tokens == 37
            assert names["answer"].choices[0].message.content
            server.send_signal(signal.SIGINT)
            out, err = server.communicate()
            assert (out, server.returncode) == ("", 130)
            # A slow machine may also log the periodic line.
            [logged] = [line for line in err.splitlines() if not line.startswith("Prompts ")]
            assert logged.startswith("POST /v1/chat/completions 200 ")
        finally:
            server.kill()
