"""Start `autodeploy serve` for a benchmark, and read its metrics."""

import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

AUTODEPLOY = [sys.executable, "-m", "autodeploy"]


@contextmanager
def serving(model: str, settings: list[str]) -> Iterator[tuple[str, int]]:
    """Gives the server's URL and process id."""
    command = [*AUTODEPLOY, "serve", model, "--port=0", *settings]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if ready := re.match(r"Serving .* at (\S+)", line):
                    break
            else:
                sys.exit("The server did not start.")
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            yield ready[1], process.pid
        finally:
            process.kill()


def session(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(600))


async def metric(http: aiohttp.ClientSession, name: str) -> float:
    async with http.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return sum(sample.value for family in families for sample in family.samples if sample.name == f"autodeploy:{name}")
