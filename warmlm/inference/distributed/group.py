"""The root's view of the ranks: forms the group, speaks to it, and notices when one of them is lost."""

import ipaddress
import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from warmlm import machine
from warmlm.errors import RequestError
from warmlm.inference.distributed import handshake
from warmlm.inference.distributed.link import Link, LinkError, Message
from warmlm.inference.distributed.process import RankProcess
from warmlm.inference.generator import Problem
from warmlm.inference.kv.identity import contents_digest
from warmlm.settings import Settings

PING_SECONDS = 2.0
_MISSES = 5  # pings in a row that a rank may leave unanswered. Counted, so that a root that slept blames nobody
_MISSES_WHILE_FORMING = 30
_PASS_SECONDS = 100  # when all answer pings, and yet the ring is silent
_BLAME_SECONDS = 0.5  # when one dies, the others report a broken ring; its own closed link should come first


class GroupLost(RequestError):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.reason, status=503)
        self.problem = problem


@dataclass(eq=False)
class Member:
    worker: str | None  # as the user named it; None for the rank on this machine
    link: Link
    replies: queue.SimpleQueue[Message | None] = field(default_factory=queue.SimpleQueue)
    figures: dict[str, int] = field(default_factory=dict)


class Group:
    """It lives until its first fault. Any thread may `close` it; `on_fault` is called from any."""

    def __init__(self, settings: Settings, folder: Path, on_fault: Callable[[], None]) -> None:
        self._settings, self._folder, self._on_fault = settings, folder, on_fault
        self._lock, self._misses = threading.Lock(), _MISSES_WHILE_FORMING
        self.members: list[Member] = []  # by rank
        self.problem: Problem | None = None
        self.reached_all = False

    def form(self) -> list[Message]:
        """Gives what each rank says of its share. Raises `GroupLost`."""
        for worker in self._settings.workers:
            self._connect(worker)
        hosts = [member.link.sock.getsockname()[0] for member in self.members if not self.problem]
        if len({ipaddress.ip_address(host).is_loopback for host in hosts}) > 1:
            self._fail(None, "can't be reached on loopback by other machines; name every worker by a network address")
        self._raise_if_lost()
        self.reached_all = True
        limit = self._settings.memory_limit - (machine.own_bytes() or 0)  # the two processes share it
        process = RankProcess(replace(self._settings, memory_limit=limit), hosts[-1])
        self._add(0, Member(None, process.link), process.end)
        prepared = self.ask({"op": "prepare", **self._model()}, None)
        for member, own in zip(self.members, prepared, strict=True):
            if own["f32"] != prepared[0]["f32"]:
                kernels = f"{handshake.printable(own['kernels'])}, which can't be mixed with {prepared[0]['kernels']}"
                self._fail(member.worker, f"runs on {kernels}; use warmlm's CPU kernels on all machines, or on none")
        order = {"op": "join", "addresses": [own["address"] for own in prepared]}
        for rank, member in enumerate(self.members):
            member.link.send(order | {"rank": rank, "backend": self._settings.distributed_backend})
        for _ in ("joined", "loaded"):
            self._replies(self.members, None)
        shares = self.ask({"op": "warm"})
        self._misses = _MISSES
        return [share | {"kernels": own["kernels"]} for share, own in zip(shares, prepared, strict=True)]

    def tell(self, order: Message) -> None:
        for member in reversed(self.members):  # this machine's rank may take our core, so it comes last
            member.link.send(order)

    def ask(self, order: Message, seconds: float | None = _PASS_SECONDS, *, only_first: bool = False) -> list[Message]:
        self._raise_if_lost()
        self.tell(order)
        return self._replies(self.members[:1] if only_first else self.members, seconds)

    def close(self) -> None:
        self._fail(None, "has stopped")

    def _model(self) -> Message:
        settings, on_hub = self._settings, not machine.user_path(self._settings.model).is_dir()
        return {
            "model": settings.model if on_hub else str(self._folder.absolute()),
            "revision": self._folder.name if on_hub else None,  # a snapshot's folder is named for its commit
            "digest": contents_digest(self._folder),
            "quantize": settings.quantize,
            "cache_memory": settings.cache_memory,
        }

    def _connect(self, worker: str) -> None:
        self._raise_if_lost()
        host, _, port = worker.rpartition(":")
        sock = socket.socket()
        try:
            sock.settimeout(handshake.SECONDS)
            sock.connect((host, int(port)))
            handshake.greet_worker(link := Link(sock), self._settings.api_key)
        except (OSError, UnicodeError, LinkError) as error:
            sock.close()
            why = getattr(error, "strerror", None) or error
            self._fail(
                worker,
                str(error)
                if isinstance(error, LinkError)
                else f"can't be reached ({why}); start `warmlm worker` there",
            )
        else:
            self._add(len(self.members), Member(worker, link), lambda: None)

    def _add(self, rank: int, member: Member, on_end: Callable[[], None]) -> None:
        with self._lock:
            self.members.insert(rank, member)
            if self.problem:
                member.link.hang_up()
        threading.Thread(target=self._watch, args=(member, on_end), name="warmlm-rank", daemon=True).start()

    def _watch(self, member: Member, on_end: Callable[[], None]) -> None:
        try:
            self._read_replies(member)
        except LinkError as error:
            self._fail(member.worker, str(error))
        except Exception:
            self._fail(member.worker, "does not speak warmlm's protocol")
        finally:
            member.replies.put(None)
            on_end()
            member.link.sock.close()

    def _read_replies(self, member: Member) -> None:
        missed = 0
        while missed < self._misses:
            if (message := member.link.receive(PING_SECONDS)) is None:
                missed += 1
                member.link.send_unless_busy({"op": "ping"})
                continue
            missed = 0
            if "error" in message:
                time.sleep(_BLAME_SECONDS)
                raise LinkError(f"failed: {handshake.printable(message['error']).rstrip('.')}")
            if "pong" in message:
                member.figures = {str(name): int(value) for name, value in message["pong"].items()}
                continue
            if "floats" in message and not member.worker:
                message["logits"] = np.empty(message["floats"], np.float32)
                member.link.receive_into(message["logits"].view(np.uint8).data, _MISSES * PING_SECONDS)
            member.replies.put(message)
        raise LinkError(f"gave no answer in {missed * PING_SECONDS:.0f} s")

    def _replies(self, members: list[Member], seconds: float | None) -> list[Message]:
        replies = []
        for member in members:
            self._raise_if_lost()
            with suppress(queue.Empty):
                if (reply := member.replies.get(timeout=seconds)) is not None:
                    replies.append(reply)
                    continue
            self._fail(", ".join(self._settings.workers), f"did not finish a pass in {seconds} s; check the network")
        self._raise_if_lost()
        return replies

    def _raise_if_lost(self) -> None:
        if self.problem:
            raise GroupLost(self.problem)

    def _fail(self, worker: str | None, what: str) -> None:
        """Only the first counts: the others are its echoes."""
        with self._lock:
            if self.problem:
                return
            who = f"the worker {worker}" if worker else "this machine's share of the model"
            self.problem = Problem("worker_lost", f"{who} {what}", worker or "root")
            for member in self.members:
                member.link.hang_up()
        self._on_fault()
