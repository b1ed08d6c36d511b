"""`warmlm cache` lists or clears the disk cache."""

import argparse
from pathlib import Path

from warmlm.cli.flags import add_flags, read_settings
from warmlm.cli.terminal import local_time, printable
from warmlm.errors import StartupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, dest="action")
    listing = actions.add_parser("list", help="show what is stored", allow_abbrev=False)
    add_flags(listing, "--cache-dir")
    clearing = actions.add_parser("clear", help="delete it all", allow_abbrev=False)
    clearing.add_argument("--conversations", action="store_true", help="keep the quantised copies of models")
    add_flags(clearing, "--cache-dir")


def run(arguments: argparse.Namespace) -> int:
    root = read_settings(arguments).cache_root
    if arguments.action == "list":
        _list(root)
    else:
        _clear(root, weights=not arguments.conversations)
    return 0


def _list(root: Path) -> None:
    from warmlm.cache.folder import summarise
    from warmlm.models.store import derived

    summaries = summarise(root) + derived.summarise(root)
    if summaries:
        print(f"{'SIZE':>10}  {'TOKENS':>9}  {'LAST USED':16}  MODEL")
    for each in summaries:
        model = f"{printable(each.model)} ({each.folder.relative_to(root)})"
        print(f"{_megabytes(each.nbytes):>10}  {each.tokens:>9}  {local_time(each.used)}  {model}")
    print(f"{_megabytes(sum(each.nbytes for each in summaries))} in {root}")


def _clear(root: Path, *, weights: bool) -> None:
    from warmlm.cache.folder import clear
    from warmlm.models.store import derived

    try:
        print(f"removed {_megabytes(clear(root) + (derived.clear(root) if weights else 0))} from {root}")
    except OSError as error:
        raise StartupError(f"can't clear {root}: {error.strerror}.") from None


def _megabytes(count: int) -> str:
    return f"{count / 2**20:.1f} MB"
