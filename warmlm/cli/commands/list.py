"""`warmlm list` shows the models on this machine, and what each takes on disk."""

import argparse
import shlex
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from warmlm.cli.flags import add_flags, read_settings
from warmlm.cli.terminal import local_time, print_table, printable
from warmlm.models.fit import readable_size

if TYPE_CHECKING:
    from warmlm.models.store.derived import Derived
    from warmlm.models.store.inventory import StoredModel

_Usage = dict["StoredModel", list["Derived"]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "--cache-dir")


def run(arguments: argparse.Namespace) -> int:
    from warmlm.models.store.inventory import disk_usage

    usage = disk_usage(read_settings(arguments).cache_root)
    rows = []
    for model, derived in usage.items():
        packed = sum(item.nbytes for item in derived if item.is_packed)
        conversations = sum(item.nbytes for item in derived if not item.is_packed)
        total, *shares = map(readable_size, (model.nbytes + packed + conversations, packed, conversations))
        modified = model.modified or max((item.used for item in derived), default=0)
        rows.append((model.name, total, model.source, local_time(modified) if modified else "-", *shares))
    print_table([("NAME", "SIZE", "SOURCE", "MODIFIED", "PACKED", "CONVERSATIONS"), *sorted(rows)])
    if usage and sys.stdout.isatty():  # a script reads only the table
        print(*_summary(usage), sep="\n")
    return 0


def _summary(usage: _Usage) -> Iterator[str]:
    """Say what all the rows take together, and how to keep one form of the models that have several."""
    yield f"\n{readable_size(_bytes_of(list(usage), usage))} in all"
    for model in usage:
        copies = [each for each in usage if each.origin and each.origin.name == model.name]
        if copies and model.source == "download":
            name = printable(model.name)
            total = readable_size(_bytes_of([model, *copies], usage))
            yield f"{name} takes {total} with its quantised copies; `warmlm rm {shlex.quote(name)}` keeps only those"
    packed = sum(item.nbytes for items in usage.values() for item in items if item.is_packed and not item.is_prepared)
    if packed:
        advice = "`warmlm rm --packed MODEL` removes a model's, and `serve --no-mmap` writes none"
        yield f"Packed weights take {readable_size(packed)}; {advice}"


def _bytes_of(models: list["StoredModel"], usage: _Usage) -> int:
    """Count a file that several models share once."""
    from warmlm.models.store.inventory import size_of

    files = size_of(file for model in models for file in model.files)
    return files + sum(item.nbytes for model in models for item in usage[model])
