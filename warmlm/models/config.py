"""A model's configuration, read through one normalising step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from warmlm.errors import StartupError
from warmlm.models.families.bert_types import BERT_TYPES, first_position
from warmlm.models.files import Json
from warmlm.models.normalize import normalize

_UNSTATED_CONTEXT = 32768  # recurrent models state none
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
_SAMPLING_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


@dataclass(frozen=True)
class ModelConfig:
    """What a checkpoint states about its model, and the changes that the user asked for."""

    stated: Json  # config.json
    generation: Json = field(default_factory=dict)  # generation_config.json
    overrides: Mapping[str, object] = field(default_factory=dict)

    @cached_property
    def values(self) -> Json:
        """The configuration with the overrides applied, spelled as mlx-lm's model classes read it."""
        try:
            return normalize(self.stated, self.overrides)
        except (TypeError, ValueError, KeyError, AttributeError, ArithmeticError) as error:
            raise StartupError(f"the model's configuration is not valid: {error}.") from None

    @cached_property
    def text(self) -> Json:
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

    @property
    def quantized_bits(self) -> int | None:
        """The bits of each stored weight: None if they are not quantised, and 0 if the format does not say."""
        quantization = self.stated.get("quantization") or self.stated.get("quantization_config")
        return quantization.get("bits", 0) if isinstance(quantization, dict) else None

    @property
    def eos_token_ids(self) -> set[int]:
        ids: set[int] = set()
        for source in (self.values.get("text_config") or {}, self.values, self.generation):
            stated = source.get("eos_token_id")
            listed = stated if isinstance(stated, list) else [stated]
            ids.update(each for each in listed if isinstance(each, int))
        return ids

    @property
    def sampling(self) -> dict[str, float]:
        """The sampling options that the checkpoint states, and no others."""
        stated = {key: self.generation.get(key) for key in _SAMPLING_KEYS}
        options = {key: value for key, value in stated.items() if isinstance(value, int | float)}
        if "top_k" in options:
            options["top_k"] = max(0, int(options["top_k"]))
        if self.generation.get("do_sample") is False:
            options["temperature"] = 0.0
        return options

    def context_length(self, wanted: int | None = None) -> int:
        """Return the context to serve, in tokens. `wanted` is --max-seq-len, which may only shorten it."""
        stated = self._stated_context()
        if wanted and stated and wanted > stated:
            raise StartupError(f"--max-seq-len is {wanted}, but the model's context is {stated} tokens.")
        return wanted or stated or _UNSTATED_CONTEXT

    def _stated_context(self) -> int | None:
        lengths = [self.text[key] for key in _CONTEXT_KEYS if isinstance(self.text.get(key), int)]
        if not lengths:
            return None
        length: int = lengths[0]
        if self.model_type in BERT_TYPES:
            return length - first_position(self.text)
        scaling = self.text.get("rope_scaling") or {}
        if scaling.get("type") == "yarn":
            return max(length, int(scaling["factor"] * scaling.get("original_max_position_embeddings", length)))
        return length
