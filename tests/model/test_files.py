"""Hub errors, from a stand-in hub on loopback, so that huggingface_hub's own client classifies them."""

import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from autodeploy import CheckpointError
from autodeploy.model import files


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, code = {"gated": (403, "GatedRepo"), "old": (404, "RevisionNotFound")}.get(
            self.path.split("/")[4], (404, "RepoNotFound")
        )
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def use_hub(monkeypatch, tmp_path):
    def use(port):
        download = partial(huggingface_hub.snapshot_download, endpoint=f"http://127.0.0.1:{port}", cache_dir=tmp_path)
        monkeypatch.setattr(files, "snapshot_download", partial(download, token=False))

    return use


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("org/gated", "is gated.*hf auth login"),
        ("org/mispelt", "Check the spelling"),
        ("org/old", "no revision 'v9'"),
        ("not a/valid/id", "Check the spelling"),
    ],
)
def test_each_refusal_has_its_own_message(use_hub, model, message):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_hub(server.server_port)
        with pytest.raises(CheckpointError, match=message):
            files.locate(model, "v9", with_code=False)
        server.shutdown()


def test_an_unreachable_hub(use_hub):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        use_hub(not_listening.getsockname()[1])
        with pytest.raises(CheckpointError, match=r"cannot be reached.*local folder"):
            files.locate("org/model", None, with_code=False)


def test_paths_that_hold_no_model(tmp_path):
    with pytest.raises(CheckpointError, match="is not a folder"):
        files.locate(str(tmp_path / "absent"), None, with_code=False)
    with pytest.raises(CheckpointError, match=r"has no config\.json"):
        files.locate(str(tmp_path), None, with_code=False)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"config\.json cannot be read"):
        files.locate(str(tmp_path), None, with_code=False).read_json("config.json")
