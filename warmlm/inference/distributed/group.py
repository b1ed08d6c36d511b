"""The root's view of the ranks: forms the group, speaks to it, and notices when one of them is lost."""

import ipaddress
import queue
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from warmlm import machine
from warmlm.errors import RequestError
from warmlm.inference.distributed import handshake
from warmlm.inference.distributed.link import Link, LinkError
from warmlm.inference.distributed.process import RankProcess
from warmlm.inference.distributed.rank import ROOTS_SETTINGS
from warmlm.inference.events import Problem
from warmlm.jsonl import Message
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.store import hub
from warmlm.settings import Settings

PING_SECONDS = 2.0
_MISSES = 5  # unanswered pings in a row; they are counted, not timed, so that a root that was suspended loses no rank
_MISSES_WHILE_FORMING = 30
_PASS_SECONDS = 100  # when all answer pings, and yet the ring is silent
_BLAME_SECONDS = 0.5  # when one dies, the others report a broken ring; its own closed link should come first


class GroupLost(RequestError):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.reason, status=503)
        self.problem = problem


@dataclass(eq=False)
class RankLink:
    """The root's end of one rank's link."""

    worker: str | None  # as the user named it; None for the rank on this machine
    link: Link
    replies: queue.SimpleQueue[Message | None] = field(default_factory=queue.SimpleQueue)
    figures: dict[str, int] = field(default_factory=dict)


