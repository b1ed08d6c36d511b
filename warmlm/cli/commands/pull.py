"""`warmlm pull` downloads a model from the Hugging Face Hub or from Ollama's registry."""

import argparse
import sys
import threading
import time
from dataclasses import replace

from warmlm.cli.flags import add_flags, choose_model, read_settings
from warmlm.cli.terminal import printable
from warmlm.errors import StartupError
from warmlm.models.fit import readable_size

_HELP = {
    "quantize": "check that the model fits in memory at these bits, as it will be served",
    "memory_limit": "the memory that the model must fit in (90%% of the machine, or what is free)",
}
_BAR_WIDTH = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="MODEL", help="a Hub id, a name in Ollama's library, or a model's URL")
    add_flags(parser, "--revision --quantize --memory-limit --device --cache-dir", _HELP)


def run(arguments: argparse.Namespace) -> int:
    from warmlm.models.store.inventory import pull

    if not arguments.name:
        raise StartupError("MODEL is empty; give a Hub id, or a name in Ollama's library.")
    settings = choose_model(read_settings(arguments), arguments.name)
    options = settings.models[0].options
    own = {name: value for name, value in options.items() if getattr(arguments, name, None) is None}  # a flag wins
    settings = replace(settings, **own)  # type: ignore[arg-type]
    progress = _Progress()
    try:
        model = pull(
            settings.model,
            revision=settings.revision,
            memory_limit=settings.memory_limit,
            quantize=settings.quantize,
            device=settings.device,
            progress=progress.show,
            cache_root=settings.cache_root,
        )
    finally:
        progress.close()
    print(f"pulled {printable(model.name)} ({readable_size(model.nbytes)})")
    return 0


class _Progress:
    """Draws a bar on a terminal. In a log, it writes a line now and then."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._lock = threading.Lock()
        self._shown: str | None = None
        self._due = 0.0

    def show(self, done: int, total: int) -> None:
        share = min(1, done / total) if total else 1
        line = f"{share:4.0%} of {readable_size(total)}"
        with self._lock:
            if line == self._shown or (time.monotonic() < self._due and share < 1):
                return
            self._shown = line
            self._due = time.monotonic() + (0 if self._on_terminal else 5)
            bar = ("#" * int(share * _BAR_WIDTH)).ljust(_BAR_WIDTH)
            print(f"\r[{bar}] {line}" if self._on_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._on_terminal and self._shown:
            print(file=sys.stderr)
