"""As much of the Hugging Face Hub as a download needs, on loopback."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_COMMIT = "a" * 40


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        words = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        name, action = "/".join(words[:2]), words[2:]
        files = self.server.repositories.get(name)
        if files is None:
            code = "GatedRepo" if name.endswith("gated") else "RepoNotFound"
            self._reply(b"{}", 401, {"X-Error-Code": code})
        elif action[1:2] not in ([], ["main"], ["v1"], [_COMMIT]):
            self._reply(b"{}", 404, {"X-Error-Code": "RevisionNotFound"})
        elif action[:1] == ["resolve"]:
            content = files["/".join(action[2:])].read_bytes()
            self._reply(content, 200, {"ETag": _digest(content), "X-Repo-Commit": _COMMIT})
        elif action[:1] == ["tree"]:
            listing = [
                {
                    "type": "file",
                    "path": n,
                    "size": p.stat().st_size,
                    "oid": _digest(p.read_bytes()),
                }
                for n, p in files.items()
            ]
            self._reply(json.dumps(listing).encode())
        else:
            siblings = [{"rfilename": file} for file in files]
            self._reply(json.dumps({"id": name, "sha": _COMMIT, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def _reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(body))} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def local_hub(home, repositories):
    """`repositories` maps ids to {name: path}. Yields the environment that points at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.repositories = repositories
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        kept = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        address = f"http://127.0.0.1:{server.server_port}"
        yield kept | {"HF_ENDPOINT": address, "HF_HOME": str(home / "hub"), "NO_PROXY": "127.0.0.1"}
        server.shutdown()
