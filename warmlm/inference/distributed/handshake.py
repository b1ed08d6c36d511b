"""How a root and a worker prove that they share a key, without sending it, and that they run the same code."""

import hmac
import ipaddress
import secrets
import threading
from importlib.metadata import version

from warmlm.inference.distributed.link import Link, LinkError
from warmlm.jsonl import Message
from warmlm.version import VERSION

SECONDS = 10  # for each message
_PROTOCOL = 2
_LINE_BYTES = 4096


def greet_root(link: Link, key: str | None) -> Message:
    """Do the worker's side, and return the message that completes it, which the worker sends once it is free.

    The root proves itself first, so a stranger gets nothing to guess the key from.
    """
    challenge = secrets.token_hex(16)
    link.send({"challenge": challenge, "keyed": bool(key)})
    hello = _expect(link)
    challenges = f"{challenge} {hello.get('challenge')}"
    if key and not _proves(hello, key, f"root {challenges}"):
        refuse(link, "has another --api-key; give the root and its workers the same one")
    own = _versions()
    if hello.get("versions") != own:
        refuse(link, f"runs {own}, and the root {str(hello.get('versions'))[:200]!r}; install the same on both")
    return {"proof": key and _proof(key, f"worker {challenges}")}


def greet_worker(link: Link, key: str | None) -> None:
    """Do the root's side."""
    opening = _expect(link)
    if "challenge" not in opening:
        raise LinkError("does not speak warmlm's protocol")
    if not opening.get("keyed"):
        if not ipaddress.ip_address(link.sock.getpeername()[0]).is_loopback:
            raise LinkError("has no --api-key, which it needs off loopback")
        key = None
    elif not key:
        raise LinkError("needs its key; give the root the same --api-key")

    challenge = secrets.token_hex(16)
    challenges = f"{opening['challenge']} {challenge}"
    link.send({"challenge": challenge, "proof": key and _proof(key, f"root {challenges}"), "versions": _versions()})
    welcome = _expect(link)
    if "error" in welcome:
        raise LinkError(printable(welcome["error"]))
    if key and not _proves(welcome, key, f"worker {challenges}"):
        raise LinkError("could not prove that it has the --api-key")


def refuse(link: Link, reason: str) -> None:
    """Tell the root why this worker will not serve it, and raise `LinkError`."""
    link.send({"error": reason})
    raise LinkError(f"was told that this worker {reason}")


def printable(text: object) -> str:
    """Return another machine's words in a form that is safe for our log."""
    return "".join(filter(str.isprintable, str(text)[:1000]))


def _expect(link: Link) -> Message:
    timer = threading.Timer(SECONDS, link.hang_up)  # or a byte at a time could hold us for long
    timer.daemon = True
    timer.start()
    try:
        message = link.receive(SECONDS - 0.5, _LINE_BYTES)
    finally:
        timer.cancel()
    if message is None:
        raise LinkError(f"gave no answer in {SECONDS} s")
    return message


def _versions() -> str:
    return f"warmlm {VERSION} (protocol {_PROTOCOL}), mlx {version('mlx')}, mlx-lm {version('mlx-lm')}"


def _proof(key: str, text: str) -> str:
    return hmac.new(key.encode(errors="surrogateescape"), text.encode(errors="replace"), "sha256").hexdigest()


def _proves(message: Message, key: str, text: str) -> bool:
    return hmac.compare_digest(str(message.get("proof")).encode(errors="replace"), _proof(key, text).encode())
