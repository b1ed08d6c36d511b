"""The flags that become `Settings`. Each also reads the variable WARMLM_<NAME>."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmlm import values
from warmlm.errors import StartupError
from warmlm.machine import user_path
from warmlm.settings import ModelChoice, Settings
from warmlm.values import one_of, size, switch, within

_Values = dict[str, Any]  # by the field of `Settings`
_SECONDS = within(float, 0.001, 10**7)


@dataclass(frozen=True)
class Flag:
    names: str  # the first, with underscores, is the field of `Settings`
    value: str  # as the help shows it
    parse: values.Parser
    help: str

    @property
    def name(self) -> str:
        return self.names.split()[0]

    @property
    def field(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")


GROUPS = {
    "listening": [
        Flag("--host", "HOST", str, "address to listen on (127.0.0.1)"),
        Flag("--port", "PORT", within(int, 0, 65535), "port to listen on (8080; 0 picks one)"),
        Flag("--unix-socket", "PATH", user_path, "listen here, and not on TCP"),
        Flag("--api-key", "KEY", str, "key that clients must send"),
        Flag("--request-timeout", "SECONDS", _SECONDS, "end a request with 504 after this long"),
        Flag("--shutdown-grace", "SECONDS", within(float, 0, 10**7), "time for open requests to end at a stop (8)"),
        Flag("--allow-origin", "ORIGIN", values.names, "web origins to allow beside local ones; * for all"),
        Flag("--allow-host", "NAME", values.names, "host names to answer to on loopback; * for all"),
        Flag(
            "--log-level", "LEVEL", one_of("debug", "info", "warning", "error"), "debug, info, warning or error (info)"
        ),
    ],
    "model": [
        Flag("--model --target", "MODEL", str, "the same as MODEL"),
        Flag("--embedding-model", "MODEL", str, "serve /v1/embeddings with this, beside MODEL or alone"),
        Flag("--rerank-model", "MODEL", str, "serve /v1/rerank with this, beside MODEL or alone"),
        Flag("--tokenizer", "MODEL", str, "take the tokenizer from here"),
        Flag("--revision", "REV", str, "branch, tag or commit on the Hub"),
        Flag("--adapter", "[NAME=]PATH", values.adapter, "LoRA adapter for all requests, or for those that name it"),
        Flag("--idle-unload", "SECONDS", _SECONDS, "free a model after this long without work"),
        Flag("--chat-template", "FILE", user_path, "Jinja template to use in place of the model's"),
        Flag("--quantize", "BITS", one_of(3, 4, 5, 6, 8), "quantise the weights to 3, 4, 5, 6 or 8 bits"),
        Flag(
            "--quantize-effort", "none|high", one_of("none", "high"), "high calibrates on sample text; none only rounds"
        ),
        Flag("--kv-bits", "8|4", one_of(8, 4), "quantise the KV cache, for a longer context in the same memory"),
        Flag("--max-seq-len", "N", within(int, 2), "context length (the model's)"),
        Flag("--text-only", "", switch, "leave a model's vision encoder unloaded"),
        Flag("--trust-remote-code", "", switch, "run Python code that comes with the model"),
    ],
    "several models": [
        Flag("--config", "FILE", user_path, "TOML file that names models, each with its own options"),
        Flag("--models-dir", "PATH", user_path, "serve every model in this folder"),
        Flag("--library", "", switch, "serve every model that is downloaded"),
        Flag("--allow-pull", "", switch, "let clients download and delete models, through Ollama's API"),
    ],
    "prompts": [
        Flag("--system", "TEXT", str, "system prompt for chats that bring none"),
        Flag("--truncate", "", switch, "cut input that is too long, and don't refuse it"),
    ],
    "compute": [
        Flag(
            "--device", "auto|cpu|gpu", one_of("auto", "cpu", "gpu", synonyms={"metal": "gpu"}), "where to run (auto)"
        ),
        Flag("--threads --nthreads", "N", within(int, 1, 1024), "threads of the CPU kernels (the usable cores)"),
        Flag("--sock", "PATH", user_path, "generate with the outside engine on this Unix socket"),
        Flag("--parallel", "N", within(int, 1, 256), "replies that a model generates at once (8)"),
        Flag("--memory-limit", "SIZE", size, "memory for the whole process (90%% of the machine, or what is free)"),
        Flag("--workers", "HOST:PORT", values.addresses, "machines that run `warmlm worker`, to share the model with"),
        Flag("--distributed-backend", "NAME", one_of("ring", "jaccl", "nccl"), "ring, jaccl or nccl (ring)"),
    ],
    "sampling defaults": [
        Flag("--temperature", "T", within(float, 0, 100), "(the model's)"),
        Flag("--top-p --topp", "P", within(float, 0, 1), "(the model's)"),
        Flag("--top-k", "K", within(int, 0), "(the model's; 0 is no limit)"),
        Flag("--min-p", "P", within(float, 0, 1), "(the model's)"),
        Flag("--seed", "N", within(int, -(2**63)), "(a new one for each request)"),
    ],
    "prefix cache": [
        Flag("--cache-memory", "SIZE", size, "budget in memory (a quarter of what the weights leave)"),
        Flag("--cache-disk", "SIZE", size, "budget on disk (5G; 0 is off)"),
        Flag("--cache-dir", "PATH", user_path, "folder on disk (warmlm, in the user's cache folder)"),
    ],
    "speculative decoding": [
        Flag("--draft", "lookup|mtp|none|MODEL", str, "where drafts come from (lookup)"),
        Flag("--block-size", "N", within(int, 2, 64), "most tokens that one reply verifies in a pass"),
    ],
}
_FLAGS = [flag for flags in GROUPS.values() for flag in flags]
# What a model's table in the configuration file may set.
_PER_MODEL = (
    "model revision tokenizer chat_template quantize quantize_effort kv_bits max_seq_len truncate system text_only "
    "trust_remote_code idle_unload parallel temperature top_p top_k min_p seed adapter draft block_size"
)


def add_flags(parser: argparse.ArgumentParser, only: str | None = None, helps: Mapping[str, str] = {}) -> None:
    """Add the flags of `serve`, or `only` the groups and flags named there. `helps` replace texts, by field."""
    wanted = set(only.split()) if only else set(GROUPS)
    for title, flags in GROUPS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            if title in wanted or flag.name in wanted:
                group.add_argument(*flag.names.split(), help=helps.get(flag.field, flag.help), **_behaviour_of(flag))
    if only is None:
        # distributed-llama's command lines have these. The types come from the checkpoint and the kernels here.
        parser.add_argument("--buffer-float-type", "--weights-float-type", dest="unused", help=argparse.SUPPRESS)


def _behaviour_of(flag: Flag) -> _Values:
    if flag.parse is switch:
        return {"action": "store_const", "const": True}
    behaviour: _Values = {"type": flag.parse, "metavar": flag.value}
    if flag.parse in (values.names, values.adapter):
        behaviour["action"] = "append"
    elif flag.parse is values.addresses:
        behaviour |= {"action": "extend", "nargs": "+"}
    return behaviour


def read_settings(arguments: argparse.Namespace) -> Settings:
    """Combine the flags, the variables and the configuration file. `positional` holds MODEL, or a list of them."""
    given = vars(arguments)
    chosen: _Values = dict(given.get("defaults", {}))
    for flag in _FLAGS:
        value = _value_of(flag, given[flag.field]) if flag.field in given else None
        if value is not None:
            chosen[flag.field] = value
    workers = chosen.get("workers", ())
    if len(set(workers)) < len(workers):
        raise StartupError("--workers names one worker twice; each takes one shard.")
    _choose_models(chosen, given)
    _choose_adapters(chosen)
    return Settings(**chosen)


def read_log_level(arguments: argparse.Namespace) -> str:
    """Return the log level. A command that lacks --log-level still reads its variable."""
    flag = next(flag for flag in _FLAGS if flag.field == "log_level")
    return str(_value_of(flag, vars(arguments).get(flag.field)) or Settings.log_level)


def _value_of(flag: Flag, given: object) -> object:
    variable = f"WARMLM_{flag.field.upper()}"
    value = given
    if isinstance(given, list):  # A repeated flag may have several values each time.
        value = [part for parts in given for part in parts]
    elif given is None and os.environ.get(variable):
        try:
            value = flag.parse(os.environ[variable])
        except values.BadValue as error:
            raise StartupError(f"{variable}: {error}.") from None
    if value == "":
        raise StartupError(f"{flag.name} is empty; give it a value, or leave it out.")
    return tuple(value) if isinstance(value, list) else value


def _choose_models(chosen: _Values, given: _Values) -> None:
    """Set `model` to the default model, and `models` to all that are named."""
    positional = given.get("positional") or []
    named = list(dict.fromkeys([positional] if isinstance(positional, str) else positional))
    if "" in named:
        raise StartupError("MODEL is empty; give a Hub id, a folder or a file.")
    if named and given.get("model") not in (None, *named):
        raise StartupError(f"two models were given, {named[0]} and {given['model']}; name one, or both as MODEL.")
    if not named and chosen.get("model"):
        named = [chosen["model"]]
    models = [ModelChoice(name) for name in named]
    if "config" in chosen:
        models += _configured_models(chosen.pop("config"))
    first = models[0].model if models else chosen.get("embedding_model") or chosen.get("rerank_model")
    if first:
        chosen["model"] = first
    chosen["models"] = tuple(models)


def _choose_adapters(chosen: _Values) -> None:
    """Set `adapters` to those with a name, and `adapter` to the one without."""
    given = chosen.pop("adapter", ())
    unnamed = [path for name, path in given if not name]
    if unnamed:
        chosen["adapter"] = unnamed[-1]
    if len(set(unnamed)) > 1:
        raise StartupError("--adapter is given twice without a name; write each as NAME=PATH.")
    chosen["adapters"] = tuple((name, path) for name, path in given if name)


def _configured_models(path: Path) -> tuple[ModelChoice, ...]:
    from warmlm.cli.config_file import read_config

    parsers = {flag.field: flag.parse for flag in _FLAGS if flag.field in _PER_MODEL.split()}
    return read_config(path, parsers | {"adapter": user_path})
