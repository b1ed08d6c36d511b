"""A stand-in for the Hugging Face Hub, on loopback, which serves folders as repositories."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import contextmanager, suppress
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants


class Hub:
    def __init__(self):
        self.repos = {}  # folders, by name
        self.listed = {}  # what a search says about each repository that it can find
        self.described_commit = None  # a mirror's may be newer than its files
        self.failures = {}  # the statuses to answer with first, by a word in the path
        self.requests = 0
        self.fetched = []  # each file that was sent, and the byte that it began at

    def files(self, repo):
        folder = self.repos[repo]
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def search(self, query):
        entries = [
            {"id": name, **{key: value for key, value in entry.items() if key in query["expand"]}}
            for name, entry in self.listed.items()
            if query["search"][0] in name and set(query.get("filter", ())) <= set(entry.get("tags", ()))
        ]
        return sorted(entries, key=lambda entry: -entry.get("downloads", 0))[: int(query["limit"][0])]


def _etag(name, data):
    return (hashlib.sha256 if name.endswith((".safetensors", ".gguf")) else hashlib.sha1)(data).hexdigest()


def _listed(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    large = {"lfs": {"oid": _etag(name, data), "size": len(data), "pointerSize": 130}}
    return entry | large if name.endswith((".safetensors", ".gguf")) else entry


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        hub.requests += 1
        if self.path.startswith("/api/models?"):
            return self._send(200, json.dumps(hub.search(parse_qs(urlsplit(self.path).query))).encode(), {})
        api, repo, rest = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(.*)", unquote(urlsplit(self.path).path)).groups()
        if repo not in hub.repos:
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        files = hub.files(repo)
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        for word, statuses in hub.failures.items():
            if statuses and word in f"{self.command} {self.path}":
                return self._send(statuses.pop(0), b"", {})
        if hub.described_commit and hub.described_commit in rest:
            return self._send(404, b"", {})
        if api:
            description = {"id": repo, "sha": hub.described_commit or commit}
            reply = [_listed(*each) for each in files.items()] if rest.startswith("/tree") else description
            return self._send(200, json.dumps(reply).encode(), {})
        name = rest.split("/", 3)[3]
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        if self.command == "GET":
            hub.fetched.append((name, start))
        headers = {"X-Repo-Commit": commit, "ETag": _etag(name, files[name])}
        return self._send(206 if start else 200, files[name][start:], headers)

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client may want only a header
                self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def local_hub(monkeypatch, cache):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("OLLAMA_MODELS", str(cache.with_name("ollama")))
        monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 2**16)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
