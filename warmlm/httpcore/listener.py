"""The listener accepts clients over TCP (IPv4 or IPv6) and over Unix sockets."""

import asyncio
import errno
import logging
import os
import resource
import socket
import stat
from contextlib import suppress
from pathlib import Path

from warmlm.httpcore.connection import Application, Connection
from warmlm.httpcore.limits import Limits

log = logging.getLogger(__name__)

_SPARE_FILES = 48  # that connections leave for the cache, and for Python's imports
_PAUSE_SECONDS = 0.05
_SHED_SECONDS = 1.0  # a connection that has been idle for this long gives way to a new one


class Listener:
    def __init__(self, application: Application, limits: Limits) -> None:
        self._application = application
        self._limits = limits
        self._connections: set[Connection] = set()
        self._sockets: list[socket.socket] = []
        self._opening: set[asyncio.Task[None]] = set()
        self._warned = False
        self._socket_files: list[Path] = []

    async def listen_tcp(self, host: str, port: int) -> str:
        """Binds every address of `host` and returns the URL. Port 0 picks one port for them all."""
        host = host.strip("[]")
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        addresses = dict.fromkeys((family, address) for family, *_, address in found)
        unusable: list[OSError] = []
        for family, address in addresses:
            try:
                both = address[0] == "::" and socket.has_dualstack_ipv6()
                sock = socket.create_server((address[0], port, *address[2:]), family=family, dualstack_ipv6=both)
            except OSError as error:
                unusable.append(error)  # `localhost` names ::1 even where IPv6 is off
                if error.errno == errno.EADDRINUSE or len(unusable) == len(addresses):
                    raise
                continue
            # Accepted sockets inherit this. asyncio sets it only on sockets that it made itself.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            port = sock.getsockname()[1]
            self._listen(sock)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def listen_unix(self, path: Path) -> None:
        """Only this user may connect. A socket file that nothing listens on is replaced."""
        with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            if stat.S_ISSOCK(path.stat().st_mode) and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.bind(str(path))
            os.chmod(path, 0o600)
        except OSError:
            sock.close()
            raise
        self._socket_files.append(path)
        self._listen(sock)

    async def wind_up(self, seconds: float) -> None:
        """Stops accepting, and gives the requests that are under way this long to end."""
        loop = asyncio.get_running_loop()
        while self._sockets:
            sock = self._sockets.pop()
            loop.remove_reader(sock)
            sock.close()
        while self._socket_files:
            self._socket_files.pop().unlink(missing_ok=True)
        await asyncio.gather(*self._opening, return_exceptions=True)
        for connection in self._connections:
            connection.wind_up()
        deadline = loop.time() + seconds
        while loop.time() < deadline and not all(connection.answered for connection in self._connections):
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        await self.wind_up(0)
        tasks = [connection.task for connection in self._connections]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _listen(self, sock: socket.socket) -> None:
        sock.listen(socket.SOMAXCONN)
        sock.setblocking(False)
        self._sockets.append(sock)
        self._watch(sock)

    def _watch(self, sock: socket.socket) -> None:
        if sock in self._sockets:
            asyncio.get_running_loop().add_reader(sock, self._accept, sock)

    def _accept(self, sock: socket.socket) -> None:
        """Accept one client. asyncio's own loop would take the last descriptor, then log a traceback for each."""
        loop = asyncio.get_running_loop()
        try:
            if self._is_short_of_files():
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            task = loop.create_task(self._open(sock.accept()[0]))
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            if not self._warned:
                log.warning("clients have to wait: %s; raise the limit with ulimit -n", error.strerror)
            self._warned = True
            loop.remove_reader(sock)
            loop.call_later(_PAUSE_SECONDS, self._watch, sock)
            for connection in self._connections:
                if connection.idle_since is not None and loop.time() - connection.idle_since > _SHED_SECONDS:
                    connection.wind_up()
            return
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

    def _is_short_of_files(self) -> bool:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # negative when there is none
        in_use = len(self._connections) + len(self._opening)
        return limit >= 0 and in_use >= max(limit - _SPARE_FILES, limit // 4)

    async def _open(self, client: socket.socket) -> None:
        def connect() -> Connection:
            return Connection(self._application, self._limits, self._connections)

        try:
            await asyncio.get_running_loop().connect_accepted_socket(connect, client)
        except OSError:
            client.close()
