"""A Hugging Face hub on loopback that holds org/model, and fails as it is told to."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40
REFUSALS = {"org/gated": (403, "GatedRepo"), "org/old": (404, "RevisionNotFound")}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        model = "/".join(path.removeprefix("/api/models").split("/")[1:3])
        if hub.fault == "silent":
            hub.closed.wait()
        elif hub.fault == "hangs up":
            pass
        elif hub.fault == "down":
            self.answer(503)
        elif model != "org/model":
            status, code = REFUSALS.get(model, (404, "RepoNotFound"))
            self.answer(status, headers={"X-Error-Code": code})
        elif "/resolve/" in path:
            self.download(hub.files[path.rpartition("/")[2]])
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(name.encode() + data)}
                for name, data in hub.files.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        else:
            siblings = [{"rfilename": name} for name in hub.files]
            self.answer(200, json.dumps({"id": model, "sha": COMMIT, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def download(self, data):
        hub, headers = self.server, {"X-Repo-Commit": COMMIT, "ETag": digest(data), "Content-Length": len(data)}
        self.answer(200, b"" if hub.fault else data, headers)
        if hub.fault == "stalls downloads" and self.command == "GET":
            hub.stalled.set()
            hub.closed.wait()

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def stand_in_hub(files):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.files, hub.fault, hub.url = files, None, f"http://127.0.0.1:{hub.server_port}"
        hub.stalled, hub.closed = threading.Event(), threading.Event()
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closed.set()
            hub.shutdown()
