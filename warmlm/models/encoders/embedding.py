"""How an embedding model turns text into tokens, and its hidden states into a vector.

Both follow the model's sentence-transformers files, or what a GGUF file keeps of them.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from warmlm.chat.templates.jinja import JinjaRenderer
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import ContextOverflow, StartupError, one_line
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.files import read_json, read_json_list
from warmlm.models.checkpoint.kinds import is_encoder
from warmlm.models.checkpoint.safetensors import sentence_modules
from warmlm.models.encoders.dense import Dense, Floats, read_dense_layers
from warmlm.models.families.bert_types import with_bert_keys
from warmlm.settings import public_name

# In the order in which sentence-transformers joins several.
_POOLINGS: dict[str, Callable[[Floats], Floats]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0),
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1)),
    "lasttoken": lambda rows: rows[-1],
}
_MODULES = ("Transformer", "Pooling", "Dense", "Normalize")  # in the order in which they are applied
_INPUT = "\ufdd3"  # a Unicode noncharacter, which holds the text's place in a template
_MOST_CHARACTERS_A_TOKEN = 64  # text past this many for each token of the context is cut before it is tokenised


class EmbeddingRecipe:
    """If the model names no pooling, an encoder uses mean pooling and a decoder its last token's state."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, context: int) -> None:
        self.name = public_name(checkpoint.name)
        self.vocabulary = vocabulary
        self.maximum = longest_input(checkpoint, vocabulary, context)

        modules = sentence_modules(checkpoint.path)
        _check_modules(self.name, checkpoint)
        self._normalizes = "Normalize" in modules or checkpoint.format == "gguf"  # as llama.cpp does
        self._lowers = read_json(checkpoint.path / "sentence_bert_config.json").get("do_lower_case")
        prompt = default_prompt(checkpoint)

        pooling = read_json(modules["Pooling"] / "config.json") if "Pooling" in modules else {}
        if pooling:
            self._modes = _pooling_modes(pooling)
        elif "pooling_mode" in checkpoint.config.values:
            self._modes = _pooling_modes(checkpoint.config.values)
        elif not is_encoder(checkpoint.config):
            self._modes = ["lasttoken"]
        else:
            self._modes = [] if "Pooling" in modules else ["mean"]
        skips_prompt = prompt and not pooling.get("include_prompt", True)
        if not self._modes or set(self._modes) - _POOLINGS.keys() or skips_prompt:
            raise StartupError(f"{self.name} pools in a way that warmlm lacks; pick another embedding model.")
        self._pooled_size: int = len(self._modes) * with_bert_keys(checkpoint.config.text)["hidden_size"]
        self._dense_layers: list[Dense] = []

        self._uses_template = uses_template(checkpoint)
        if self._uses_template:
            framed = render_inputs(checkpoint, vocabulary, user=_INPUT)
            self._opening, _, self._closing = framed.partition(_INPUT)
            self._closing_count = len(vocabulary.encode(self._closing))
        else:
            self._opening = prompt
            self._closing = ""
            probe = vocabulary.tokenizer.codec.special_mask("a")
            self._closing_count = probe[::-1].index(0)  # of the tokens, such as [SEP], that follow the text

    @property
    def size(self) -> int:
        """The number of values in a vector."""
        return len(self._dense_layers[-1].weight) if self._dense_layers else self._pooled_size

    def read_dense_layers(self, checkpoint: Checkpoint) -> None:
        """Read the weights that follow pooling, which `size` and `vector_of` need. Call it as the model loads."""
        self._dense_layers = read_dense_layers(checkpoint, self._pooled_size)

    def tokens_of(self, text: str, param: str, truncate: bool = False) -> list[int]:
        """Return an input's tokens. One that is too long is refused, or with `truncate` loses its end."""
        text = self._opening + within_reach(text, self.vocabulary, self.maximum, param, truncate) + self._closing
        tokens = self.vocabulary.encode(text.lower() if self._lowers else text, add_special=not self._uses_template)
        if len(tokens) <= self.maximum:
            return tokens
        if not truncate:
            raise ContextOverflow(len(tokens), self.maximum, param)
        return tokens[: self.maximum - self._closing_count] + tokens[len(tokens) - self._closing_count :]

    def vector_of(self, rows: Floats, dimensions: int | None) -> Floats:
        """Pool an input's hidden states, which have one row for each token."""
        vector = np.concatenate([_POOLINGS[mode](rows) for mode in self._modes], dtype=np.float32)
        for layer in self._dense_layers:
            vector = layer(vector)
        vector = vector[:dimensions]
        if not self._normalizes:
            return vector
        return vector / max(float(np.linalg.norm(vector)), 1e-12)


