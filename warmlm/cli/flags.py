"""Turns the flags, the variables WARMLM_<NAME> and the config file into `Settings`, in that order of precedence."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from warmlm.config import values
from warmlm.config.file import Config, read_config
from warmlm.config.options import FLAGS, GROUPS, Flag
from warmlm.config.variants import list_variants
from warmlm.errors import StartupError
from warmlm.models.store.names import canonical_name, is_path
from warmlm.settings import ModelChoice, Settings

_Values = dict[str, Any]  # by the field of `Settings`
# In the [server] table, these are about the files of the model that is named there.
_NOT_FOR_ANOTHER_MODEL = ("adapter", "tokenizer", "revision", "chat_template", "draft", "workers", "sock")


def add_flags(
    parser: argparse.ArgumentParser, only: str | None = None, helps: Mapping[str, str] = {}, *, config: bool = True
) -> None:
    """Add the flags of `serve`, or `only` the groups and flags named there. `helps` replace texts, by field.

    With `config`, the command reads the config file.
    """
    wanted = set(only.split()) if only else set(GROUPS)
    if config:
        wanted.add("--config")
    for title, flags in GROUPS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            if title in wanted or flag.name in wanted:
                group.add_argument(*flag.names.split(), help=helps.get(flag.field, flag.help), **_behaviour_of(flag))
    if only is None:
        # distributed-llama's command lines have these. The types come from the checkpoint and the kernels here.
        parser.add_argument("--buffer-float-type", "--weights-float-type", dest="unused", help=argparse.SUPPRESS)


def _behaviour_of(flag: Flag) -> _Values:
    if flag.parse is values.switch:
        return {"action": "store_const", "const": True}
    behaviour: _Values = {"type": flag.parse, "metavar": flag.value}
    if flag.parse in (values.names, values.adapter):
        behaviour["action"] = "append"
    elif flag.parse is values.addresses:
        behaviour |= {"action": "extend", "nargs": "+"}
    return behaviour


def read_settings(arguments: argparse.Namespace) -> Settings:
    """Return a command's settings. `positional` holds MODEL, or a list of them."""
    given = vars(arguments)
    stated = {flag.field: _value_of(flag, given[flag.field]) for flag in FLAGS if flag.field in given}
    stated = {field: value for field, value in stated.items() if value is not None}
    path: Any = stated.pop("config", None)
    config = read_config(path) if "config" in given else Config()
    chosen: _Values = {**given.get("defaults", {}), **config.server, **stated}
    if "unix_socket" not in stated and stated.keys() & {"host", "port"}:
        chosen.pop("unix_socket", None)
    workers = chosen.get("workers", ())
    if len(set(workers)) < len(workers):
        raise StartupError("--workers names one worker twice; each takes one shard.")
    _choose_models(chosen, given, config.models, serves_all=path is not None)
    _choose_adapters(chosen)
    settings = Settings(**chosen, from_file=frozenset(config.server.keys() - stated.keys()), configured=config.models)
    settings.place_downloads()
    return settings


def choose_model(settings: Settings, name: str | None) -> Settings:
    """Return the settings for serving only the model of this name, or the server's default model."""
    choice = (
        _choice_for(name, settings.configured) if name else next(iter(settings.models), ModelChoice(settings.model))
    )
    dropped = _NOT_FOR_ANOTHER_MODEL if choice.model != settings.model else ()
    defaults = {field: getattr(Settings, field) for field in dropped if field in settings.from_file}
    if "adapter" in defaults:
        defaults["adapters"] = ()
    return replace(
        settings,
        model=choice.model,
        alias=choice.alias,
        models=(choice,),
        models_dir=None,
        library=False,
        allow_pull=False,
        embedding_model=None,
        rerank_model=None,
        **defaults,
    )


def read_log_level(arguments: argparse.Namespace) -> str:
    """Return the log level. A command that lacks --log-level still reads its variable."""
    flag = next(flag for flag in FLAGS if flag.field == "log_level")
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


def _choose_models(chosen: _Values, given: _Values, configured: tuple[ModelChoice, ...], *, serves_all: bool) -> None:
    """Set `model` to the default model, and `models` to all that are served.

    The config file's models are served if no MODEL is named, or with `serves_all`, when --config named the file.
    """
    positional = given.get("positional") or []
    named = list(dict.fromkeys([positional] if isinstance(positional, str) else positional))
    if "" in named:
        raise StartupError("MODEL is empty; give a Hub id, a folder or a file.")
    if named and given.get("model") not in (None, *named):
        raise StartupError(f"two models were given, {named[0]} and {given['model']}; name one, or both as MODEL.")
    if not named and chosen.get("model"):
        named = [chosen["model"]]
    models = [_choice_for(name, configured) for name in named]
    if serves_all or not named:
        models += [choice for choice in configured if choice not in models]
    first = models[0].model if models else chosen.get("embedding_model") or chosen.get("rerank_model")
    if first:
        chosen["model"] = first
    chosen["models"] = tuple(models)


def _choice_for(name: str, configured: tuple[ModelChoice, ...]) -> ModelChoice:
    """Return the config file's model or the variant of this name. Any other name is the store's to resolve."""
    candidates = configured if is_path(name) else (*list_variants(), *configured)
    choices = {canonical_name(str(choice.alias)).casefold(): choice for choice in candidates}
    return choices.get(canonical_name(name).casefold(), ModelChoice(name))


def _choose_adapters(chosen: _Values) -> None:
    """Set `adapters` to those with a name, and `adapter` to the one without."""
    given = chosen.pop("adapter", ())
    unnamed = [path for name, path in given if not name]
    if unnamed:
        chosen["adapter"] = unnamed[-1]
    if len(set(unnamed)) > 1:
        raise StartupError("--adapter is given twice without a name; write each as NAME=PATH.")
    chosen["adapters"] = tuple((name, path) for name, path in given if name)
