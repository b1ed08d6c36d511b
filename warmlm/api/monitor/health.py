"""Answers GET /health. It never waits for a model."""

import errno
import socket
from dataclasses import asdict
from pathlib import Path

from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import Request, Response
from warmlm.inference.catalog import Catalog
from warmlm.inference.handle import ModelHandle, Status
from warmlm.json_types import Json, JsonObject
from warmlm.settings import Settings


async def health(catalog: Catalog, settings: Settings, request: Request) -> Response:
    if catalog.ended.done():
        return json_response({"status": "stopped"}, 503)
    if not catalog.ready.done() or catalog.ready.exception():
        return json_response({"status": "loading"}, 503)
    report: dict[str, Json] = {"status": "ok"}
    if catalog.default:
        report |= _describe(catalog.default, catalog.default.spec.name)
    if catalog.several:
        report["models"] = [
            {**_describe(handle, name), **_status(handle)} for handle in catalog.handles for name in handle.spec.names
        ]
    problems = [handle.problem for handle in catalog.handles if handle.model]
    problem = next(filter(None, problems), None)
    if problem:
        report |= {name: value for name, value in vars(problem).items() if value}
    elif settings.sock:
        is_up = _is_listening(settings.sock)
        report |= {"status": "ok" if is_up else "no_backend", "model_loaded": is_up, "socket": str(settings.sock)}
    return json_response(report, 200 if report["status"] == "ok" else 503)


def _describe(handle: ModelHandle, name: str) -> JsonObject:
    info = handle.info
    labels = {"mode": info.mode, "kernels": info.kernels, "runner": info.runner} if info and info.mode else {}
    memory = handle.memory
    experts = {"experts_on_disk": asdict(memory.experts.report())} if handle.model and memory and memory.experts else {}
    return {"model": name, "model_loaded": handle.model is not None, **labels, **experts}


def _status(handle: ModelHandle) -> JsonObject:
    error = handle.info.error if handle.info and not handle.model else None
    return {"status": Status.FAILED.value, "error": error} if error else {"status": handle.status.value}


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            return probe.connect_ex(str(path)) in (0, errno.EAGAIN)  # A full backlog is a busy engine.
        except OSError:
            return False
