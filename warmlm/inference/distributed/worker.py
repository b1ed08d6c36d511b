"""`warmlm worker`: waits for a root, and runs a rank for it. It loads no model itself, and outlives both."""

import ipaddress
import logging
import os
import socket
import threading
import time
from contextlib import suppress

from warmlm.errors import StartupError
from warmlm.inference.distributed import handshake
from warmlm.inference.distributed.link import Link, LinkError
from warmlm.inference.distributed.process import RankProcess
from warmlm.settings import Settings

log = logging.getLogger("warmlm")

_ROOT_SILENT_SECONDS = 30  # a root says something every two
_HANDOVER_SECONDS = 3  # for the last root's rank to end
_CALLERS = 32  # at once; more wait


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._taken = threading.Lock()  # by the root that is being served
        self._callers = threading.Semaphore(_CALLERS)
        self._rank: RankProcess | None = None

    def run(self) -> None:
        with self._listen() as listener:
            log.info("warmlm worker listening on %s:%d", *listener.getsockname())
            try:
                while True:
                    self._callers.acquire()
                    try:
                        threading.Thread(target=self._answer, args=listener.accept(), daemon=True).start()
                    except OSError:  # out of descriptors, or the caller has left
                        self._callers.release()
                        time.sleep(0.1)
            finally:
                if self._rank:
                    self._rank.end()

    def _listen(self) -> socket.socket:
        host = self._settings.host
        port = self._settings.port
        try:
            address = socket.gethostbyname(host)
        except (OSError, UnicodeError):
            raise StartupError(
                f"--host {host} must be an IPv4 address, or a name for one: MLX's ring has no IPv6."
            ) from None
        if not (self._settings.api_key or ipaddress.ip_address(address).is_loopback):
            raise StartupError("off loopback a worker needs --api-key; give the root the same key.")
        try:
            return socket.create_server((address, port))
        except OSError as error:
            raise StartupError(f"can't listen on {host}:{port}: {os.strerror(error.errno or 0)}.") from None

    def _answer(self, sock: socket.socket, caller: tuple[str, int]) -> None:
        try:
            with sock:
                link = Link(sock)
                welcome = handshake.greet_root(link, self._settings.api_key)
                if not self._taken.acquire(timeout=_HANDOVER_SECONDS):
                    handshake.refuse(link, "is serving another root")
                try:
                    link.send(welcome)
                    log.info("serving the root at %s", caller[0])
                    self._serve(link)
                    log.info("waiting for the next root")
                finally:
                    self._taken.release()
        except (LinkError, OSError) as error:
            log.warning("a caller at %s %s", caller[0], handshake.printable(error))
        finally:
            self._callers.release()

    def _serve(self, root: Link) -> None:
        """Start a rank, and relay between it and the root until either leaves."""
        rank = RankProcess(self._settings, root.sock.getsockname()[0], self._settings.model)
        self._rank = rank
        with rank.link.sock:
            replies = threading.Thread(target=_relay, args=(rank.link, root), daemon=True)
            for link in (root, rank.link):
                link.sock.settimeout(_ROOT_SILENT_SECONDS)
            replies.start()
            _relay(root, rank.link, impatient=True)
            rank.end()
            replies.join()


def _relay(source: Link, target: Link, *, impatient: bool = False) -> None:
    """Copy bytes until either end closes or, if `impatient`, the source falls silent."""
    with suppress(OSError):
        while True:
            try:
                data = source.sock.recv(2**16)
            except TimeoutError:
                if impatient:
                    break
                continue
            if not data:
                break
            target.sock.sendall(data)
    source.hang_up()
    target.hang_up()
