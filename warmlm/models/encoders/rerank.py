"""How a reranker turns a query and a document into tokens, and its logits into a score.

Both follow sentence-transformers' `CrossEncoder`, so the scores are the same as there.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import ContextOverflow, StartupError
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.files import read_json
from warmlm.models.checkpoint.kinds import has_classifier
from warmlm.models.checkpoint.safetensors import sentence_modules
from warmlm.models.encoders.dense import Floats
from warmlm.models.encoders.embedding import default_prompt, longest_input, render_inputs, uses_template, within_reach
from warmlm.settings import public_name

# Unicode noncharacters, which no text has a use for.
_CUT = "\ufdd0"  # the text is tokenised apart on each side of this
_QUERY = "\ufdd3"
_DOCUMENT = "\ufdd4"

# Qwen3's rerankers were trained on this prompt, and their first release does not carry it.
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {_QWEN_INSTRUCTION}\n<Query>: {_QUERY}\n<Document>: {_DOCUMENT}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


@dataclass(frozen=True)
class Query:
    """A query that has been tokenised once, for all of its documents."""

    text: str
    tokens: list[int]
    repeated_tokens: int  # how many are processed again for each document


class RerankRecipe:
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, context: int) -> None:
        self.name = public_name(checkpoint.name)
        self.vocabulary = vocabulary
        self.maximum = longest_input(checkpoint, vocabulary, context)
        unknown = sentence_modules(checkpoint.path).keys() - {"Transformer", "LogitScore"}
        if unknown:
            raise StartupError(f"{self.name} has a {min(unknown)} module, which warmlm lacks; pick another reranker.")

        self._instruction = default_prompt(checkpoint)
        self._prompt = _prompt_of(checkpoint, vocabulary)
        self._frame = None if self._prompt else _pair_frame(vocabulary)
        self._has_segments = checkpoint.config.model_type == "bert"
        self._answers = None if has_classifier(checkpoint.config) else _answer_tokens(checkpoint, vocabulary)
        self._activate = _activation_of(checkpoint)
        special = [re.escape(text) for text, token in vocabulary.added.items() if token in vocabulary.special]
        self._special = re.compile("|".join(special) or "(?!)")

    def read_query(self, text: str, truncate: bool = False) -> Query:
        """Tokenise a query. One that is far too long is refused, or with `truncate` shortened."""
        try:
            self.vocabulary.refuse_if_far_over(text, self.maximum, "query")
        except ContextOverflow:
            text = within_reach(text, self.vocabulary, self.maximum, "query", truncate)
        text = self._as_text(text)
        tokens = self._encode(self._instruction + text)
        # A prompt is tokenised whole for each document, since tokens may merge across the ends of the query.
        return Query(text, tokens, len(tokens) if self._prompt else min(len(tokens), self.maximum))

    def tokens_of(self, query: Query, document: str, param: str, truncate: bool = False) -> list[int]:
        """Return a pair's tokens. One that is too long is refused, or with `truncate` shortened."""
        document = self._as_text(within_reach(document, self.vocabulary, self.maximum, param, truncate))
        join = self._in_frame if self._frame else self._in_prompt
        tokens = join(query, document, truncate)
        if len(tokens) > self.maximum:
            raise ContextOverflow(len(tokens), self.maximum, param)
        return tokens

    def type_ids(self, tokens: list[int]) -> list[int]:
        """Return each token's segment. Only BERT tells the document's tokens from the query's."""
        if not self._has_segments:
            return [0] * len(tokens)
        query_length = tokens.index(self.vocabulary.tokenizer.sep_token_id) + 1
        return [0] * query_length + [1] * (len(tokens) - query_length)

    def score_of(self, logits: Floats) -> float:
        """Turn one row of the model's `score` into the relevance of that pair."""
        if self._answers is None:
            return self._activate(float(logits[0]))
        yes, no = self._answers
        return self._activate(float(logits[yes]) - (0.0 if no is None else float(logits[no])))

    def _in_frame(self, query: Query, document: str, truncate: bool) -> list[int]:
        assert self._frame
        opening, middle, closing = self._frame
        first = query.tokens
        second = self._encode(document)
        if truncate:
            room = self.maximum - len(opening + middle + closing)
            first_length, second_length = _shared_room(len(first), len(second), room)
            first = first[:first_length]
            second = second[:second_length]
        return opening + first + middle + second + closing

    def _in_prompt(self, query: Query, document: str, truncate: bool) -> list[int]:
        assert self._prompt
        start, _, end = self._prompt.replace(_QUERY, query.text).partition(_DOCUMENT)
        tokens = self._encode(start + document + end)
        if not truncate or len(tokens) <= self.maximum:
            return tokens
        closing = self._encode(end)  # the model answers only after this
        return self._encode(start + document)[: max(0, self.maximum - len(closing))] + closing

    def _as_text(self, text: str) -> str:
        """Split each special token in a user's text with a mark, so that it is tokenised as plain text."""
        text = text.translate(dict.fromkeys(map(ord, (_CUT, _QUERY, _DOCUMENT))))
        return self._special.sub(lambda match: match[0][0] + _CUT + match[0][1:], text)

    def _encode(self, text: str) -> list[int]:
        return [token for piece in text.split(_CUT) for token in self.vocabulary.encode(piece)]


