"""Reads a checkpoint's generation settings. One that changes the answer is honoured or refused."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from warmlm.errors import StartupError
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.normalize import unquoted

# Each sampling option, with the least and the greatest value that a request may give it too.
_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),  # -1 is no limit, as 0 is
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "repetition_context_size": (-1, 2**31),  # -1 is the whole context, as 0 is
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_COUNTS = ("top_k", "repetition_context_size")
_BAN = -100.0  # the bias with which a request bans a token
# What transformers has and warmlm lacks, with the value that switches each off. So does null, or an empty list.
_LACKING = {
    "begin_suppress_tokens": None,
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
_HONOURED = (*_RANGES, "do_sample", "stop_strings", "suppress_tokens", "bad_words_ids", "sequence_bias")
# transformers once wrote these into every config.json, whether or not anyone had chosen them.
_UNCHOSEN = {"do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1, "repetition_penalty": 1}


def settings_among(config: JsonObject) -> JsonObject:
    """Return the generation settings in a config.json. transformers uses them if there is no generation_config.json."""
    stated = {key: config[key] for key in (*_HONOURED, *_LACKING) if key in config}
    return {key: value for key, value in stated.items() if value != _UNCHOSEN.get(key)}


@dataclass(frozen=True)
class Generation:
    """The settings of one file. Reading one that is not valid raises `StartupError`."""

    stated: Mapping[str, Any]
    source: str  # the file, for messages

    def sampling(self, token_count: int | None) -> dict[str, Any]:
        """Return the sampling options that are stated, and no others. The model has `token_count` tokens."""
        options: dict[str, Any] = {key: self._number(key) for key in _RANGES if self._get(key) is not None}
        if self._get("do_sample") not in (None, True, False):
            self._invalid("do_sample", "true or false")
        if self._get("do_sample") is not None and not self._get("do_sample"):
            options["temperature"] = 0.0
        bias = self._logit_bias(token_count)
        return options | {"logit_bias": bias} if bias else options

    def stops(self) -> tuple[str, ...]:
        stated = self.stated.get("stop_strings")
        listed = [] if stated is None else stated if isinstance(stated, list) else [stated]
        if not all(isinstance(each, str) for each in listed):
            self._invalid("stop_strings", "a string or a list of strings")
        return tuple(each for each in listed if each)

    def end_tokens(self) -> set[int]:
        return {token for token in self._tokens("eos_token_id", self._get("eos_token_id")) if token >= 0}  # -1 is none

    def refuse_lacking(self) -> None:
        """Raise if a setting is switched on that warmlm does not have."""
        for key, off in _LACKING.items():
            is_met_by_any_prompt = key == "min_length" and self._get(key) == 1
            if self._get(key) not in (None, off, []) and not is_met_by_any_prompt:
                self._refuse(key, "which warmlm does not support; remove that key to serve the model without it")

    def _get(self, key: str) -> Any:
        return unquoted(self.stated.get(key))

    def _number(self, key: str) -> float:
        value = self._get(key)
        if key == "repetition_penalty" and value == 0:  # mlx-lm's way to switch it off
            return 1.0
        least, greatest = _RANGES[key]
        if type(value) not in (int, float) or not least <= value <= greatest or (key in _COUNTS and value % 1):
            wanted = "a whole number, or 0 for no limit" if key in _COUNTS else f"a number from {least} to {greatest}"
            self._invalid(key, wanted)
        return max(0, int(value)) if key in _COUNTS else float(value)

    def _logit_bias(self, token_count: int | None) -> dict[int, float]:
        bias: dict[int, float] = {}
        for pair in self._list("sequence_bias"):
            if not (isinstance(pair, list) and len(pair) == 2 and type(pair[1]) in (int, float) and pair[1] <= -_BAN):
                self._invalid("sequence_bias", "a list of pairs such as [[42], -2.5], with biases up to 100")
            bias[self._one_token("sequence_bias", pair[0])] = max(_BAN, pair[1])
        bad_words = {self._one_token("bad_words_ids", word) for word in self._list("bad_words_ids")}
        bias |= dict.fromkeys(bad_words - self.end_tokens(), _BAN)  # transformers never bans an end token as a word
        bias |= dict.fromkeys(self._tokens("suppress_tokens", self._get("suppress_tokens")), _BAN)
        # A token that the model lacks is never sampled anyway.
        return {token: value for token, value in bias.items() if 0 <= token < (token_count or token + 1)}

    def _list(self, key: str) -> list[Any]:
        value = self._get(key) or []
        if not isinstance(value, list):
            self._invalid(key, "a list")
        return value

    def _one_token(self, key: str, sequence: object) -> int:
        tokens = self._tokens(key, sequence)
        if len(tokens) != 1:
            self._refuse(key, "and warmlm can bias only single tokens; remove its other entries")
        return tokens[0]

    def _tokens(self, key: str, value: Any) -> list[int]:
        listed = [each for each in (value if isinstance(value, list) else [value]) if each is not None]
        if not all(type(each) is int or (type(each) is float and each.is_integer()) for each in listed):
            self._invalid(key, "token ids, which are whole numbers")
        return [int(each) for each in listed]

    def _invalid(self, key: str, wanted: str) -> NoReturn:
        self._refuse(key, f"which is not valid; make it {wanted}")

    def _refuse(self, key: str, reason: str) -> NoReturn:
        raise StartupError(f"{self.source} has {key}: {json.dumps(self.stated[key])[:60]}, {reason}.")
