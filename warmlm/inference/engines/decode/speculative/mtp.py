"""Drafts with the model's own multi-token prediction (MTP) head."""

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.cache import KVCache, make_prompt_cache
from numpy.typing import NDArray

from warmlm.cache.keys import id_for
from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.draft_model import ModelDrafter
from warmlm.inference.engines.decode.speculative.taps import Taps
from warmlm.inference.kv.arrays import Array
from warmlm.inference.kv.state import SequenceCache
from warmlm.inference.runners.base import Span
from warmlm.models.mtp import text_model


class TargetWithHiddenStates(nn.Module):
    """The target model, which also keeps each token's last hidden state, as one more layer of the KV cache.

    So the hidden states are batched, undone, cached and restored with the rest.
    """

    def __init__(self, target: nn.Module) -> None:
        super().__init__()
        self.target = target
        self.takes_embeddings = getattr(target, "takes_embeddings", False)
        self.takes_positions = getattr(target, "takes_positions", False)
        self.taps = Taps([text_model(target).model.norm])

    def make_cache(self) -> list[object]:
        return [*make_prompt_cache(self.target), KVCache()]

    def __call__(self, inputs: mx.array, cache: list[KVCache], **options: object) -> mx.array:
        logits: mx.array = self.target(inputs, cache=cache[:-1], **options)
        (hidden,) = self.taps.take()
        first_half, second_half = mx.split(hidden[:, None], 2, axis=-1)
        cache[-1].update_and_fetch(first_half, second_half)
        return logits


class MTPDrafter(ModelDrafter):
    """The head is a draft model whose sequence starts at the second token, each with the hidden state before it."""

    label = "mtp"

    def _tokens(self, sequence: Sequence) -> list[int]:
        return sequence.tokens[1:]

    def _key(self, sequence: Sequence) -> list[int]:
        """Name the head's first position after both of the tokens that it depends on."""
        key = sequence.key
        if len(key) < 2:
            return []
        return [id_for(f"{key[0]} {key[1]}"), *key[2:]]

    def _known_span(self, sequence: Sequence, state: SequenceCache, end: int, wanted: int) -> Span:
        start = state.length
        embeddings = dict(enumerate(_hidden_states(sequence.state, start, end), start))
        return Span(state, sequence.tokens[start + 1 : end + 1], wanted, embeddings)

    def _drafted_span(self, state: SequenceCache, token: int, output: Array) -> Span:
        return Span(state, [token], 1, {state.length: _as_floats(output[self._target_width :])})

    def _kept_of(self, accepted: int) -> int:
        """Keep none of a draft's KV, which came from the head's own hidden states and not from the target's."""
        return 0


def _hidden_states(target: SequenceCache, start: int, end: int) -> NDArray[np.float32]:
    halves = target.layers[-1].export_rows(start, end)
    return np.concatenate([_as_floats(half)[:, 0] for half in halves], axis=-1)


def _as_floats(array: Array) -> NDArray[np.float32]:
    if isinstance(array, mx.array):
        return np.array(array.astype(mx.float32))
    return (array.view(np.float16) if array.dtype == np.uint16 else array).astype(np.float32)  # a plan's KV is raw f16
