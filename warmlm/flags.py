"""The flags that become `Settings`. Each also reads the variable WARMLM_<NAME>."""

import argparse
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from warmlm.errors import StartupError
from warmlm.machine import user_path
from warmlm.settings import Settings


def size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"expected a size such as 512M or 5G, got {text!r}")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _within(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        bounds = f"from {low} to {high}" if high < math.inf else f"of {low} or more"
        raise argparse.ArgumentTypeError(
            f"expected {'an integer' if kind is int else 'a number'} {bounds}, got {text!r}"
        )

    return parse


def _one_of(options: dict[str, Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if text.lower() not in options:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(options)}, got {text!r}")
        return options[text.lower()]

    return parse


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _addresses(text: str) -> list[str]:
    for address in _names(text):
        if not (match := re.fullmatch(r"[\w.-]{1,253}:(\d{1,5})", address, re.ASCII)) or not 0 < int(match[1]) < 65536:
            raise argparse.ArgumentTypeError(f"expected HOST:PORT, with an IPv4 address or a name, got {address!r}")
    return _names(text)


_switch = _one_of({"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False})


@dataclass(frozen=True)
class Flag:
    names: str  # the first, with underscores, is the field of `Settings`
    value: str
    parse: Callable[[str], Any]
    help: str

    @property
    def field(self) -> str:
        return self.names.split()[0].removeprefix("--").replace("-", "_")


GROUPS = {
    "listening": [
        Flag("--host", "HOST", str, "address to listen on (127.0.0.1)"),
        Flag("--port", "PORT", _within(int, 0, 65535), "port to listen on (8080; 0 picks one)"),
        Flag("--unix-socket", "PATH", user_path, "listen here, and not on TCP"),
        Flag("--api-key", "KEY", str, "key that clients must send"),
        Flag("--request-timeout", "SECONDS", _within(float, 0.001, 10**7), "end a request with 504 after this long"),
        Flag("--shutdown-grace", "SECONDS", _within(float, 0, 10**7), "time for open requests to end at a stop (8)"),
        Flag("--allow-origin", "ORIGIN", _names, "web origins to allow beside local ones; * for all"),
        Flag("--allow-host", "NAME", _names, "host names to answer to on loopback; * for all"),
    ],
    "model": [
        Flag("--model --target", "MODEL", str, "the same as MODEL"),
        Flag("--embedding-model", "MODEL", str, "serve /v1/embeddings with this, beside MODEL or alone"),
        Flag("--tokenizer", "MODEL", str, "take the tokenizer from here"),
        Flag("--revision", "REV", str, "branch, tag or commit on the Hub"),
        Flag("--adapter", "PATH", user_path, "folder of a LoRA adapter from mlx-lm"),
        Flag("--idle-unload", "SECONDS", _within(float, 0.001, 10**7), "free the model after this long without work"),
        Flag("--chat-template", "FILE", user_path, "Jinja template to use in place of the model's"),
        Flag("--quantize", "4|8", _one_of({"4": 4, "8": 8}), "quantise the weights while loading"),
        Flag("--max-seq-len", "N", _within(int, 2), "context length (the model's)"),
        Flag("--trust-remote-code", "", _switch, "run Python code that comes with the model"),
    ],
    "compute": [
        Flag("--device", "auto|cpu|gpu", _one_of({"auto": "auto", "cpu": "cpu", "gpu": "gpu"}), "where to run (auto)"),
        Flag("--threads --nthreads", "N", _within(int, 1, 1024), "threads of the CPU kernels (the usable cores)"),
        Flag("--sock", "PATH", user_path, "generate with the outside engine on this Unix socket"),
        Flag("--parallel", "N", _within(int, 1, 256), "replies to generate at once (8)"),
        Flag("--memory-limit", "SIZE", size, "memory for the whole process (90%% of the machine, or what is free)"),
        Flag("--workers", "HOST:PORT", _addresses, "machines that run `warmlm worker`, to share the model with"),
        Flag(
            "--distributed-backend",
            "ring|jaccl|nccl",
            _one_of({name: name for name in ("ring", "jaccl", "nccl")}),
            "how MLX sends tensors between them (ring)",
        ),
    ],
    "sampling defaults": [
        Flag("--temperature", "T", _within(float, 0, 100), "(the model's, or 1)"),
        Flag("--top-p --topp", "P", _within(float, 0, 1), "(the model's, or 1)"),
        Flag("--seed", "N", _within(int, -(2**63)), "(a new one for each request)"),
    ],
    "cache": [
        Flag("--cache-memory", "SIZE", size, "budget in memory (a quarter of what the weights leave)"),
        Flag("--cache-disk", "SIZE", size, "budget on disk (5G; 0 is off)"),
        Flag("--cache-dir", "PATH", user_path, "folder on disk (warmlm, in the user's cache folder)"),
    ],
    "speculation": [
        Flag("--draft", "lookup|none|MODEL", str, "where drafts come from (lookup)"),
        Flag("--block-size", "N", _within(int, 2, 64), "most tokens that one reply verifies in a pass"),
    ],
}


def add_flags(parser: argparse.ArgumentParser, only: str | None = None, helps: Mapping[str, str] = {}) -> None:
    """`only` names groups and flags, with spaces between. `helps` replace the usual texts, by field."""
    for title, flags in GROUPS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            if only is None or {title, flag.names.split()[0]} & set(only.split()):
                options: dict[str, Any] = {"type": flag.parse, "metavar": flag.value}
                if flag.parse is _switch:
                    options = {"action": "store_const", "const": True}
                elif flag.parse is _names:
                    options["action"] = "append"
                elif flag.parse is _addresses:
                    options |= {"action": "extend", "nargs": "+"}
                group.add_argument(*flag.names.split(), help=helps.get(flag.field, flag.help), **options)


def read_settings(arguments: argparse.Namespace) -> Settings:
    given = vars(arguments)
    values: dict[str, Any] = dict(given.get("defaults", {}))
    if positional := given.get("positional"):
        if given["model"] not in (None, positional):
            raise StartupError(f"two models were given, {positional} and {given['model']}; name one.")
        given = {**given, "model": positional}
    for flag in (flag for flags in GROUPS.values() for flag in flags if flag.field in given):
        value, variable = given[flag.field], f"WARMLM_{flag.field.upper()}"
        if isinstance(value, list):  # each of its words may name several
            value = [name for names in value for name in names]
        if value is None and os.environ.get(variable):
            try:
                value = flag.parse(os.environ[variable])
            except argparse.ArgumentTypeError as error:
                raise StartupError(f"{variable}: {error}.") from None
        if value == "":
            raise StartupError(f"{flag.names.split()[0]} is empty; give it a value, or leave it out.")
        if value is not None:
            values[flag.field] = tuple(value) if isinstance(value, list) else value
    if len(set(workers := values.get("workers", ()))) < len(workers):
        raise StartupError("--workers names one worker twice; each takes one share.")
    if "embedding_model" in values:
        values.setdefault("model", values["embedding_model"])
    return Settings(**values)
