"""Reads the generation options that all dialects share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from warmlm.api.parse.fields import Fields, shown
from warmlm.errors import ContextOverflow, RequestError
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import GenerateRequest, Sampling, Unmasking
from warmlm.json_types import JsonObject
from warmlm.settings import MAX_STOP_LENGTH, MAX_STOPS

MAX_N = 128
MAX_TOP_LOGPROBS = 20
MAX_SALT_LENGTH = 1024
MAX_MESSAGES = 20_000
MAX_PARTS = 20_000
TRUNCATION_HINT = 'to have it cut, send "truncate": true or start warmlm with --truncate'

_CAP_NAMES = ("max_completion_tokens", "max_tokens", "n_predict", "num_predict", "max_output_tokens")
_MAX_WINDOW = 2**31
_RANDOM_SEED = -1  # as llama.cpp has it


def read_request(
    fields: Fields, model: LoadedModel, stop_name: str = "stop", *, defaults: Sampling | None = None
) -> GenerateRequest:
    """Read the options into a request that has no prompt yet. `defaults` replace the model's own."""
    if not model.generates:
        job = "makes embeddings" if model.embedding else "ranks documents"
        raise RequestError(f"{model.name} {job}, and can't write; start warmlm with a chat model too", "model")
    return GenerateRequest(
        (),
        _read_sampling(fields, model, defaults or model.defaults),
        n=fields.integer(fields.first_of("n", "n_cmpl"), 1, MAX_N) or 1,
        default_max_tokens=None if any(name in fields for name in _CAP_NAMES) else model.default_max_tokens,
        stop=_read_stops(fields, stop_name) if stop_name in fields else model.default_stops,
        ignore_eos=fields.flag("ignore_eos"),
        unmasking=_read_unmasking(fields, model),
        cache_salt=_read_salt(fields),
    )


def read_token_cap(fields: Fields, default: int | None = None) -> int | None:
    """Read the most tokens of a reply, under OpenAI's or llama.cpp's name. Return None for -1, which is no cap."""
    name = fields.first_of("max_completion_tokens", "max_tokens", "n_predict")
    cap = fields.integer(name, -2 if name == "n_predict" else -1)  # llama.cpp's -2 is "until the context is full".
    if cap is None:
        return default
    return None if cap < 0 else cap


def read_truncate(fields: Fields, model: LoadedModel) -> bool:
    """Tell whether a prompt that is too long may be cut. The request decides, and otherwise `--truncate` does."""
    if "truncate" in fields:
        return fields.flag("truncate")
    if isinstance(fields.get("truncation"), bool):  # as Jina's clients send it
        return fields.flag("truncation")
    if "truncation" in fields:
        return fields.one_of("truncation", ("auto", "disabled")) == "auto"
    return fields.get("truncate_prompt_tokens") == -1 or model.truncate


@contextmanager
def suggesting_truncation(truncate: bool) -> Iterator[None]:
    """Add the remedy to the message of a `ContextOverflow`, unless truncation was on already."""
    try:
        yield
    except ContextOverflow as overflow:
        if not truncate:
            overflow.args = (f"{overflow}; {TRUNCATION_HINT}",)
        raise


def _read_sampling(fields: Fields, model: LoadedModel, defaults: Sampling) -> Sampling:
    top_k = fields.integer("top_k", -1)
    stated: JsonObject = {
        "temperature": fields.number("temperature", 0, 100),
        "top_p": fields.number("top_p", 0, 1),
        "top_k": 0 if top_k == -1 else top_k,
        "min_p": fields.number("min_p", 0, 1),
        "seed": fields.integer("seed"),
        "presence_penalty": fields.number("presence_penalty", -2, 2),
        "frequency_penalty": fields.number("frequency_penalty", -2, 2),
        "logit_bias": {**defaults.logit_bias, **_read_bias(fields, model.token_count)},
        **_read_repetition(fields),
    }
    sampling = replace(defaults, **{name: value for name, value in stated.items() if value is not None})
    return replace(sampling, seed=None) if sampling.seed == _RANDOM_SEED else sampling


def _read_repetition(fields: Fields) -> JsonObject:
    """Read the repetition penalty and its window, in mlx-lm's names or llama.cpp's."""
    penalty = fields.number(fields.first_of("repetition_penalty", "repeat_penalty"), 0, 100)
    if penalty == 0:  # mlx-lm's way to turn it off
        penalty = 1.0
    elif penalty is not None and penalty < 0.01:
        fields.invalid(fields.first_of("repetition_penalty", "repeat_penalty"), "0, or a number from 0.01 to 100")
    stated = {"repetition_penalty": penalty}
    window = fields.integer("repetition_context_size", 0, _MAX_WINDOW)
    last_n = fields.integer("repeat_last_n", -1, _MAX_WINDOW)
    if window is not None or last_n is None:
        return {**stated, "repetition_context_size": window}
    # llama.cpp's window is for all three penalties. There, -1 is the whole context and 0 is no penalty.
    if last_n == 0:
        return {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    return {**stated, "repetition_context_size": max(last_n, 0), "shared_window": True}


def _read_salt(fields: Fields) -> str:
    salt = fields.string("cache_salt")
    if salt is not None and not 0 < len(salt) <= MAX_SALT_LENGTH:
        fields.refuse("cache_salt", f"must have 1 to {MAX_SALT_LENGTH} characters, got {len(salt)}")
    return salt or ""


def _read_unmasking(fields: Fields, model: LoadedModel) -> Unmasking:
    if "diffusion" not in model.info.capabilities:
        for name in ("steps", "block_length"):
            if name in fields:
                reason = f"would change the answer of a masked-diffusion model, and {model.name} is not one"
                fields.refuse(name, f"{reason}; leave it out")
        return Unmasking()
    if fields.get("cfg_scale"):
        fields.refuse("cfg_scale", "would change the answer, and warmlm does not support it; leave it out")
    return Unmasking(
        steps=fields.integer("steps", 1),
        block_length=fields.integer("block_length", 1) or Unmasking.block_length,
        threshold=fields.number("threshold", 0, 1),
        block_cache=fields.flag("block_cache"),
        random=fields.one_of("remasking", ("low_confidence", "random"), "low_confidence") == "random",
    )


def _read_bias(fields: Fields, token_count: int) -> dict[int, float]:
    bias = {}
    for key, value in fields.object("logit_bias").values.items():
        is_token = key.isascii() and key.isdigit() and len(key) < 10 and int(key) < token_count
        if not is_token:
            fields.refuse("logit_bias", f"must have token ids from 0 to {token_count - 1} as keys, got {shown(key)}")
        if type(value) not in (int, float) or not -100 <= value <= 100:
            fields.refuse("logit_bias", f"must have numbers from -100 to 100 as values, got {shown(value)}")
        bias[int(key)] = float(value)
    return bias


def _read_stops(fields: Fields, name: str) -> tuple[str, ...]:
    value = fields.get(name)
    stops = value if isinstance(value, list) else [value]
    if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in stops):
        fields.invalid(name, f"a string or up to {MAX_STOPS} strings, of up to {MAX_STOP_LENGTH} characters each")
    return tuple(stops)
