"""Fuzzes one of targets.py with atheris. The rest of the arguments are libFuzzer's.

PYTHONPATH=tests python tests/fuzz/run.py validators -max_total_time=600
"""

import copy
import gc
import json
import os
import random
import re
import sys
import tempfile
import types
from pathlib import Path

import atheris
from fuzz.seeds import lines_of
from fuzz.targets import TARGETS

import warmlm

_WATCHED = (
    "warmlm.api",
    "warmlm.cache.files",
    "warmlm.chat",
    "warmlm.httpcore",
    "warmlm.inference.distributed",
    "warmlm.inference.sampling.grammar",
    "warmlm.jsonl",
    "warmlm.models.checkpoint.gguf.header",
)
_SOURCE = "".join(path.read_text() for part in ("api", "chat") for path in Path(warmlm.__path__[0], part).rglob("*.py"))
WORDS = sorted({*re.findall(r'"([\w$<|>/.-]{1,30})"', _SOURCE), "$defs", "items", "pattern", "minimum", "maxLength"})
ODD = [None, True, False, 0, 1, -1, 2, 0.5, 1e-320, 1e308, 2**31, 2**63, 10**400, 49279, [], {}, [[]], [None], [{}]]
ODD += ["", " ", "\0", "\ud800", "\ufdd0", "\ufdd1", "\ufdd2", "<image>", "~a", "#", "{", "(", "é" * 300, "1e999"]


def mutate_json(data, max_size, seed):
    """Swaps, adds and drops values. Changing bytes alone would seldom get past the JSON parser."""
    dice = random.Random(seed)
    try:
        lines = [json.loads(line) for line in data.splitlines()]
    except (ValueError, RecursionError):
        lines = []
    if not lines or dice.random() < 0.15:
        return atheris.Mutate(data, max_size)
    containers = [lines]
    for container in containers:  # The list grows as it is walked.
        members = container.values() if type(container) is dict else container
        containers += [member for member in members if type(member) in (dict, list)]
    for _ in range(dice.randint(1, 3)):
        value = dice.choice(dice.choice([ODD, ODD, WORDS, containers]))
        _change(dice.choice(containers[1:] or containers), copy.deepcopy(value), dice)
    return lines_of(*lines).replace(b'"1e999"', b"1e999")[:max_size]


def _change(container, value, dice):
    """Drops a member, replaces one with `value`, or adds `value`."""
    keys = list(container) if type(container) is dict else range(len(container))
    roll = dice.random() if keys else 1
    if roll < 0.15:
        del container[dice.choice(keys)]
    elif roll < 0.6:
        container[dice.choice(keys)] = value
    elif type(container) is dict:
        container[dice.choice(WORDS)] = value
    else:
        container.append(value)


def main():
    name, *options = sys.argv[1:]
    folder = Path(tempfile.mkdtemp(prefix="warmlm-fuzz-"))
    corpus = folder / "corpus"
    corpus.mkdir()
    target = TARGETS[name](folder)
    # Atheris's import hook does not see an editable install.
    for function in [each for each in gc.get_objects() if type(each) is types.FunctionType]:
        if str(function.__module__).startswith(_WATCHED):
            atheris.instrument_func(function)
    for index, seed in enumerate(target.seeds):
        (corpus / str(index)).write_bytes(seed)
    arguments = [sys.argv[0], "-timeout=25", "-max_len=4096", "-rss_limit_mb=4096", *options, os.fspath(corpus)]
    atheris.Setup(arguments, target.__call__, **({"custom_mutator": mutate_json} if target.structured else {}))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
