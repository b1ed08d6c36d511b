"""Loads a model's tokenizer, its chat template and its defaults."""

import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from mlx_lm.utils import load_tokenizer

from warmlm.chat.messages import Conversation, Message
from warmlm.chat.template import FALLBACK, Template
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import RequestError, StartupError, one_line
from warmlm.inference.request import Sampling
from warmlm.models.families import bert
from warmlm.models.hub import read_json

_UNSTATED_CONTEXT = 32768  # recurrent models state none
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
# Tokens that end a turn. Many checkpoints leave theirs out of `eos_token_id`.
_TURN_ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|call|>",
    "<|return|>",
)


def load_vocabulary(
    folder: Path, model_folder: Path, *, trust_remote_code: bool, options: Mapping[str, Any] | None = None
) -> tuple[Vocabulary, Any]:
    """Also returns mlx-lm's wrapper, which knows its templates and tool-call parsers."""
    try:
        wrapper = load_tokenizer(folder, {"trust_remote_code": trust_remote_code, **(options or {})})
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise StartupError(
                "the tokenizer brings its own Python code; pass --trust-remote-code if you trust it."
            ) from None
        raise StartupError(f"can't load the tokenizer in {folder}: {one_line(error)}.") from None
    tokenizer, eos = wrapper._tokenizer, set(wrapper.eos_token_ids)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # transformers makes an empty one from no files
        raise StartupError(f"there is no tokenizer in {folder}; name one with --tokenizer.")
    for config in (text_config(model_folder), read_json(model_folder / "generation_config.json")):
        stated = config.get("eos_token_id")
        eos.update(stated if isinstance(stated, list) else [] if stated is None else [stated])
    eos.update(index for index, token in tokenizer.added_tokens_decoder.items() if token.content in _TURN_ENDS)
    return Vocabulary(tokenizer, eos - {None} or {tokenizer.sep_token_id} - {None}), wrapper  # BERT has only that


def load_template(wrapper: Any, override: Path | None, folder: Path | None = None) -> Template:
    """`folder` may have the template of an image processor, for a tokenizer that has none."""
    tokenizer = wrapper._tokenizer
    reserved = set(inspect.signature(tokenizer.apply_chat_template).parameters) | {"conversations", "self"}
    source = _read_template(override) if override else tokenizer.chat_template
    if source is None and wrapper.has_chat_template:  # a template written in Python
        return Template(partial(wrapper.apply_chat_template, tokenize=False), "", reserved)
    if source is None and folder:
        source = read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(source, dict):  # transformers picks among them, by whether there are tools
        return Template(partial(tokenizer.apply_chat_template, tokenize=False), "".join(source.values()), reserved)
    source = source or FALLBACK
    template = Template(partial(tokenizer.apply_chat_template, chat_template=source, tokenize=False), source, reserved)
    try:
        if override:
            template.render(Conversation((Message("user", "Hello"),)), template.call_format)
    except RequestError as error:
        raise StartupError(f"--chat-template {override} does not work: {error}.") from None
    return template


def context_length(folder: Path, wanted: int | None, overrides: Mapping[str, Any]) -> int:
    config = {**text_config(folder), **overrides}
    stated = next((config[key] for key in _CONTEXT_KEYS if isinstance(config.get(key), int)), None)
    if stated and config.get("model_type") in bert.MODEL_TYPES:
        stated -= bert.first_position(config)
    scaling = config.get("rope_scaling") or {}
    if stated and "yarn" in (scaling.get("type"), scaling.get("rope_type")):
        stated = max(stated, int(scaling.get("factor", 1) * scaling.get("original_max_position_embeddings", stated)))
    if wanted and stated and wanted > stated:
        raise StartupError(f"--max-seq-len is {wanted}, but the model's context is {stated} tokens.")
    return wanted or stated or _UNSTATED_CONTEXT


def sampling_defaults(folder: Path, temperature: float = 1.0) -> Sampling:
    config = read_json(folder / "generation_config.json")
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    stated: dict[str, Any] = {name: config[name] for name in names if isinstance(config.get(name), int | float)}
    stated["top_k"] = max(0, int(stated.get("top_k", 0)))
    if config.get("do_sample") is False:
        stated["temperature"] = 0.0
    return Sampling(**{"temperature": temperature, **stated})


def text_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    return {**(config.get("text_config") or {}), **{key: value for key, value in config.items() if value is not None}}


def _read_template(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"can't read --chat-template {path}: {one_line(error)}.") from None
