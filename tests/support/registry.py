"""A stand-in for Ollama's registry, on loopback. It redirects a blob's request, as Ollama's client expects."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import contextmanager, suppress


class Registry:
    def __init__(self):
        self.manifests = {}  # by the end of their URL
        self.blobs = {}  # by digest
        self.failures = []  # the statuses to answer with first
        self.ignores_ranges = False
        self.headers = []  # of each request
        self.fetched = []  # each blob that was sent, and the byte that it began at

    def publish(self, name, **layers):
        """Publish layers, by their roles, under a name such as library/tiny:latest. Return the manifest."""
        listed = [self._add(f"application/vnd.ollama.image.{role}", data) for role, data in layers.items()]
        config = self._add("application/vnd.docker.container.image.v1+json", b'{"model_format": "gguf"}')
        manifest = {"schemaVersion": 2, "config": config, "layers": listed}
        self.manifests[name.replace(":", "/manifests/")] = manifest
        return manifest

    def _add(self, media_type, data):
        self.blobs[digest_of(data)] = data
        return {"mediaType": media_type, "digest": digest_of(data), "size": len(data)}


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        registry = self.server.registry
        registry.headers.append(dict(self.headers))
        if registry.failures:
            return self._send(registry.failures.pop(0))
        manifest = registry.manifests.get(self.path.removeprefix("/v2/"))
        if manifest is not None and self.headers["Accept"] == "application/vnd.docker.distribution.manifest.v2+json":
            return self._send(200, manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode())
        if blob := re.fullmatch(r"/v2/[^/]+/[^/]+/blobs/(.+)", self.path):
            return self._send(307, Location=f"/storage/{blob[1]}")
        digest = self.path.removeprefix("/storage/")
        if digest not in registry.blobs:
            return self._send(404, b'{"errors": [{"code": "MANIFEST_UNKNOWN"}]}')
        start = 0 if registry.ignores_ranges else int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        registry.fetched.append((digest, start))
        data = registry.blobs[digest]
        if start:
            return self._send(206, data[start:], **{"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"})
        return self._send(200, data)

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):  # a client may want only a header
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def local_registry(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.registry = Registry()
        monkeypatch.setenv("WARMLM_OLLAMA_REGISTRY", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield server.registry
        finally:
            server.shutdown()
