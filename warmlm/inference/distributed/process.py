"""Starts a rank's process on this machine."""

import json
import os
import socket
import subprocess
import sys

from warmlm.inference.distributed.link import Link
from warmlm.settings import Settings

_OWN_SETTINGS = ("device", "threads", "memory_limit", "trust_remote_code", "log_level")


class RankProcess:
    def __init__(self, settings: Settings, host: str, model: str | None = None) -> None:
        """`host` is this machine's address for the ring, and `model` its own name for what the root will ask for.

        These and the machine's own settings go as arguments, so that no root can change them.
        """
        own = {name: getattr(settings, name) for name in _OWN_SETTINGS}
        own |= {"cache_dir": str(settings.cache_root), "host": host, "model": model or ""}
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), json.dumps(own)]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "warmlm.inference.distributed.rank", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for its parent, which may have streams to finish
            )
        self.link = Link(ours)

    def end(self) -> None:
        """Kill the rank. It has nothing to save, and may be waiting inside MLX."""
        self._process.kill()
        self._process.wait()
