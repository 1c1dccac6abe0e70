"""The real command, in a process of its own."""

import json
import re
import socket
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
KEY = "key-of-the-test"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARIS = [{"role": "user", "content": "What is the capital of France?"}]


def command(*arguments):
    return [sys.executable, "-m", "autodeploy", "serve", *map(str, arguments)]


def eventually(check):
    deadline = time.monotonic() + 300
    while not (value := check()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        eventually(lambda: process.poll() is not None or "Serving" in log.read_text())
        assert process.poll() is None, log.read_text()
        self.url = re.search(r"Serving .* at (\S+)", log.read_text())[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=300)

    def complete(self, prompt, extra=None, **fields):
        fields = {"model": "m", "temperature": 0} | fields
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the client's, of this endpoint
            return self.client.completions.create(prompt=prompt, extra_body=extra, **fields)

    def chat(self, messages=PARIS, extra=None, **fields):
        fields = {"temperature": 0} | fields
        return self.client.chat.completions.create(model="m", messages=messages, extra_body=extra, **fields)

    def chat_both_ways(self, summary, **fields):
        """The summary of a chat's first choice, which must not depend on streaming."""
        state = ChatCompletionStreamState()
        for chunk in self.chat(stream=True, **fields):
            state.handle_chunk(chunk)
        whole = summary(self.chat(**fields).choices[0])
        assert summary(state.current_completion_snapshot.choices[0]) == whole
        return whole

    def metric(self, name, prefix="autodeploy", **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == f"{prefix}:{name}")
        [value] = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return value

    def post_without_reading(self, body, length=None, path="/v1/completions"):
        """The socket of a request. Its small buffer soon fills."""
        connection, data = socket.socket(), json.dumps(body).encode()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", self.http.base_url.port))
        headers = f"Host: test\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {length or len(data)}"
        connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data)
        return connection


@contextmanager
def serving(log_folder, model, *arguments):
    log = log_folder / "server.log"
    common = ["--port=0", "--served-model-name=m", "--device=cpu", f"--api-key={KEY}"]
    with log.open("w") as file:
        process = subprocess.Popen(command(model, *common, *arguments), cwd=ROOT, stdout=file, stderr=file)
    try:
        yield Server(process, log)
    finally:
        process.kill()
        process.wait()
    assert "Traceback" not in log.read_text(), log.read_text()


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error
