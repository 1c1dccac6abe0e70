"""Makes .venv, or brings it up to date with pyproject.toml. Arguments name the extras to install."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
# Named in full, since among ordinary sources a range would prefer a newer CUDA build.
CPU_TORCH = "torch==2.13.0+cpu"
# The tests hold drafters against these. Their own requirements would bring an older transformers and torchaudio.
REFERENCES = "speculators==0.9.0", "hs-connectors==0.9.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def main(extras: list[str]) -> None:
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    stamp = VENV / "-".join(["installed", *extras])
    wanted = f"{ROOT}\n{project}"  # an editable install remembers where the checkout was
    if PYTHON.exists() and stamp.exists() and stamp.read_text(encoding="utf-8") == wanted:
        return
    say(f"Setting up {VENV}. The first time takes a few minutes.")
    create()
    [torch] = [need for need in tomllib.loads(project)["project"]["dependencies"] if re.match(r"torch[<>=]", need)]
    if not ask("import importlib.metadata as m; print(m.version('torch'))") and not borrow_torch(torch):
        prefer_cpu_torch()
    if not pip("--editable", f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)):
        sys.exit("pip could not install AutoDeploy; its message is above.")
    if "dev" in extras and not pip("--no-deps", *REFERENCES):
        sys.exit("pip could not install the tests' references; its message is above.")
    stamp.write_text(wanted, encoding="utf-8")


def create() -> None:
    """Keeps a .venv that is already there, whatever made it."""
    try:
        if not PYTHON.exists():
            venv.create(VENV, symlinks=True)
        if not ask("import pip; print(pip.__version__)"):
            subprocess.run([PYTHON, "-I", "-m", "ensurepip"], stdout=subprocess.DEVNULL, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Cannot set up {VENV}: {error}\nRemove it and try again. Debian and Ubuntu need python3-venv.")


def borrow_torch(requirement: str) -> bool:
    """Lets .venv see the packages beside this interpreter's torch, which stay as they are.

    --system-site-packages would miss those of an active virtual environment.
    """
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return False
    oldest, beyond = releases(requirement)
    if not oldest <= releases(torch.version)[0] < beyond:
        say(f"Your torch {torch.version} is outside {requirement}, so .venv gets its own.")
        return False
    folder = str(torch.locate_file(""))
    say(f"Keeping your torch {torch.version} in {folder}.")
    packages = Path(ask("import sysconfig; print(sysconfig.get_path('purelib'))"))
    (packages / "borrowed-torch.pth").write_text(f"{folder}\n", encoding="utf-8")
    return True


def releases(text: str) -> list[tuple[int, int]]:
    return [(int(major), int(minor)) for major, minor in re.findall(r"(\d+)\.(\d+)", text)]


def prefer_cpu_torch() -> None:
    """On Linux the ordinary build brings gigabytes of CUDA libraries, which are of no use without a GPU."""
    if sys.platform != "linux" or has_gpu():
        return
    say("No NVIDIA GPU found, so taking torch's CPU build.")
    for source in ([], ["--index-url", CPU_INDEX, "--retries", "1", "--timeout", "20"]):
        if pip("--no-deps", *source, CPU_TORCH, silent=True):
            return
    say("torch's CPU build cannot be had here. Taking the ordinary one, which works too but is several GB.")


def has_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return tool is not None and subprocess.run([tool, "-L"], capture_output=True).stdout.startswith(b"GPU")


def ask(code: str) -> str:
    """What the code prints when .venv runs it."""
    return subprocess.run([PYTHON, "-I", "-c", code], capture_output=True, text=True).stdout.strip()


def pip(*arguments: str, silent: bool = False) -> bool:
    # Standard output is kept for the results of the command that follows, and standard input for its data.
    log = subprocess.DEVNULL if silent else sys.stderr
    command = [PYTHON, "-P", "-m", "pip", "install", "-qq", *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log).returncode == 0


def say(message: str) -> None:
    print(message, file=sys.stderr)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
