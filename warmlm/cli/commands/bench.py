"""`warmlm bench` measures this machine's speed with one model."""

import argparse

from warmlm.cli.flags import add_flags, choose_model, read_settings
from warmlm.settings import DEFAULT_MODEL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("positional", nargs="?", metavar="MODEL", help=f"a Hub id or a folder ({DEFAULT_MODEL})")
    parser.add_argument(
        "--compare", action="store_true", help="run mlx-lm beside warmlm, and check that their greedy tokens agree"
    )
    add_flags(parser, "model --device --threads")


def run(arguments: argparse.Namespace) -> int:
    from warmlm.cli.benchmark import bench, compare

    measure = compare if arguments.compare else bench
    for line in measure(choose_model(read_settings(arguments), None)):
        print(line, flush=True)
    return 0
