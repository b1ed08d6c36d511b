"""`warmlm list` shows the models on this machine, and what each takes on disk."""

import argparse

from warmlm.cli.flags import add_flags, read_settings
from warmlm.cli.terminal import local_time, print_table
from warmlm.models.fit import readable_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "--cache-dir")


def run(arguments: argparse.Namespace) -> int:
    from warmlm.models.store.inventory import disk_usage

    rows = []
    for model, derived in disk_usage(read_settings(arguments).cache_root).items():
        packed = sum(item.nbytes for item in derived if item.is_packed)
        conversations = sum(item.nbytes for item in derived if not item.is_packed)
        total, *shares = map(readable_size, (model.nbytes + packed + conversations, packed, conversations))
        modified = model.modified or max((item.used for item in derived), default=0)
        rows.append((model.name, total, model.source, local_time(modified) if modified else "-", *shares))
    print_table([("NAME", "SIZE", "SOURCE", "MODIFIED", "PACKED", "CONVERSATIONS"), *sorted(rows)])
    return 0
