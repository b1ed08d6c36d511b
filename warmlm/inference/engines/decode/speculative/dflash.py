"""Drafts with DFlash, which reads the target's hidden states."""

import time
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models.cache import KVCache, make_prompt_cache

from warmlm.errors import StartupError
from warmlm.inference.engines.decode.speculative.base import Draft, Drafter, Record
from warmlm.inference.job import Sequence
from warmlm.inference.kv.state import SequenceCache
from warmlm.inference.runners.graph import Runner
from warmlm.models.families.dflash import DFlash


class TappedModel(nn.Module):
    """The target, extending the drafter's context as it runs.

    That context is then just more layers of the sequence's KV: batched, undone, cached and restored with the rest.
    """

    def __init__(self, target: Any, dflash: DFlash) -> None:
        super().__init__()
        self.target, self.dflash = target, dflash
        if dflash.config["num_target_layers"] != len(target.layers) or dflash.norm.weight.size != self._hidden_size():
            raise StartupError(
                "the DFlash drafter was trained for a model of another size; give --draft a matching one."
            )
        self.tapped = _Taps()
        for index in set(dflash.config["target_layer_ids"]):
            _tap(target.layers[index], index, self.tapped)

    def make_cache(self) -> list[Any]:
        return [*make_prompt_cache(self.target), *(KVCache() for _ in self.dflash.layers)]

    def __call__(self, inputs: mx.array, cache: list[Any]) -> Any:
        own = len(cache) - len(self.dflash.layers)
        logits = self.target(inputs, cache=cache[:own])
        hidden, self.tapped.outputs = self.tapped.outputs, {}
        self.dflash.extend_context([hidden[index] for index in self.dflash.config["target_layer_ids"]], cache[own:])
        return logits

    def block_logits(self, state: SequenceCache, token: int, size: int) -> Any:
        """For the `size - 1` places after `token`, which follows what `state` has computed."""
        block = mx.array([[token] + [self.dflash.config["mask_token_id"]] * (size - 1)])
        contexts = [layer.visible() for layer in state.layers[-len(self.dflash.layers) :]]
        text = self._text_model()
        embedding = text.model.embed_tokens
        hidden = self.dflash(embedding(block) * getattr(text.model, "embed_scale", 1.0), contexts)
        return (text.lm_head if "lm_head" in text else embedding.as_linear)(hidden)[0]

    def _text_model(self) -> Any:
        return getattr(self.target, "language_model", self.target)

    def _hidden_size(self) -> int:
        return int(self._text_model().model.embed_tokens(mx.array([0])).shape[-1])


class _Taps:
    """Not a dict, which a module would take for parameters."""

    def __init__(self) -> None:
        self.outputs: dict[int, mx.array] = {}


def _tap(layer: Any, index: int, taps: _Taps) -> None:
    original = type(layer)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = original.__call__(self, *args, **kwargs)
        taps.outputs[index] = output[0] if isinstance(output, tuple) else output
        return output

    layer.__class__ = type(original.__name__, (original,), {"__call__": call})


class DFlashDrafter(Drafter):
    mode = "dflash"

    def __init__(self, runner: Runner, block_size: int | None) -> None:
        self._runner = runner
        self._block_size = block_size or runner.model.dflash.config.get("block_size", 16)
        self._record = Record(self._block_size - 1)

    def open(self, sequence: Sequence) -> "_Block":
        return _Block(sequence, self._record)

    def seconds(self, length: int) -> float:
        return self._record.pass_seconds

    def propose(self, asks: dict[Any, int]) -> dict[Draft, list[int]]:
        """The whole block is filled, as in training. Only its start is offered, if that is all that pays."""
        started, best = time.perf_counter(), {}
        with self._runner.building():
            for draft, length in asks.items():
                logits = self._runner.model.block_logits(
                    draft.sequence.state, draft.sequence.tokens[-1], self._block_size
                )
                best[draft] = mx.argmax(logits[:length], axis=-1)
        mx.eval(list(best.values()))
        self._record.observe_pass(time.perf_counter() - started)
        return {draft: tokens.tolist() for draft, tokens in best.items()}  # type: ignore[misc]


class _Block(Draft):
    def __init__(self, sequence: Sequence, record: Record) -> None:
        self.sequence, self._record = sequence, record

    def chances(self) -> list[float]:
        return self._record.chances()

    def verified(self, drafted: int, accepted: int) -> None:
        self._record.verified(drafted, accepted)
