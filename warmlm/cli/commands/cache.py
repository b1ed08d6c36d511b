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
    clearing = actions.add_parser("clear", help="delete the conversations and the packed weights", allow_abbrev=False)
    clearing.add_argument("--conversations", action="store_true", help="keep the packed weights")
    add_flags(clearing, "--cache-dir")


def run(arguments: argparse.Namespace) -> int:
    root = read_settings(arguments).cache_root
    if arguments.action == "list":
        _list(root)
    else:
        _clear(root, packed=not arguments.conversations)
    return 0


def _list(root: Path) -> None:
    from warmlm.models.store.derived import list_derived
    from warmlm.models.store.inventory import list_copies

    rows = [(each.nbytes, each.tokens, each.used, each.name, each.path) for each in list_derived(root)]
    rows += [(each.nbytes, 0, each.modified, each.name, Path(each.location)) for each in list_copies(root)]
    if rows:
        print(f"{'SIZE':>10}  {'TOKENS':>9}  {'LAST USED':16}  MODEL")
    for nbytes, tokens, used, name, path in rows:
        print(
            f"{_megabytes(nbytes):>10}  {tokens:>9}  {local_time(used)}  {printable(name)} ({path.relative_to(root)})"
        )
    print(f"{_megabytes(sum(row[0] for row in rows))} in {root}")


def _clear(root: Path, *, packed: bool) -> None:
    from warmlm.cache.folder import clear
    from warmlm.models.store import copies, derived

    try:
        nbytes = clear(root) + derived.delete_all(derived.list_packed(root) if packed else [])
    except OSError as error:
        raise StartupError(f"can't clear {root}: {error.strerror}.") from None
    copies.remove_abandoned(root)
    print(f"removed {_megabytes(nbytes)} from {root}")
    if copies.list_copies(root):
        print("the quantised copies of models stay; `warmlm rm` removes one")


def _megabytes(count: int) -> str:
    return f"{count / 2**20:.1f} MB"
