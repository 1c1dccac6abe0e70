"""Start `autodeploy serve` for a benchmark, and read its metrics and its use of memory."""

import itertools
import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from typing import Self

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

AUTODEPLOY = [sys.executable, "-m", "autodeploy"]
# A real tokenizer and chat template on so small a model that the server's own costs show.
TINY_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 65_536}
TINY_SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1}
TINY = ["--load-format=dummy", *(f"--set=model_kwargs.{key}={value}" for key, value in TINY_SIZES.items())]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MOST_GROWTH_BYTES = 500_000_000  # of a server, by one request

_MEMORY_CAP = 2 << 30  # of growth, past which a server is killed rather than take the machine with it
_TICKS_BETWEEN_SEARCHES = 5  # for new processes


@contextmanager
def serving(model: str, settings: list[str], program: list[str] = AUTODEPLOY) -> Iterator[tuple[str, int]]:
    """Gives the server's URL and process id."""
    command = [*program, "serve", model, "--port=0", *settings]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if ready := re.match(r"Serving .* at (\S+)", line):
                    break
            else:
                sys.exit("The server did not start.")
            problems = (line for line in process.stderr if not re.match(r"[A-Z]+ /|Prompts ", line))
            threading.Thread(target=sys.stderr.writelines, args=[problems], daemon=True).start()
            yield ready[1], process.pid
        finally:
            process.kill()


class Usage:
    """What a server and its processes use within a `with` block."""

    def __init__(self, pid: int) -> None:
        self._server = psutil.Process(pid)
        self._processes = [self._server, *self._server.children()]
        self._helpers: list[psutil.Process] = []  # These begin and end within the block.
        self._seen = set(psutil.pids())
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self.grown_bytes = 0  # at the peak
        self.cpu_seconds = 0.0

    def resident_bytes(self) -> int:
        total = sum(process.memory_info().rss for process in self._processes)
        for helper in self._helpers:
            with suppress(psutil.NoSuchProcess):
                total += helper.memory_info().rss
        return total

    def __enter__(self) -> Self:
        self._bytes_before = self.resident_bytes()
        self._seconds_before = self._total_seconds()
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._watcher.join()
        self.cpu_seconds = self._total_seconds() - self._seconds_before

    def _total_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:4]) for process in self._processes)

    def _watch(self) -> None:
        for tick in itertools.count():
            if self._done.wait(0.01):
                return
            if tick % _TICKS_BETWEEN_SEARCHES == 0:
                self._find_helpers()
            self.grown_bytes = max(self.grown_bytes, self.resident_bytes() - self._bytes_before)
            if self.grown_bytes > _MEMORY_CAP:
                self._server.kill()
                return

    def _find_helpers(self) -> None:
        """Only new processes are looked at, since reading all of /proc would take the server's CPU."""
        for pid in set(psutil.pids()) - self._seen:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                if parent := next((each for each in self._processes if each.pid == process.ppid()), None):
                    if process.cmdline() == parent.cmdline():
                        continue  # Until it runs its own command, it shows its parent's memory.
                    self._helpers.append(process)
            self._seen.add(pid)


def post(url: str, path: str, body: bytes, announced: int | None = None) -> HTTPConnection:
    """Send a request, or with `announced` the start of a longer one. Closing the connection abandons it."""
    connection = HTTPConnection(url.removeprefix("http://"), timeout=600)
    with suppress(ConnectionError):  # The server may refuse before it has read all.
        connection.request("POST", path, body, {"Content-Length": str(announced or len(body))})
    return connection


def status(connection: HTTPConnection) -> int:
    """Read the whole answer."""
    with closing(connection):
        response = connection.getresponse()
        while response.read(1 << 20):
            pass
        return response.status


def as_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def session(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(600))


async def metric(http: aiohttp.ClientSession, name: str) -> float:
    async with http.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return sum(sample.value for family in families for sample in family.samples if sample.name == f"autodeploy:{name}")
