"""A stand-in for the Hub on loopback, for this process and for those that it starts."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants, hf_api

COMMIT = "a" * 40
_PATH = re.compile(r"/(api/models/)?([^/]+/[^/?]+)(?:/(tree|resolve|revision)/[^/?]+/?([^?]*))?.*")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        api, repository, action, name = _PATH.fullmatch(self.path).groups()
        hub, status, code, body = self.server, 200, "", b""
        hub.asked.append((self.command, repository, name))
        if repository in hub.held:
            hub.held[repository].wait(120)
        if (folder := hub.folders.get(repository)) is None:
            status, code = 401, "GatedRepo" if repository == "acme/gated" else "RepoNotFound"
        elif action == "tree":
            sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
            entries = [{"type": "file", "oid": "0", "path": n, "size": s} for n, s in sizes.items()]
            body = json.dumps(entries).encode()
        elif api:
            body = json.dumps({"id": repository, "sha": COMMIT}).encode()
        elif name in hub.refused and self.command == "GET" and not self.headers["Range"]:
            status = 403
        elif (folder / name).exists():
            body = (folder / name).read_bytes()
        else:
            status, code = 404, "EntryNotFound"
        if span := status == 200 and self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            status, body = 206, body[first : last + 1]
        if status == 200 and self.command == "GET" and not api:
            hub.downloaded.append(name)
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_hub(monkeypatch, cache):
    """It serves `folders`, by repository. One in `held` answers once its event is set."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.folders, hub.held, hub.asked, hub.downloaded = {}, {}, [], []
        hub.refused = set()  # files of which only a part can be had
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        try:
            yield hub
        finally:
            for event in hub.held.values():
                event.set()
            hub.shutdown()
