"""A rank's process: holds a share of the weights and of the KV, and does as the root's messages say."""

import json
import logging
import os
import queue
import signal
import socket
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warmlm import machine
from warmlm.errors import StartupError, one_line
from warmlm.inference.distributed.link import Link, LinkError, Message
from warmlm.models.hub import find_folder
from warmlm.models.mlx_import import import_mlx_lm
from warmlm.settings import Settings

if TYPE_CHECKING:
    from warmlm.inference.distributed.shard import Share

log = logging.getLogger("warmlm")

JOIN_SECONDS = 45


class Rank:
    def __init__(self, link: Link, settings: Settings) -> None:
        self._link, self._settings = link, settings
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._share: Share | None = None

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._serve()
        except Exception as error:
            if not isinstance(error, StartupError):
                log.error("this machine's share of the model failed: %s", one_line(error))
                log.debug("its traceback", exc_info=True)
            self._link.send({"error": str(error) if isinstance(error, StartupError) else one_line(error)})
        threading.Event().wait()  # leaving now would make this look like the machine that died

    def _listen(self) -> None:
        try:
            while (message := self._link.receive(None)) is not None:
                if message.get("op") == "ping":
                    self._link.send({"pong": self._share.store.figures() if self._share else {}})
                else:
                    self._orders.put(message)
        except LinkError:
            os._exit(0)

    def _next(self, op: str) -> Message:
        if (order := self._orders.get()).get("op") != op:
            raise ValueError(f"the root sent {order.get('op')!r} in place of {op}")
        return order

    def _serve(self) -> None:
        import_mlx_lm()
        from warmlm.inference.distributed.shard import Share
        from warmlm.kernels.backend import choose_backend, own_stream, wire_memory, worker_threads

        settings, folder = self._find_model(self._next("prepare"))
        backend = choose_backend(settings.device)
        settings = replace(settings, memory_limit=wire_memory(backend, settings.memory_limit))
        with socket.create_server((settings.host, 0)) as probe:
            address = f"{settings.host}:{probe.getsockname()[1]}"
        self._link.send({"address": address, "kernels": backend.name, "f32": backend.tier is not None})
        with own_stream(backend.device), worker_threads(settings.threads or machine.cpu_count()):
            group = _join(self._next("join"))
            self._link.send({})
            share = Share(settings, folder, backend, group, self._link)
            self._link.send({})
            self._next("warm")  # once all have loaded: waiting inside the ring would spin a core
            self._link.send(share.warm_up())
            self._share = share
            while True:
                share.obey(self._orders.get())

    def _find_model(self, order: Message) -> tuple[Settings, Path]:
        from warmlm.inference.kv.identity import contents_digest

        if order["quantize"] not in (None, 4, 8):  # it becomes part of a path
            raise ValueError("the root asked for bits that --quantize does not have")
        own, chosen = self._settings.model, {name: order[name] for name in ("quantize", "cache_memory")}
        settings = replace(self._settings, model=own or order["model"], **chosen)
        try:
            folder = find_folder(settings.model, order["revision"] if settings.model == order["model"] else None)
        except StartupError as error:
            raise StartupError(f"{error} A worker takes its own copy's place with --model.") from None
        if contents_digest(folder) != order["digest"]:
            raise StartupError(f"its {settings.model} has other weights than the root's; copy the root's there.")
        return settings, folder


def _join(order: Message) -> Any:
    import mlx.core as mx

    addresses, (host, _, port) = order["addresses"], order["addresses"][0].partition(":")
    with tempfile.NamedTemporaryFile("w", suffix=".json") as hosts:
        json.dump([[address] for address in addresses], hosts)
        hosts.flush()
        # Each back end reads those that are its own.
        os.environ.update(MLX_RANK=str(order["rank"]), MLX_WORLD_SIZE=str(len(addresses)), MLX_HOSTFILE=hosts.name)
        os.environ.update(MLX_JACCL_COORDINATOR=addresses[0], NCCL_HOST_IP=host, NCCL_PORT=port)
        signal.alarm(JOIN_SECONDS)  # it holds the GIL, so nothing else could end a wait for a peer that is gone
        group = mx.distributed.init(strict=True, backend=order["backend"])
        signal.alarm(0)
    return group


def main() -> None:
    descriptor, own = int(sys.argv[1]), json.loads(sys.argv[2])
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.DEBUG if os.environ.get("WARMLM_DEBUG") else logging.INFO)
    Rank(Link(socket.socket(fileno=descriptor)), Settings(**own | {"cache_dir": Path(own["cache_dir"])})).run()


if __name__ == "__main__":
    main()
