"""`warmlm list` shows the downloads and the quantised copies on this machine."""

import argparse

from warmlm.cli.flags import add_flags, read_settings
from warmlm.cli.terminal import local_time, print_table
from warmlm.models.fit import readable_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "--cache-dir")


def run(arguments: argparse.Namespace) -> int:
    from warmlm.models.store.inventory import list_models

    entries = list_models(read_settings(arguments).cache_root)
    rows = [(each.name, readable_size(each.nbytes), each.source, local_time(each.modified)) for each in entries]
    print_table([("NAME", "SIZE", "SOURCE", "MODIFIED"), *rows])
    return 0
