"""`warmlm ps` shows the models that the running server has loaded."""

import argparse
from datetime import UTC, datetime, timedelta

from warmlm.cli.connection import Connection, add_address_flags
from warmlm.cli.flags import read_settings
from warmlm.cli.terminal import local_time, print_table, printable
from warmlm.models.fit import readable_size
from warmlm.models.store.names import canonical_name

_FOREVER = timedelta(days=3650)  # Ollama's API gives a distant date for "never".


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    rows = [("NAME", "WEIGHTS", "CONTEXT", "UNTIL")]
    models = Connection.to(read_settings(arguments)).get("/api/ps")["models"]
    for model in models:
        expiry = datetime.fromisoformat(model["expires_at"])
        until = "forever" if expiry - datetime.now(UTC) > _FOREVER else local_time(expiry.timestamp())
        rows.append((canonical_name(model["name"]), readable_size(model["size"]), str(model["context_length"]), until))
    print_table(rows)
    for model in models:
        experts = model.get("experts_on_disk")
        if experts:
            print(
                f"{printable(canonical_name(model['name']))} also reads {readable_size(experts['total_bytes'])} of "
                f"experts from disk, with memory for {readable_size(experts['memory_bytes'])}: "
                f"{experts['hit_rate']:.0%} hits so far, and about {experts['tokens_per_second']} tokens a second"
            )
    return 0
