"""How a reranker turns a query and a document into tokens, and its logits into a score.

Both follow sentence-transformers' `CrossEncoder`, so a pair that fits the model gets the same score as there. A longer
document is split into chunks, and each chunk makes a pair with the query.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class Chunks:
    """The model's inputs for one document, and the tokens that none of them holds."""

    inputs: list[list[int]]
    dropped_from_query: int = 0
    dropped_from_document: int = 0


@dataclass(frozen=True)
class _Pair:
    """The tokens of a query and a document. Each chunk of the document goes between `opening` and `closing`."""

    opening: list[int]
    document: list[int]
    closing: list[int]
    dropped_from_query: int = 0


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
        has_segments = checkpoint.config.model_type == "bert"
        self._separator = vocabulary.tokenizer.sep_token_id if has_segments else None
        if has_segments and self._separator is None:
            raise StartupError(f"the tokenizer of {checkpoint.name} names no sep_token, which a BERT reranker needs.")
        self._answers = None if has_classifier(checkpoint.config) else _answer_tokens(checkpoint, vocabulary)
        self._activate = _activation_of(checkpoint)
        special = [re.escape(text) for text, token in vocabulary.added.items() if token in vocabulary.special]
        self._special = re.compile("|".join(special) or "(?!)")

    def read_query(self, text: str) -> Query:
        """Tokenise a query. Of one that is far too long, only the start is read."""
        text = self._as_text(within_reach(text, self.vocabulary, self.maximum, "query", truncate=True))
        tokens = self._encode(text if self._prompt else self._instruction + text)
        # A prompt is tokenised whole for each document, since tokens may merge across the ends of the query.
        return Query(text, tokens, len(tokens) if self._prompt else min(len(tokens), self.maximum))

    def chunks_of(self, query: Query, document: str, max_chunks: int = 1, max_tokens: int | None = None) -> Chunks:
        """Split a document's first `max_tokens` tokens into up to `max_chunks` chunks that fit beside the query.

        If the pair does not fit whole, the query may be cut, but never to less than half of the room.
        """
        max_tokens = min(max_tokens or max_chunks * self.maximum, max_chunks * self.maximum)
        start = within_reach(document, self.vocabulary, max_tokens, "documents", truncate=True)
        make_pair = self._in_frame if self._frame else self._in_prompt
        pair = make_pair(query, self._as_text(start), max_tokens)
        frame_length = len(pair.opening) + len(pair.closing)
        room = self.maximum - frame_length
        if room < min(1, len(pair.document)):
            raise ContextOverflow(frame_length + len(pair.document), self.maximum, "query")
        kept = pair.document[: min(max_tokens, max_chunks * room)]
        chunks = [kept[at : at + room] for at in range(0, len(kept), room)] if kept else [[]]
        dropped = len(pair.document) - len(kept)
        if len(start) < len(document):  # The rest was never tokenised, so its size is an estimate.
            dropped += max(1, len(pair.document) * (len(document) - len(start)) // len(start))
        return Chunks([pair.opening + chunk + pair.closing for chunk in chunks], pair.dropped_from_query, dropped)

    def type_ids(self, tokens: list[int]) -> list[int]:
        """Return each token's segment. Only BERT tells the document's tokens from the query's."""
        if self._separator is None:
            return [0] * len(tokens)
        query_length = tokens.index(self._separator) + 1
        return [0] * query_length + [1] * (len(tokens) - query_length)

    def score_of(self, logits: Floats) -> float:
        """Turn one row of the model's `score` into the relevance of that pair."""
        if self._answers is None:
            return self._activate(float(logits[0]))
        yes, no = self._answers
        return self._activate(float(logits[yes]) - (0.0 if no is None else float(logits[no])))

    def _in_frame(self, query: Query, document: str, max_tokens: int) -> _Pair:
        assert self._frame
        opening, middle, closing = self._frame
        tokens = self._encode(document)
        room = self.maximum - len(opening + middle + closing)
        kept = query.tokens[: _query_share(len(query.tokens), min(len(tokens), max_tokens), room)]
        return _Pair(opening + kept + middle, tokens, closing, len(query.tokens) - len(kept))

    def _in_prompt(self, query: Query, document: str, max_tokens: int) -> _Pair:
        assert self._prompt
        pair = self._fill_prompt(query.text, document)
        length = min(len(pair.document), max_tokens)
        room = self.maximum - (len(pair.opening) + len(pair.closing) - len(query.tokens))
        kept = query.tokens[: _query_share(len(query.tokens), length, room)]
        if len(kept) == len(query.tokens):
            return pair
        pair = self._fill_prompt(self._as_text(self.vocabulary.decode(kept)), document)
        return replace(pair, dropped_from_query=len(query.tokens) - len(kept))

    def _fill_prompt(self, query: str, document: str) -> _Pair:
        """Tokenise the whole prompt, and find the document in it. A token across an end is the document's."""
        assert self._prompt
        before, _, after = self._prompt.replace(_QUERY, query).partition(_DOCUMENT)
        tokens = self._encode(before + document + after)
        start = _common_length(tokens, self._encode(before))
        end = len(tokens) - _common_length(tokens[start:][::-1], self._encode(after)[::-1])
        return _Pair(tokens[:start], tokens[start:end], tokens[end:])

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
    probe = vocabulary.tokenizer.codec.encode_pair("a", "b")
    frame: tuple[list[int], list[int], list[int]] = ([], [], [])
    place = 0
    for text, tokens in groupby(zip(probe.sequence_ids, probe.ids, strict=True), lambda pair: pair[0]):
        if text is None:
            frame[place].extend(token for _, token in tokens)
        else:
            place = text + 1
    return frame


def _query_share(query: int, document: int, room: int) -> int:
    """Return how many tokens of the room a query may have. The longer text loses tokens first, as in transformers."""
    half = (room + 1) // 2 if query > document else room // 2
    return max(0, half, room - document)


def _common_length(first: list[int], second: list[int]) -> int:
    """Return the number of tokens with which two lists begin alike."""
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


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
