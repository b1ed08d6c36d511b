"""Words the remedies in errors and warnings for a Python program, which has keywords where a server has flags."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from warmlm import machine
from warmlm.errors import RequestError, StartupError

# The flags that are keywords of `Model` or of its `serve`.
_FLAGS = (
    "revision adapter embedding-model rerank-model tokenizer chat-template quantize-effort quantize kv-bits "
    "max-seq-len text-only truncate system device threads memory-limit draft cache-memory cache-dir cache-disk "
    "no-mmap idle-unload trust-remote-code host port api-key"
)
_SWITCHES = ("text-only", "no-mmap", "truncate", "trust-remote-code")
_FLAG = re.compile(rf"(?<![^\s(])--({'|'.join(_FLAGS.split())})(?![\w-])(?: (?:(\d+)|(high|none|cpu|mtp))\b)?")
_COMMAND = re.compile(r"(`[^`]*`)")
_PHRASES = {
    'send "truncate": true or start warmlm with --truncate': "pass truncate=True",
    " (vlm: false, on the bridge)": "",
    "start warmlm with": "open the Model with",
    "name both as MODEL": "open a Model for each",
    "serve it as": "pass it as",
    "see the server's log": 'see the logger "warmlm"',
    "the server's ": "the ",
}


def reworded(message: str) -> str:
    for phrase, own in _PHRASES.items():
        message = message.replace(phrase, own)
    # A quoted command is still for a shell.
    parts = _COMMAND.split(message)
    return "".join(part if part.startswith("`") else _FLAG.sub(_as_keyword, part) for part in parts)


def _as_keyword(match: re.Match[str]) -> str:
    flag, number, word = match.groups()
    value = number or (word and f'"{word}"') or (flag in _SWITCHES and "True")
    keyword = flag.replace("-", "_")
    return f"{keyword}={value}" if value else keyword


@contextmanager
def rewording() -> Iterator[None]:
    try:
        yield
    except (RequestError, StartupError) as error:
        error.args = (reworded(str(error)),)
        raise


@contextmanager
def rewording_log() -> Iterator[None]:
    """Reword the log, and drop its warnings that nothing can be written where there is no folder."""

    def passes(record: logging.LogRecord) -> bool:
        record.msg = reworded(str(record.msg))
        return not any(str(each).startswith(f"{machine.NOWHERE}/") for each in record.args or ())

    log = logging.getLogger("warmlm")
    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)