class RankGroup:
    """The ranks of one model, until the first fault. Any thread may `close` it, and any may call `on_fault`."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint, on_fault: Callable[[], None]) -> None:
        self._settings = settings
        self._checkpoint = checkpoint
        self._on_fault = on_fault
        self._lock = threading.Lock()
        self._misses = _MISSES_WHILE_FORMING
        self.ranks: list[RankLink] = []  # in order; the first is on this machine
        self.problem: Problem | None = None
        self.reached_all = False

    def form(self) -> list[Message]:
        """Start the ranks, and return what each says of its shard. Raise `GroupLost` if one fails."""
        self._start_ranks()
        prepared = self.ask({"op": "prepare", **self._model()}, None)
        self._check_kernels(prepared)
        order = {"op": "join", "addresses": [own["address"] for own in prepared]}
        for index, rank in enumerate(self.ranks):
            rank.link.send(order | {"rank": index, "backend": self._settings.distributed_backend})
        for _ in ("joined", "loaded"):
            self._replies(self.ranks, None)
        shards = self.ask({"op": "warm"})
        self._misses = _MISSES
        return [shard | {"kernels": own["kernels"]} for shard, own in zip(shards, prepared, strict=True)]

    def tell(self, order: Message) -> None:
        """Send every rank an order that has no reply."""
        for rank in reversed(self.ranks):  # this machine's rank may take our core, so it comes last
            rank.link.send(order)

    def ask(self, order: Message, seconds: float | None = _PASS_SECONDS, *, only_first: bool = False) -> list[Message]:
        """Send every rank an order, and wait for the replies: of all, or only of the rank on this machine."""
        self._raise_if_lost()
        self.tell(order)
        return self._replies(self.ranks[:1] if only_first else self.ranks, seconds)

    def close(self) -> None:
        self._fail(None, "has stopped")

    def _start_ranks(self) -> None:
        for worker in self._settings.workers:
            self._connect(worker)
        hosts = [rank.link.sock.getsockname()[0] for rank in self.ranks if not self.problem]
        if len({ipaddress.ip_address(host).is_loopback for host in hosts}) > 1:
            self._fail(None, "can't be reached on loopback by other machines; name every worker by a network address")
        self._raise_if_lost()
        self.reached_all = True
        limit = self._settings.memory_limit - (machine.own_bytes() or 0)  # the two processes share it
        process = RankProcess(replace(self._settings, memory_limit=limit), hosts[-1])
        self._add(0, RankLink(None, process.link), process.end)

    def _check_kernels(self, prepared: list[Message]) -> None:
        """Our kernels exchange float32, and MLX exchanges the model's own type."""
        for rank, own in zip(self.ranks, prepared, strict=True):
            if own["f32"] != prepared[0]["f32"]:
                kernels = f"{handshake.printable(own['kernels'])}, which can't be mixed with {prepared[0]['kernels']}"
                self._fail(rank.worker, f"runs on {kernels}; use warmlm's CPU kernels on all machines, or on none")

    def _model(self) -> Message:
        """Describe the model so that another machine can find or download the same files."""
        folder = self._checkpoint.path
        repo = hub.repo_of(folder)
        return {
            "model": repo or str(folder.absolute()),
            "revision": folder.name if repo else None,  # a snapshot's folder is named for its commit
            "digest": self._checkpoint.contents_digest(),
            **{name: getattr(self._settings, name) for name in ROOTS_SETTINGS},
        }

    def _connect(self, worker: str) -> None:
        self._raise_if_lost()
        host, _, port = worker.rpartition(":")
        sock = socket.socket()
        try:
            sock.settimeout(handshake.SECONDS)
            sock.connect((host, int(port)))
            link = Link(sock)
            handshake.greet_worker(link, self._settings.api_key)
        except LinkError as error:
            sock.close()
            self._fail(worker, str(error))
        except (OSError, UnicodeError) as error:
            sock.close()
            reason = getattr(error, "strerror", None) or error
            self._fail(worker, f"can't be reached ({reason}); start `warmlm worker` there")
        else:
            self._add(len(self.ranks), RankLink(worker, link), lambda: None)

    def _add(self, index: int, rank: RankLink, on_end: Callable[[], None]) -> None:
        with self._lock:
            self.ranks.insert(index, rank)
            if self.problem:
                rank.link.hang_up()
        threading.Thread(target=self._watch, args=(rank, on_end), name="warmlm-rank", daemon=True).start()

    def _watch(self, rank: RankLink, on_end: Callable[[], None]) -> None:
        try:
            self._read_replies(rank)
        except LinkError as error:
            self._fail(rank.worker, str(error))
        except Exception:
            self._fail(rank.worker, "does not speak warmlm's protocol")
        finally:
            rank.replies.put(None)
            on_end()
            rank.link.sock.close()

    def _read_replies(self, rank: RankLink) -> None:
        missed = 0
        while missed < self._misses:
            message = rank.link.receive(PING_SECONDS)
            if message is None:
                missed += 1
                rank.link.send_unless_busy({"op": "ping"})
                continue
            missed = 0
            if "error" in message:
                time.sleep(_BLAME_SECONDS)
                raise LinkError(f"failed: {handshake.printable(message['error']).rstrip('.')}")
            if "pong" in message:
                rank.figures = {str(name): int(value) for name, value in message["pong"].items()}
                continue
            if "floats" in message and not rank.worker:
                message["logits"] = np.empty(message["floats"], np.float32)
                rank.link.receive_into(message["logits"].view(np.uint8).data, _MISSES * PING_SECONDS)
            rank.replies.put(message)
        raise LinkError(f"gave no answer in {missed * PING_SECONDS:.0f} s")

    def _replies(self, ranks: list[RankLink], seconds: float | None) -> list[Message]:
        replies = []
        for rank in ranks:
            self._raise_if_lost()
            try:
                reply = rank.replies.get(timeout=seconds)
            except queue.Empty:
                workers = ", ".join(self._settings.workers)
                self._fail(workers, f"did not finish a pass in {seconds} s; check the network")
                break
            if reply is not None:  # None follows a fault, which is raised below
                replies.append(reply)
        self._raise_if_lost()
        return replies

    def _raise_if_lost(self) -> None:
        if self.problem:
            raise GroupLost(self.problem)

    def _fail(self, worker: str | None, what: str) -> None:
        """Note the first fault, and hang up on every rank. Later faults only follow from the first."""
        with self._lock:
            if self.problem:
                return
            who = f"the worker {worker}" if worker else "this machine's shard of the model"
            self.problem = Problem("worker_lost", f"{who} {what}", worker or "root")
            for rank in self.ranks:
                rank.link.hang_up()
        self._on_fault()
