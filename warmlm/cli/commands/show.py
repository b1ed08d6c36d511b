"""`warmlm show` describes a model, with or without a running server. It loads no weights."""

import argparse

from warmlm.cli.connection import add_address_flags
from warmlm.cli.description import PARTS, find_description, print_part
from warmlm.cli.flags import read_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="MODEL", help="a downloaded model, a path, or a name on the running server")
    parts = parser.add_mutually_exclusive_group()
    for part in PARTS[1:]:
        parts.add_argument(f"--{part}", dest="part", action="store_const", const=part, help=f"print only the {part}")
    add_address_flags(parser, more="--cache-dir")


def run(arguments: argparse.Namespace) -> int:
    print_part(arguments.part or "info", find_description(arguments, read_settings(arguments)))
    return 0
