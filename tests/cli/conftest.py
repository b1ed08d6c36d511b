"""Runs a command in this process, which spares each test the start of an interpreter."""

import logging
import signal
import socket
from types import SimpleNamespace

import pytest

from warmlm.cli import _parse
from warmlm.errors import StartupError


@pytest.fixture
def command(capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))  # for the chat's history

    def run(*words):
        arguments = _parse([str(word) for word in words])
        capfd.readouterr()
        try:
            status, complaint = arguments.run(arguments), ""
        except StartupError as error:
            status, complaint = 1, str(error)
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err + complaint)

    log = logging.getLogger("warmlm")
    level = log.level
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield run
    log.setLevel(level)
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def no_server(monkeypatch):
    """Points the commands at a port of our own, on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WARMLM_PORT", str(reserved.getsockname()[1]))
        yield