def longest_input(checkpoint: Checkpoint, vocabulary: Vocabulary, context: int) -> int:
    """Return the most tokens that sentence-transformers would give this model, within `context`."""
    stated = read_json(checkpoint.path / "sentence_bert_config.json").get("max_seq_length")
    return int(min(context, stated or vocabulary.tokenizer.model_max_length))


def default_prompt(checkpoint: Checkpoint) -> str:
    """Return the instruction that the model's authors put before every input."""
    config = read_json(checkpoint.path / "config_sentence_transformers.json")
    return (config.get("prompts") or {}).get(config.get("default_prompt_name")) or ""


def uses_template(checkpoint: Checkpoint) -> bool:
    """Return whether sentence-transformers puts this model's inputs into its chat template."""
    return "message" in (read_json(checkpoint.path / "sentence_bert_config.json").get("modality_config") or ())


def render_inputs(checkpoint: Checkpoint, vocabulary: Vocabulary, **texts: str) -> str:
    """Return what the chat template makes of one message for each role, after the model's default prompt."""
    instruction = default_prompt(checkpoint)
    messages = [{"role": "system", "content": instruction}] if instruction else []
    messages += [{"role": role, "content": text} for role, text in texts.items()]
    options = read_json(checkpoint.path / "sentence_bert_config.json").get("processing_kwargs") or {}
    tokenizer = vocabulary.tokenizer
    if not isinstance(tokenizer.chat_template, str):
        raise StartupError(f"{checkpoint.name} puts its inputs into a chat template, but it has no single one.")
    try:
        render = JinjaRenderer({"default": tokenizer.chat_template}, tokenizer.special_tokens_map)
        prompt = render([*messages], **options.get("chat_template", {}))
    except Exception as error:
        raise StartupError(f"the template of {checkpoint.name} does not work: {one_line(error)}.") from None
    for role, text in texts.items():
        if prompt.count(text) != 1:
            raise StartupError(f"the template of {checkpoint.name} does not show the {role} message once.")
    return prompt


def within_reach(text: str, vocabulary: Vocabulary, maximum: int, param: str, truncate: bool) -> str:
    """Bound a text before tokenising. A text far past `maximum` tokens is refused, or with `truncate` cut."""
    if truncate:
        return text[: maximum * _MOST_CHARACTERS_A_TOKEN]
    vocabulary.refuse_if_far_over(text, maximum, param)
    return text


def _check_modules(name: str, checkpoint: Checkpoint) -> None:
    listed = [str(module.get("type")).rpartition(".")[2] for module in read_json_list(checkpoint.path / "modules.json")]
    unknown = set(listed) - set(_MODULES)
    if unknown:
        raise StartupError(f"{name} has a {min(unknown)} module, which warmlm lacks; pick another embedding model.")
    for first, second in pairwise(listed):
        if _MODULES.index(first) > _MODULES.index(second):
            raise StartupError(
                f"{name} has a {second} module after its {first} module, an order that warmlm lacks; "
                "pick another embedding model."
            )


def _pooling_modes(pooling: JsonObject) -> list[str]:
    """Newer files name the modes, and older ones have a switch for each."""
    named = pooling.get("pooling_mode")
    if named:
        return [named] if isinstance(named, str) else list(named)
    endings = ("", "_token", "_tokens")
    return [mode for mode in _POOLINGS if any(pooling.get(f"pooling_mode_{mode}{end}") for end in endings)]
