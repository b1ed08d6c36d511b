"""`warmlm stop` has the running server unload a model. The next request for it loads it again."""

import argparse
import time

from warmlm.cli.connection import Connection, add_address_flags
from warmlm.cli.flags import read_settings
from warmlm.cli.terminal import printable
from warmlm.errors import StartupError
from warmlm.models.store.names import canonical_name

_WAIT_SECONDS = 3
_POLL_SECONDS = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="MODEL", help="a model that `warmlm ps` lists")
    add_address_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    connection = Connection.to(read_settings(arguments))
    loaded = _loaded_models(connection)
    model = connection.name_for(arguments.name)
    if model is None:
        others = f"it has loaded {', '.join(loaded) or 'none'}"
        raise StartupError(f"{arguments.name} names no one model of the server at {connection.address}; {others}.")
    outcome = _unload(connection, model) if canonical_name(model) in loaded else "is not loaded"
    print(printable(model), outcome)
    return 0


def _unload(connection: Connection, model: str) -> str:
    list(connection.post("/api/generate", {"model": model, "keep_alive": 0}))
    deadline = time.monotonic() + _WAIT_SECONDS
    while canonical_name(model) in _loaded_models(connection):
        if time.monotonic() > deadline:
            return "is in use, and will be unloaded when its requests end"
        time.sleep(_POLL_SECONDS)
    return "was unloaded"


def _loaded_models(connection: Connection) -> list[str]:
    return [canonical_name(model["name"]) for model in connection.get("/api/ps")["models"]]
