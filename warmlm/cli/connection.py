"""Finds the running server for a command, or starts one for as long as the command runs."""

import argparse
import http.client
import json
import logging
import secrets
import socket
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, urlsplit

from warmlm.cli.flags import add_flags, choose_model
from warmlm.cli.terminal import printable
from warmlm.errors import StartupError, one_line
from warmlm.json_types import JsonObject
from warmlm.settings import Settings, public_name

_ADDRESS_HELP = {
    "host": "the running server's address (127.0.0.1)",
    "port": "the running server's port (8080)",
    "unix_socket": "the running server's socket, if it has no port",
    "api_key": "the running server's key",
}
# A running server can't change these flags, so a command that is given any of them starts its own server.
_LOADING_FLAGS = (
    "--quantize --quantize-effort --kv-bits --max-seq-len --chat-template --revision --trust-remote-code --threads "
    "--memory-limit --no-mmap"
)
_ANSWER_SECONDS = 10
_GENERATION_SECONDS = 3600  # a server may be loading, or working through its queue


class ServerError(StartupError):
    """The server refused a request, or went away."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(f"{printable(message).rstrip('.')}.")
        self.status = status


@dataclass(frozen=True)
class Connection:
    url: str  # without /v1
    api_key: str | None = field(repr=False)
    unix_socket: Path | None = None

    @classmethod
    def to(cls, settings: Settings) -> "Connection":
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        url = f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"
        return cls("http://localhost" if settings.unix_socket else url, settings.api_key, settings.unix_socket)

    @property
    def address(self) -> str:
        return str(self.unix_socket or self.url)

    def get(self, path: str) -> JsonObject:
        with self._request("GET", path, None, _ANSWER_SECONDS) as response:
            answer: JsonObject = json.load(response)
            return answer

    def post(self, path: str, body: JsonObject) -> Generator[JsonObject, None, None]:
        """Yield each line of the answer as it arrives. Raise `ServerError` for a line that reports an error."""
        with self._request("POST", path, json.dumps(body), _GENERATION_SECONDS) as response:
            for line in map(json.loads, response):
                if "error" in line:
                    raise ServerError(_message(line))
                yield line

    @contextmanager
    def _request(self, method: str, path: str, body: str | None, seconds: float) -> Iterator[http.client.HTTPResponse]:
        headers = {"Authorization": f"Bearer {self.api_key}".encode()} if self.api_key else {}
        try:
            with closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=seconds)) as link:
                if self.unix_socket:
                    link.sock = socket.socket(socket.AF_UNIX)
                    link.sock.settimeout(seconds)
                    link.sock.connect(str(self.unix_socket))
                link.request(method, path, body, headers)
                response = link.getresponse()
                if response.status == 401:
                    raise ServerError(f"the server at {self.address} wants its key; set WARMLM_API_KEY", 401)
                if response.status != 200:
                    raise ServerError(_message(json.load(response)), response.status)
                yield response
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ServerError(f"no answer from a warmlm server at {self.address}: {one_line(error)}") from None

    def models(self) -> list[JsonObject]:
        """Return the models that a warmlm server here offers, or none if there is no such server."""
        try:
            listing = self.get("/v1/models")
        except ServerError as error:
            if error.status == 401:
                raise
            return []
        entries = listing.get("data") if isinstance(listing, dict) else None
        return [entry for entry in entries or [] if entry.get("owned_by") == "warmlm"]

    def name_for(self, typed: str) -> str | None:
        """Return the server's name for the model that the user typed, or None if the server offers no such model.

        Other routes won't do for this, since a server with one model answers them under any name.
        """
        try:
            name: str = self.get(f"/v1/models/{quote(public_name(typed), errors='replace')}")["id"]
        except ServerError as error:
            if error.status not in (400, 404):
                raise
            return None
        return name

    def load(self, name: str) -> None:
        list(self.post("/api/generate", {"model": name}))

    def describe(self, name: str) -> JsonObject:
        (description,) = self.post("/api/show", {"model": name})
        return description


def _message(answer: object) -> str:
    """Read an error in OpenAI's shape or in Ollama's."""
    for name in ("error", "message"):
        if isinstance(answer, dict):
            answer = answer.get(name, answer)
    return str(answer)


def add_address_flags(parser: argparse.ArgumentParser, *, unix_socket: bool = True, more: str = "") -> None:
    add_flags(parser, f"--host --port --api-key {'--unix-socket' if unix_socket else ''} {more}", _ADDRESS_HELP)


def add_server_flags(parser: argparse.ArgumentParser, *, unix_socket: bool = True, more: str = "") -> None:
    """Add the flags that find a running server, and those for one that the command starts."""
    add_address_flags(parser, unix_socket=unix_socket, more=f"{_LOADING_FLAGS} --cache-dir {more}")


def running_server(arguments: argparse.Namespace, settings: Settings) -> tuple[Connection, str] | None:
    """Return the running server and its name for the model, if it offers what the arguments ask for."""
    if any(getattr(arguments, flag[2:].replace("-", "_"), None) is not None for flag in _LOADING_FLAGS.split()):
        return None
    connection = Connection.to(settings)
    models = connection.models()
    if models and arguments.name:
        name = connection.name_for(arguments.name)
    else:
        chat_models = [each for each in models if not {"embeddings", "rerank"} & set(each.get("capabilities", ()))]
        name = chat_models[0]["id"] if chat_models else None
    return (connection, name) if name else None


@contextmanager
def server_for(arguments: argparse.Namespace, settings: Settings) -> Iterator[tuple[Connection, str]]:
    """Give a server for the model `arguments.name`, and its name for that model."""
    running = running_server(arguments, settings)
    if running:
        yield running
        return

    from warmlm.inference.catalog import Catalog
    from warmlm.server import in_background, listening

    key = secrets.token_urlsafe()  # This server is private to the command.
    settings = replace(
        choose_model(settings, arguments.name),
        allow_create=True,
        host="127.0.0.1",
        port=0,
        unix_socket=None,
        api_key=key,
    )
    print(f"loading {settings.model_name}", file=sys.stderr)
    catalog = Catalog(settings)
    log = logging.getLogger("warmlm")
    log.setLevel(logging.WARNING if log.level == logging.INFO else log.level)
    try:
        catalog.start()
        catalog.ready.result()
        name = catalog.handles[0].spec.name
        log.setLevel(logging.CRITICAL if log.level == logging.WARNING else log.level)  # The client owns the terminal.
        with in_background(listening(settings, catalog)) as url:
            yield Connection(url, key), name
    finally:
        catalog.stop()
