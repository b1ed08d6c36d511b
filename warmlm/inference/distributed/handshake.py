"""How a root and a worker prove that they share a key, without sending it, and that they run the same code."""

import hmac
import ipaddress
import secrets
import threading
from importlib.metadata import version

from warmlm.inference.distributed.link import Link, LinkError, Message
from warmlm.version import VERSION

SECONDS = 10  # for each message
_PROTOCOL = 1
_LINE_BYTES = 4096


def greet_root(link: Link, key: str | None) -> Message:
    """The worker's side. The root proves itself first, so a stranger gets nothing to guess the key from.

    Gives the message that completes it, which the worker sends once it is free.
    """
    challenge = secrets.token_hex(16)
    link.send({"challenge": challenge, "keyed": bool(key)})
    hello = _expect(link)
    both = f"{challenge} {hello.get('challenge')}"
    if key and not _matches(hello, key, f"root {both}"):
        refuse(link, "has another --api-key; give the root and its workers the same one")
    if hello.get("versions") != (own := _versions()):
        refuse(link, f"runs {own}, and the root {str(hello.get('versions'))[:200]!r}; install the same on both")
    return {"proof": key and _proof(key, f"worker {both}")}


def greet_worker(link: Link, key: str | None) -> None:
    """The root's side."""
    opening, challenge = _expect(link), secrets.token_hex(16)
    if "challenge" not in opening:
        raise LinkError("does not speak warmlm's protocol")
    if opening.get("keyed") and not key:
        raise LinkError("needs its key; give the root the same --api-key")
    if not opening.get("keyed") and not ipaddress.ip_address(link.sock.getpeername()[0]).is_loopback:
        raise LinkError("has no --api-key, which it needs off loopback")
    both, key = f"{opening['challenge']} {challenge}", key if opening.get("keyed") else None
    link.send({"challenge": challenge, "proof": key and _proof(key, f"root {both}"), "versions": _versions()})
    if "error" in (welcome := _expect(link)):
        raise LinkError(printable(welcome["error"]))
    if key and not _matches(welcome, key, f"worker {both}"):
        raise LinkError("could not prove that it has the --api-key")


def refuse(link: Link, reason: str) -> None:
    link.send({"error": reason})
    raise LinkError(f"was told that this worker {reason}")


def printable(text: object) -> str:
    """Another machine's words, for our log."""
    return "".join(filter(str.isprintable, str(text)[:1000]))


def _expect(link: Link) -> Message:
    timer = threading.Timer(SECONDS, link.hang_up)  # or a byte at a time could hold us for long
    timer.daemon = True
    timer.start()
    try:
        if (message := link.receive(SECONDS - 0.5, _LINE_BYTES)) is None:
            raise LinkError(f"gave no answer in {SECONDS} s")
        return message
    finally:
        timer.cancel()


def _versions() -> str:
    return f"warmlm {VERSION} (protocol {_PROTOCOL}), mlx {version('mlx')}, mlx-lm {version('mlx-lm')}"


def _proof(key: str, text: str) -> str:
    return hmac.new(key.encode(errors="surrogateescape"), text.encode(errors="replace"), "sha256").hexdigest()


def _matches(message: Message, key: str, text: str) -> bool:
    return hmac.compare_digest(str(message.get("proof")).encode(errors="replace"), _proof(key, text).encode())
