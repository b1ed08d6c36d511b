"""`warmlm rm` removes downloads, quantised copies and variants, with their packed weights and conversations."""

import argparse

from warmlm.cli.flags import add_flags, read_settings
from warmlm.cli.terminal import printable
from warmlm.models.fit import readable_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="MODEL", help="a name that `warmlm list` shows")
    add_flags(parser, "--cache-dir")


def run(arguments: argparse.Namespace) -> int:
    from warmlm.models.store.removal import name_to_remove, remove

    root = read_settings(arguments).cache_root
    names = [name_to_remove(typed, root) for typed in arguments.names]  # first, since a removal changes what they mean
    for name in dict.fromkeys(names):
        print(f"removed {printable(name)} ({readable_size(remove(name, root))})")
    return 0
