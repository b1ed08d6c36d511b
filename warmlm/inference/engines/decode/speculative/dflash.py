"""Drafts with DFlash, a small model that reads the target's hidden states and fills a whole block in one pass."""

import time
from collections.abc import Mapping

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.cache import KVCache, make_prompt_cache

from warmlm.errors import StartupError
from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.base import Drafter, TrackRecord
from warmlm.inference.engines.decode.speculative.draft import Draft
from warmlm.inference.engines.decode.speculative.taps import Taps
from warmlm.inference.kv.state import SequenceCache, UnquantizedCache
from warmlm.inference.runners.base import LocalRunner
from warmlm.models.families.dflash import DFlash
from warmlm.models.mtp import output_layer, text_model


class TargetWithDFlash(nn.Module):
    """The target model, which extends DFlash's context as it runs.

    That context is then just more layers of the sequence's KV: batched, undone, cached and restored with the rest.
    """

    def __init__(self, target: nn.Module, dflash: DFlash) -> None:
        super().__init__()
        self.target = target
        self.dflash = dflash
        hidden_size = text_model(self.target).model.embed_tokens(mx.array([0])).shape[-1]
        if dflash.config["num_target_layers"] != len(target.layers) or dflash.norm.weight.size != hidden_size:
            message = "the DFlash drafter was trained for a model of another size; give --draft a matching one."
            raise StartupError(message)
        self.taps = Taps([target.layers[index] for index in dflash.config["target_layer_ids"]])

    def make_cache(self) -> list[object]:
        return [*make_prompt_cache(self.target), *(UnquantizedCache() for _ in self.dflash.layers)]

    def __call__(self, inputs: mx.array, cache: list[KVCache]) -> mx.array:
        split = len(cache) - len(self.dflash.layers)
        logits: mx.array = self.target(inputs, cache=cache[:split])
        self.dflash.extend_context(self.taps.take(), cache[split:])
        return logits

    def block_logits(self, state: SequenceCache, token: int, size: int) -> mx.array:
        """Return logits for the `size - 1` places after `token`, which follows what `state` has computed."""
        block = mx.array([[token] + [self.dflash.config["mask_token_id"]] * (size - 1)])
        contexts = [layer.visible() for layer in state.layers[-len(self.dflash.layers) :]]
        text = text_model(self.target)
        embedding = text.model.embed_tokens
        hidden = self.dflash(embedding(block) * getattr(text.model, "embed_scale", 1.0), contexts)
        return output_layer(self.target)(hidden)[0]


class DFlashDrafter(Drafter):
    label = "dflash"

    def __init__(self, model: TargetWithDFlash, runner: LocalRunner, block_size: int | None) -> None:
        self._model = model
        self._runner = runner
        self._block_size: int = block_size or model.dflash.config.get("block_size", 16)
        self._record = TrackRecord(self._block_size - 1)

    def chances(self, sequence: Sequence) -> list[float]:
        return self._record.chances()

    def seconds(self, length: int) -> float:
        return self._record.pass_seconds

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        """Fill the whole block, as in training, and offer only as much of it as pays."""
        started = time.perf_counter()
        best = {}
        with self._runner.building():
            for sequence, length in lengths.items():
                logits = self._model.block_logits(sequence.state, sequence.tokens[-1], self._block_size)
                best[sequence] = mx.argmax(logits[:length], axis=-1)
        mx.eval(list(best.values()))
        self._record.observe_pass(time.perf_counter() - started)
        return {sequence: Draft.chain(np.array(tokens).tolist()) for sequence, tokens in best.items()}

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._record.verified(drafted, accepted)
