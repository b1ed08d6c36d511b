"""Answers GET /health. It never waits for a model."""

import errno
import socket
from pathlib import Path

from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import Request, Response
from warmlm.inference.catalog import Catalog
from warmlm.inference.entry import Entry
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import Json, JsonObject
from warmlm.settings import Settings


async def health(catalog: Catalog, settings: Settings, request: Request) -> Response:
    if catalog.ended.done():
        return json_response({"status": "stopped"}, 503)
    if not catalog.ready.done() or catalog.ready.exception():
        return json_response({"status": "loading"}, 503)
    entries = catalog.entries
    report: dict[str, Json] = {"status": "ok"}
    if catalog.main:
        report |= _describe(catalog.main)
    if catalog.several:
        report["models"] = [_describe_entry(entry) for entry in entries]
    problems = [entry.served.problem for entry in entries if entry.served]
    problem = next(filter(None, problems), None)
    if problem:
        report |= {name: value for name, value in vars(problem).items() if value}
    elif settings.sock:
        is_up = _is_listening(settings.sock)
        report |= {"status": "ok" if is_up else "no_backend", "model_loaded": is_up, "socket": str(settings.sock)}
    return json_response(report, 200 if report["status"] == "ok" else 503)


def _describe_entry(entry: Entry) -> JsonObject:
    return _describe(entry.served) if entry.served else {"model": entry.name, "model_loaded": False}


def _describe(served: LoadedModel) -> JsonObject:
    return {
        "model": served.name,
        "model_loaded": served.loaded,
        "mode": served.mode,
        "kernels": served.kernels,
        "runner": served.runner,
    }


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            return probe.connect_ex(str(path)) in (0, errno.EAGAIN)  # A full backlog is a busy engine.
        except OSError:
            return False
