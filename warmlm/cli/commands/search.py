"""`warmlm search` finds models on the Hub that run here, or suggests some for this machine's memory."""

import argparse
import logging

from warmlm.cli.flags import add_flags, read_settings
from warmlm.cli.terminal import note, print_table, printable
from warmlm.errors import StartupError
from warmlm.models.fit import readable_size

_HELP = {"memory_limit": "the memory that a model must fit in (90%% of the machine, or what is free)"}
_LONGEST_QUERY = 200  # characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", nargs="*", metavar="WORDS", help="words of a model's name; with none, it suggests some"
    )
    add_flags(parser, "--memory-limit --device", _HELP)


def run(arguments: argparse.Namespace) -> int:

    from warmlm.kernels.backend import choose_backend
    from warmlm.models.store.search import Search

    words = " ".join(" ".join(arguments.words).split())
    if len(words) > _LONGEST_QUERY:
        raise StartupError(f"a search may have {_LONGEST_QUERY} characters, and this one has {len(words)}.")
    settings = read_settings(arguments)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # or it reports each retry of each request
    search = Search(choose_backend(settings.device), settings.memory_limit)
    memory = readable_size(search.memory_limit)
    if not words:
        rows = [(each.name, each.form, f"about {readable_size(each.nbytes)}") for each in search.suggest()]
        if not rows:
            raise StartupError(f"no suggested model fits in {memory}; try `warmlm search smollm2 135m`.")
        print_table([("NAME", "FORM", "SIZE"), *rows])
        note(f"\nThese fit in {memory}, and the smaller ones answer faster. Try one with `warmlm run NAME`.")
        return 0

    found = search.find(words)
    if search.unanswered:
        note(f"The Hub did not describe {search.unanswered} of the matches, so they are left out.")
    if not found:
        raise StartupError(f"found no model that warmlm can run for {printable(words)!r}; try fewer words.")
    results = [
        (each.name, each.form, readable_size(each.nbytes), each.fits, f"{each.downloads:,}", "gated" * each.is_gated)
        for each in found
    ]
    print_table([("NAME", "FORM", "SIZE", "FITS", "DOWNLOADS", ""), *results])
    note(f"\nFITS is for {memory} of memory. Download one with `warmlm pull NAME`.")
    return 0
