"""How an embedding model turns text into tokens, and its outputs into a vector: its sentence-transformers files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import ContextOverflow, StartupError
from warmlm.models.files import read_json, read_json_list

Floats = NDArray[np.float32]

_POOLINGS: dict[str, Callable[[Floats], Any]] = {  # in the order in which several are joined
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0),
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1)),
    "lasttoken": lambda rows: rows[-1],
}


class Recipe:
    """A model without those files gets the mean, as it does in sentence-transformers."""

    def __init__(self, name: str, folder: Path, vocabulary: Vocabulary, context: int) -> None:
        self.name, self.vocabulary = name, vocabulary
        modules = {str(each.get("type")).rpartition(".")[2]: each for each in read_json_list(folder / "modules.json")}
        if unknown := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise StartupError(f"{name} has a {min(unknown)} module, which warmlm lacks; pick another embedding model.")
        pooling = (
            read_json(folder / str(modules["Pooling"].get("path")) / "config.json") if "Pooling" in modules else {}
        )
        self._modes, self._normalises = _modes_in(pooling) if "Pooling" in modules else ["mean"], "Normalize" in modules
        text, whole = (
            read_json(folder / f"{each}.json") for each in ("sentence_bert_config", "config_sentence_transformers")
        )
        self._lowers, self._prefix = (
            text.get("do_lower_case"),
            (whole.get("prompts") or {}).get(whole.get("default_prompt_name")) or "",
        )
        if (
            not self._modes
            or set(self._modes) - _POOLINGS.keys()
            or (self._prefix and not pooling.get("include_prompt", True))
        ):
            raise StartupError(f"{name} pools in a way that warmlm lacks; pick another embedding model.")
        self.maximum = min(context, text.get("max_seq_length") or vocabulary.tokenizer.model_max_length)
        self.size = len(self._modes) * read_json(folder / "config.json")["hidden_size"]

    def tokens_of(self, text: str, param: str) -> list[int]:
        text = self._prefix + text
        self.vocabulary.refuse_if_far_over(text, self.maximum, param)
        tokens = self.vocabulary.encode(text.lower() if self._lowers else text, add_special=True)
        if len(tokens) > self.maximum:
            raise ContextOverflow(len(tokens), self.maximum, param)
        return tokens

    def vector_of(self, rows: Floats, dimensions: int | None) -> Floats:
        vector = np.concatenate([_POOLINGS[mode](rows) for mode in self._modes], dtype=np.float32)[:dimensions]
        return vector / max(float(np.linalg.norm(vector)), 1e-12) if self._normalises else vector


def _modes_in(pooling: dict[str, Any]) -> list[str]:
    """Newer files name them, and older ones have a switch for each."""
    if named := pooling.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    return [
        mode for mode in _POOLINGS if any(pooling.get(f"pooling_mode_{mode}{end}") for end in ("", "_token", "_tokens"))
    ]
