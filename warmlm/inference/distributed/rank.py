"""A rank's process: it joins the ring, loads its shard, and then does as the root's messages say."""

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
from typing import TYPE_CHECKING

from warmlm import machine
from warmlm.errors import StartupError, one_line
from warmlm.inference.distributed.link import Link, LinkError
from warmlm.jsonl import Message
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.store.resolver import open_checkpoint
from warmlm.settings import Settings
from warmlm.upstream import import_mlx_lm

if TYPE_CHECKING:
    from warmlm.inference.distributed.shard import Shard
    from warmlm.models.shard import ProcessGroup

log = logging.getLogger("warmlm")

JOIN_SECONDS = 45
# These are the same on every rank.
ROOTS_SETTINGS = ("quantize", "kv_bits", "cache_memory", "model_config", "max_seq_len")


class Rank:
    def __init__(self, link: Link, settings: Settings) -> None:
        self._link = link
        self._settings = settings
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._shard: Shard | None = None

    def run(self) -> None:
        """Serve until the link closes, which ends the process."""
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._serve()
        except StartupError as error:
            self._link.send({"error": str(error)})
        except Exception as error:
            log.error("this machine's shard of the model failed: %s", one_line(error))
            log.debug("its traceback", exc_info=True)
            self._link.send({"error": one_line(error)})
        threading.Event().wait()  # leaving now would make this look like the machine that died

    def _listen(self) -> None:
        """Answer pings even while a pass runs, and queue every other order."""
        try:
            for message in iter(lambda: self._link.receive(None), None):
                if message.get("op") == "ping":
                    self._link.send({"pong": self._shard.store.figures() if self._shard else {}})
                else:
                    self._orders.put(message)
        except LinkError:
            os._exit(0)

    def _expect(self, op: str) -> Message:
        order = self._orders.get()
        if order.get("op") != op:
            raise ValueError(f"the root sent {order.get('op')!r} in place of {op}")
        return order

    def _serve(self) -> None:
        import_mlx_lm()
        from warmlm.inference.device import limit_memory
        from warmlm.inference.distributed.shard import Shard
        from warmlm.kernels.backend import choose_backend, own_stream, worker_threads

        order = self._expect("prepare")
        settings = self._settings_for(order)
        checkpoint = _open_roots_model(settings, order)
        backend = choose_backend(settings.device)
        settings = replace(settings, memory_limit=limit_memory(backend, settings.memory_limit))
        with socket.create_server((settings.host, 0)) as probe:
            address = f"{settings.host}:{probe.getsockname()[1]}"
        self._link.send({"address": address, "kernels": backend.name, "f32": backend.tier is not None})

        with own_stream(backend.device), worker_threads(settings.threads or machine.cpu_count()):
            group = _join_ring(self._expect("join"))
            self._link.send({})
            shard = Shard(settings, checkpoint, backend, group, self._link)
            self._link.send({})
            self._expect("warm")  # once all have loaded: waiting inside the ring would spin a core
            self._link.send(shard.warm_up())
            self._shard = shard
            while True:
                shard.obey(self._orders.get())

    def _settings_for(self, order: Message) -> Settings:
        from warmlm.models.quantize.rounding import BITS

        if order["quantize"] not in (None, *BITS):  # it becomes part of a path
            raise ValueError("the root asked for bits that --quantize does not have")
        roots = {name: order[name] for name in ROOTS_SETTINGS}
        return replace(self._settings, model=self._settings.model or order["model"], **roots)


def _open_roots_model(settings: Settings, order: Message) -> Checkpoint:
    revision = order["revision"] if settings.model == order["model"] else None
    try:
        checkpoint = open_checkpoint(
            settings.model, revision=revision, overrides=settings.model_config, cache_root=settings.cache_root
        )
    except StartupError as error:
        raise StartupError(f"{error} A worker takes its own copy's place with --model.") from None
    if checkpoint.contents_digest() != order["digest"]:
        raise StartupError(f"its {settings.model} has other weights than the root's; copy the root's there.")
    return checkpoint


def _join_ring(order: Message) -> "ProcessGroup":
    import mlx.core as mx

    addresses = order["addresses"]
    host, _, port = addresses[0].partition(":")
    with tempfile.NamedTemporaryFile("w", suffix=".json") as hosts:
        json.dump([[address] for address in addresses], hosts)
        hosts.flush()
        # Each back end reads the variables that are its own.
        os.environ.update(MLX_RANK=str(order["rank"]), MLX_WORLD_SIZE=str(len(addresses)), MLX_HOSTFILE=hosts.name)
        os.environ.update(MLX_JACCL_COORDINATOR=addresses[0], NCCL_HOST_IP=host, NCCL_PORT=port)
        signal.alarm(JOIN_SECONDS)  # it holds the GIL, so nothing else could end a wait for a peer that is gone
        group = mx.distributed.init(strict=True, backend=order["backend"])
        signal.alarm(0)
    return group


def main() -> None:
    """Run a rank. The arguments are the descriptor of its link, and its settings as JSON."""
    link = Link(socket.socket(fileno=int(sys.argv[1])))
    own = json.loads(sys.argv[2])
    own["cache_dir"] = Path(own["cache_dir"])
    logging.basicConfig(format="%(message)s")
    log.setLevel(own["log_level"].upper())
    Rank(link, Settings(**own)).run()


if __name__ == "__main__":
    main()
