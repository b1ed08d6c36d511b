"""A model's configuration, read through one normalising step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from warmlm.errors import StartupError
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.formats.scheme import Scheme, scheme_of, unreadable
from warmlm.models.checkpoint.generation import Generation
from warmlm.models.checkpoint.normalize import CONTEXT_KEYS, normalize
from warmlm.models.families.bert_types import BERT_TYPES, first_position

_UNSTATED_CONTEXT = 32768  # recurrent models state none


@dataclass(frozen=True)
class ModelConfig:
    """What a checkpoint states about its model, and the changes that the user asked for."""

    stated: JsonObject  # config.json
    generation: JsonObject = field(default_factory=dict)  # generation_config.json
    overrides: Mapping[str, object] = field(default_factory=dict)
    generation_source: str = "the model's list of generation settings"  # where `generation` is from, for messages

    @cached_property
    def values(self) -> JsonObject:
        """The configuration with the overrides applied, under the config keys that mlx-lm's model classes read."""
        try:
            return normalize(self.stated, self.overrides)
        except (TypeError, ValueError, KeyError, AttributeError, ArithmeticError) as error:
            raise StartupError(f"the model's configuration is not valid: {error}.") from None

    @cached_property
    def text(self) -> JsonObject:
        """The language model's values, which a multimodal checkpoint nests under `text_config`."""
        outer = {key: value for key, value in self.values.items() if value is not None}
        return {**(self.values.get("text_config") or {}), **outer}

    @property
    def model_type(self) -> str:
        return str(self.overrides.get("model_type", self.stated.get("model_type")))

    @property
    def architectures(self) -> list[str]:
        names = self.stated.get("architectures") or []
        return [str(name) for name in names] if isinstance(names, list) else [str(names)]

    @cached_property
    def scheme(self) -> Scheme | None:
        """How a library other than MLX has quantised the weights, if one has."""
        return scheme_of(self.stated)

    @property
    def quantized_bits(self) -> int | None:
        """The bits of each loaded weight: None if they are floats, and 0 if the format does not say."""
        if self.scheme:
            return self.scheme.bits
        quantization = self.stated.get("quantization")
        return quantization.get("bits", 0) if isinstance(quantization, dict) else None

    @property
    def is_decoded(self) -> bool:
        """Whether the weights are stored in 8-bit floats, which are decoded to 16 bits as they load."""
        return self.scheme is not None and self.scheme.bits is None

    def check_format(self, name: str) -> None:
        """Raise `StartupError` if the model of this name is stored in a format that warmlm does not read."""
        if self.scheme and self.scheme.layout == "unsupported":
            raise unreadable(name, self.scheme)

    @property
    def eos_token_ids(self) -> set[int]:
        levels = (self.values.get("text_config") or {}, self.values)
        sources = [*(Generation(level, "config.json") for level in levels), self._generation]
        return {token for source in sources for token in source.end_tokens()}

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling options that the checkpoint states, and no others. Suppressed tokens are in `logit_bias`."""
        return self._generation.sampling(self.text.get("vocab_size"))

    @property
    def stops(self) -> tuple[str, ...]:
        """The strings at which the checkpoint says that a reply ends."""
        return self._generation.stops()

    def check_generation(self) -> None:
        """Raise `StartupError` unless every generation setting can be honoured."""
        _ = self.sampling, self.stops, self.eos_token_ids
        self._generation.refuse_lacking()

    @property
    def _generation(self) -> Generation:
        return Generation(self.generation, self.generation_source)

    def context_length(self, wanted: int | None = None) -> int:
        """Return the context to serve, in tokens. `wanted` is --max-seq-len, which may only shorten it."""
        stated = self._stated_context()
        if wanted and stated and wanted > stated:
            raise StartupError(f"--max-seq-len is {wanted}, but the model's context is {stated} tokens.")
        return wanted or stated or _UNSTATED_CONTEXT

    def _stated_context(self) -> int | None:
        length = stated_context(self.text)
        return length - first_position(self.text) if length and self.model_type in BERT_TYPES else length


def stated_context(text: JsonObject) -> int | None:
    """Return the context length that a language model's normalised config states, with YaRN's extension."""
    lengths = [text[key] for key in CONTEXT_KEYS if isinstance(text.get(key), int) and text[key] > 0]
    if not lengths:
        return None
    length: int = lengths[0]
    scaling = text.get("rope_scaling") or {}
    if scaling.get("type") == "yarn":
        return max(length, int(scaling["factor"] * scaling.get("original_max_position_embeddings", length)))
    return length
