"""Listening sockets: TCP over IPv4 or IPv6, and Unix sockets."""

import asyncio
import errno
import os
import socket
import stat
from contextlib import suppress
from pathlib import Path

from warmlm.httpcore.connection import Application, Connection
from warmlm.httpcore.limits import Limits


class Listener:
    def __init__(self, application: Application, limits: Limits) -> None:
        self._application, self._limits = application, limits
        self._connections: set[Connection] = set()
        self._servers: list[asyncio.Server] = []
        self._socket_files: list[Path] = []

    async def listen_tcp(self, host: str, port: int) -> str:
        """Binds every address of `host` and returns the URL. Port 0 picks one port for them all."""
        loop, host = asyncio.get_running_loop(), host.strip("[]")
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
            self._servers.append(await loop.create_server(self._connect, sock=sock, backlog=socket.SOMAXCONN))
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
        loop = asyncio.get_running_loop()
        self._servers.append(await loop.create_unix_server(self._connect, sock=sock, backlog=socket.SOMAXCONN))

    async def close(self) -> None:
        for server in self._servers:
            server.close()
        for path in self._socket_files:
            path.unlink(missing_ok=True)
        tasks = [connection.task for connection in self._connections]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _connect(self) -> Connection:
        return Connection(self._application, self._limits, self._connections)
