"""`warmlm rm` removes downloads, quantised copies and variants, with their packed weights and conversations."""

import argparse

from warmlm.cli.flags import add_flags, read_settings
from warmlm.cli.terminal import printable
from warmlm.models.fit import readable_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="MODEL", help="a name that `warmlm list` shows")
    parser.add_argument("--packed", action="store_true", help="remove only the packed weights; see serve --no-mmap")
    add_flags(parser, "--cache-dir")


def run(arguments: argparse.Namespace) -> int:
    from warmlm.models.store.removal import name_to_remove, remove, remove_packed

    root = read_settings(arguments).cache_root
    # The names are resolved first, since a removal changes what they mean.
    names = [name_to_remove(typed, root, listed_only=arguments.packed) for typed in arguments.names]
    for name in dict.fromkeys(names):
        nbytes = remove_packed(name, root) if arguments.packed else remove(name, root)
        what = "the packed weights of " if arguments.packed else ""
        print(f"removed {what}{printable(name)} ({readable_size(nbytes)})")
    return 0
