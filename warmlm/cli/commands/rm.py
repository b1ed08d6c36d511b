"""`warmlm rm` removes downloads and quantised copies, with their packed weights and conversations."""

import argparse

from warmlm.cli.flags import add_flags, read_settings
from warmlm.models.fit import readable_size
from warmlm.models.store.names import canonical_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="MODEL", help="a name that `warmlm list` shows")
    add_flags(parser, "--cache-dir")


def run(arguments: argparse.Namespace) -> int:
    from warmlm.models.store.inventory import remove

    root = read_settings(arguments).cache_root
    for name in dict.fromkeys(map(canonical_name, arguments.names)):
        print(f"removed {name} ({readable_size(remove(name, root))})")
    return 0
