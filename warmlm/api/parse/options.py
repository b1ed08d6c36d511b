"""The generation options that all dialects share."""

from dataclasses import replace
from typing import Any

from warmlm.api.parse.fields import Fields, shown
from warmlm.chat.prompt import Prompt
from warmlm.errors import RequestError
from warmlm.inference.request import GenerateRequest, Sampling, Unmasking
from warmlm.inference.served import ServedModel

MAX_N = 128
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_TOP_LOGPROBS = 20
MAX_MESSAGES = MAX_PARTS = 20_000

# Options of other servers that change the answer and that we lack, with the values that change nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "modalities": (["text"],),
    "web_search_options": (),
    "suffix": ("",),
    "functions": ([],),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "use_beam_search": (False,),
    "grammar": ("",),
    "json_schema": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "structured_outputs": (),
    "chat_template": (),
}


def read_request(
    fields: Fields, served: ServedModel, prompts: list[Prompt], stop_name: str = "stop"
) -> GenerateRequest:
    if not served.generates:
        raise RequestError(
            f"{served.name} makes embeddings, and can't write; start warmlm with a chat model too", "model"
        )
    return GenerateRequest(
        tuple(prompts),
        _read_sampling(fields, served),
        n=fields.integer("n", 1, MAX_N) or 1,
        stop=_read_stops(fields, stop_name),
        ignore_eos=fields.flag("ignore_eos"),
        unmasking=_read_unmasking(fields, served),
    )


def refuse_lacking(fields: Fields) -> None:
    for name, neutral in _LACKING.items():
        if name in fields and fields.get(name) not in neutral:
            fields.refuse(name, "would change the answer, and warmlm does not support it; leave it out")


def _read_sampling(fields: Fields, served: ServedModel) -> Sampling:
    top_k = fields.integer("top_k", -1)
    stated: dict[str, Any] = {
        "temperature": fields.number("temperature", 0, 100),
        "top_p": fields.number("top_p", 0, 1),
        "top_k": top_k and max(0, top_k),
        "min_p": fields.number("min_p", 0, 1),
        "seed": fields.integer("seed"),
        "presence_penalty": fields.number("presence_penalty", -2, 2),
        "frequency_penalty": fields.number("frequency_penalty", -2, 2),
        # The second is llama.cpp's name for it.
        "repetition_penalty": fields.number("repetition_penalty", 0.01, 100)
        or fields.number("repeat_penalty", 0.01, 100),
        "repetition_context_size": fields.integer("repetition_context_size", 0, 2**31),
        "logit_bias": _read_bias(fields, served.token_count),
    }
    return replace(served.defaults, **{name: value for name, value in stated.items() if value is not None})


def _read_unmasking(fields: Fields, served: ServedModel) -> Unmasking:
    if "diffusion" not in served.capabilities:
        for name in filter(fields.__contains__, ("steps", "block_length")):
            fields.refuse(
                name, f"would change the answer of a masked-diffusion model, and {served.name} is not one; leave it out"
            )
        return Unmasking()
    if fields.get("cfg_scale"):
        fields.refuse("cfg_scale", "would change the answer, and warmlm does not support it; leave it out")
    return Unmasking(
        fields.integer("steps", 1),
        fields.integer("block_length", 1) or Unmasking.block_length,
        fields.number("threshold", 0, 1),
        fields.flag("block_cache"),
        fields.one_of("remasking", ("low_confidence", "random"), "low_confidence") == "random",
    )


def _read_bias(fields: Fields, token_count: int) -> dict[int, float]:
    bias = {}
    for key, value in fields.object("logit_bias").values.items():
        if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < token_count):
            fields.refuse("logit_bias", f"must have token ids from 0 to {token_count - 1} as keys, got {shown(key)}")
        if type(value) not in (int, float) or not -100 <= value <= 100:
            fields.refuse("logit_bias", f"must have numbers from -100 to 100 as values, got {shown(value)}")
        bias[int(key)] = float(value)
    return bias


def _read_stops(fields: Fields, name: str) -> tuple[str, ...]:
    value = fields.get(name)
    stops = [] if value is None else value if isinstance(value, list) else [value]
    if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in stops):
        fields.invalid(name, f"a string or up to {MAX_STOPS} strings, of up to {MAX_STOP_LENGTH} characters each")
    return tuple(stops)