def _prompt_of(checkpoint: Checkpoint, vocabulary: Vocabulary) -> str | None:
    """Return the prompt around a pair, or None for a model that takes the two texts between special tokens."""
    stated = checkpoint.config.stated.get("rerank_prompt")  # a GGUF file's
    if stated:
        return str(stated).replace("{query}", _QUERY).replace("{document}", _DOCUMENT)
    is_packaged = bool(sentence_modules(checkpoint.path))
    knows_pairs = re.search(r"""["']document["']""", str(vocabulary.tokenizer.chat_template))
    if uses_template(checkpoint) or (knows_pairs and not is_packaged):
        return render_inputs(checkpoint, vocabulary, query=_QUERY, document=_DOCUMENT)
    is_qwens = not has_classifier(checkpoint.config) or "qwen3-reranker" in checkpoint.name.lower()
    return _QWEN_PROMPT if is_qwens and checkpoint.config.model_type == "qwen3" and not is_packaged else None


def _pair_frame(vocabulary: Vocabulary) -> tuple[list[int], list[int], list[int]]:
    """Return the special tokens that the tokenizer puts before, between and after two texts."""
    probe = vocabulary.tokenizer("a", "b")
    frame: tuple[list[int], list[int], list[int]] = ([], [], [])
    place = 0
    for text, tokens in groupby(zip(probe.sequence_ids(), probe["input_ids"], strict=True), lambda pair: pair[0]):
        if text is None:
            frame[place].extend(token for _, token in tokens)
        else:
            place = text + 1
    return frame


def _shared_room(first: int, second: int, room: int) -> tuple[int, int]:
    """Return the lengths that two texts are cut to. The longer one loses tokens first, as in transformers."""
    if first > second:
        return _shared_room(second, first, room)[::-1]
    first = min(first, max(0, room) // 2)
    return first, max(0, room - first)


def _answer_tokens(checkpoint: Checkpoint, vocabulary: Vocabulary) -> tuple[int, int | None]:
    """Return the tokens with which a language model answers that a document is relevant, and that it is not."""
    module = sentence_modules(checkpoint.path).get("LogitScore")
    stated = read_json(module / "config.json") if module else {}
    if "true_token_id" in stated:
        return stated["true_token_id"], stated.get("false_token_id")
    yes = vocabulary.encode("yes")
    no = vocabulary.encode("no")
    if len(yes) != 1 or len(no) != 1:
        raise StartupError(f"{checkpoint.name} can't be a reranker: its tokenizer lacks the tokens yes and no.")
    return yes[0], no[0]


def _activation_of(checkpoint: Checkpoint) -> Callable[[float], float]:
    """Return what turns a logit into a score. Its name has moved twice between versions of sentence-transformers."""
    config = checkpoint.config.stated
    name = (
        read_json(checkpoint.path / "config_sentence_transformers.json").get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if name.endswith("Identity"):
        return float
    if name.endswith("Sigmoid"):
        return lambda logit: float(np.exp(-np.logaddexp(0, -logit)))
    raise StartupError(f"{checkpoint.name} scores with {name}, which warmlm lacks; pick another reranker.")
