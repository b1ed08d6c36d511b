"""Decoder-based embedders and rerankers, such as Qwen3's, behind the interface that BERT has."""

import mlx.core as mx
import numpy as np
from mlx import nn

from warmlm import upstream
from warmlm.models.families.corrections import correct
from warmlm.models.families.layers import Attend, Config, Ints
from warmlm.models.families.layouts import Tensors, renamed

DECODER_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# A checkpoint that was saved without a head has no "model." before its names.
_RENAMES = {r"^(?=embed_tokens\.|layers\.|norm\.)": "model.", r"^score\.": "classifier."}


class DecoderEmbedder(nn.Module):
    """A language model without its output layer."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        config.require(is_causal=(True,), use_bidirectional_attention=(False,))
        model_class, args_class = upstream.model_classes(config)
        self.model = model_class(args_class.from_dict({"tie_word_embeddings": False, **config})).model
        correct(self, config)

    def __call__(self, tokens: Ints, positions: Ints, attend: Attend, type_ids: Ints | None = None) -> mx.array:
        """Return the hidden states, as [token, size]. Attention is causal, so each input runs by itself."""
        inputs = np.split(tokens, np.flatnonzero(positions == 0)[1:])
        return mx.concatenate([self.model(mx.array(each)[None])[0] for each in inputs])

    def sanitize(self, weights: Tensors) -> Tensors:
        ours = renamed(weights, _RENAMES)
        return {name: tensor for name, tensor in ours.items() if name.partition(".")[0] in self}


class DecoderReranker(DecoderEmbedder):
    """A language model that scores a pair at its last token: with a classifier, or by its next-token logits."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
            self.classifier = nn.Linear(config["hidden_size"], 1, bias=False)
        elif not config.get("tie_word_embeddings"):
            self.lm_head = nn.Linear(config["hidden_size"], config["vocab_size"], bias=False)

    def score(self, tokens: Ints, positions: Ints, attend: Attend, type_ids: Ints) -> mx.array:
        """Return one row of logits for each input."""
        ends = np.flatnonzero(np.append(positions[1:], 0) == 0)
        last = self(tokens, positions, attend)[mx.array(ends.tolist())]
        head = self.get("classifier", self.get("lm_head", self.model.embed_tokens.as_linear))
        logits: mx.array = head(last)
        return logits
