"""A hub of our own, and its cache filled by hand."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub
import transformers
from huggingface_hub import constants

COMMIT = "0" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.repositories` by name, or else `server.folder` as every repository."""

    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        server.requests.append(path)
        if server.mood == "stalled":
            server.closing.wait(30)
            return None
        if server.mood == "limited":
            return self.reply(429, b"")
        if server.status and server.failing in path:
            return self.reply(server.status, b"")
        repository = "/".join(path.removeprefix("/api/models").split("/")[1:3])
        if not (folder := server.repositories.get(repository, server.folder)):
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        files = {
            str(file.relative_to(folder)): file.read_bytes()
            for file in folder.rglob("*")
            if file.is_file()
        }
        if "/tree/" in path:
            tree = [
                {
                    "type": "file",
                    "path": name,
                    "size": server.sizes.get(name, len(data)),
                    "oid": self.digest(data),
                }
                for name, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            info = {"id": repository, "sha": server.commit, "siblings": siblings}
            info["cardData"] = {"license": server.licence}
            return self.reply(200, json.dumps(info).encode())
        name = unquote(path).partition("/resolve/")[2].partition("/")[2]
        if name not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        server.asked.add(name)
        return self.reply(200, files[name], {"ETag": f'"{self.digest(files[name])}"'})

    do_HEAD = do_GET

    def digest(self, data):
        return hashlib.sha1(data).hexdigest()

    def reply(self, status, body, headers=()):
        self.send_response(status)
        usual = {"Content-Length": len(body), "X-Repo-Commit": self.server.commit}
        for name, value in (usual | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def serve(folder, home, monkeypatch):
    """On loopback, with an empty cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder = folder
    server.repositories, server.requests = {}, []
    server.licence = "mit"
    server.sizes = {}  # that it lists in place of a file's own
    server.mood, server.commit, server.asked = "well", "1" * 40, set()
    server.status, server.failing = None, ""  # the answer to every path that holds this text
    server.closing = threading.Event()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    use_own_stores(home, monkeypatch)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)  # it keeps the first address
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def use_own_stores(home, monkeypatch):
    """Of the hub, LM Studio and Ollama, also for subprocesses."""
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setenv("HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))


def store(name, *files):
    """As the hub's library does, with links to blobs. Returns the snapshot's folder."""
    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    snapshot = repository / "snapshots" / COMMIT
    for folder in (snapshot, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True, exist_ok=True)
    (repository / "refs/main").write_text(COMMIT)
    for file in files:
        (snapshot / file.name).symlink_to(
            shutil.copy(file, repository / "blobs" / f"of-{file.name}")
        )
    return snapshot
