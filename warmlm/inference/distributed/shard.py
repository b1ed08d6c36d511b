"""One rank's shard of the weights and of the KV cache. It repeats what the root's engine does to its stand-ins."""

from dataclasses import astuple, dataclass, replace
from typing import cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from warmlm.cache.prefix_cache import Hit
from warmlm.inference.device import release_memory
from warmlm.inference.distributed.link import Link
from warmlm.inference.engines.decode.parts import warm_up
from warmlm.inference.kv.open_store import memory_limits
from warmlm.inference.kv.state import Mark, SequenceCache
from warmlm.inference.kv.store import KVStore
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.choose import choose_runner
from warmlm.inference.runners.graph import SHARED_TOKENS, GraphRunner
from warmlm.inference.runners.plan import PlanRunner
from warmlm.jsonl import Message
from warmlm.kernels.backend import Backend
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.fit import refuse_if_too_large, room_beside
from warmlm.models.load import load_model
from warmlm.models.shard import ProcessGroup, is_pipelined, shard_model
from warmlm.settings import Settings

Logits = NDArray[np.float32]

_OPS = ("find", "resume", "forward", "mark", "rewind", "keep", "release", "discard", "fit")


@dataclass
class _Sequence:
    state: SequenceCache
    tokens: list[int]  # that it has computed
    mark: Mark | None = None


class Shard:
    def __init__(
        self, settings: Settings, checkpoint: Checkpoint, backend: Backend, group: ProcessGroup, link: Link
    ) -> None:
        model = load_model(
            checkpoint,
            settings,
            shard=lambda whole: shard_model(whole, group),
            check_size=lambda nbytes, bits: refuse_if_too_large(checkpoint.name, nbytes, settings.memory_limit, bits),
        )
        shares = not is_pipelined(model)
        self._runner = choose_runner(model, backend, shares=shares, sharded=True, kv_bits=settings.kv_bits)
        self._link = link
        self._sends_logits = group.rank() == 0
        self._sequences: dict[int, _Sequence] = {}  # by the root's number for each
        self._found: tuple[list[int], Hit] = ([], Hit())  # the latest prompt that was looked up, and its hit

        weight_bytes = self._runner.weight_bytes
        limits = replace(memory_limits(settings, weight_bytes), cache_includes_spare=True)
        self.store = KVStore(self._runner, limits)
        self.store.pin(lambda: [sequence.tokens for sequence in self._sequences.values()])
        release_memory()
        self._pool = room_beside(weight_bytes, settings.memory_limit, loaded=True)

    def warm_up(self) -> Message:
        """Run a first pass together with the other ranks, and describe this shard to the root."""
        runner = self._runner
        probe, seconds = warm_up(runner, self._run)
        return {
            "seconds": seconds,
            "width": runner.width,
            "max_rows": runner.max_rows,
            "weight_bytes": runner.weight_bytes,
            "footprint": astuple(runner.footprint(probe)),
            "pool": self._pool,
            "cache_tokens": self.store.limits.cache // max(1, runner.layout.row_bytes),
            "known": runner.layout.known,
            "recurrent": runner.layout.recurrent,
            "slides": runner.layout.slides,
        }

    def obey(self, order: Message) -> None:
        """Carry out one order. Its `op` names one of the methods below, and the rest are that method's arguments."""
        op = order.pop("op", None)
        if op not in _OPS:
            raise ValueError(f"the root sent the unknown order {op!r}")
        getattr(self, f"_{op}")(**order)

    def _find(self, tokens: list[int]) -> None:
        hit = self.store.find(tokens, lambda: None)
        self._found = (tokens, hit)
        self._link.send({"length": hit.length})

    def _resume(self, number: int, length: int) -> None:
        tokens, hit = self._found if length else ([], Hit())
        self._found = ([], Hit())
        state = self.store.resume(tokens, hit)
        assert state and state.length == length
        self._sequences[number] = _Sequence(state, tokens[:length])

    def _forward(self, spans: list[tuple[int, list[int], int]]) -> None:
        own = []
        for number, tokens, wanted in spans:
            sequence = self._sequences[number]
            sequence.tokens += tokens
            own.append(Span(sequence.state, tokens, wanted))
        logits = self._run(own)
        if self._sends_logits:
            rows = np.concatenate(logits) if len(logits) > 1 else np.ascontiguousarray(logits[0])
            self._link.send({"floats": rows.size}, rows.reshape(-1).view(np.uint8).data)

    def _mark(self, number: int) -> None:
        sequence = self._sequences[number]
        sequence.mark = sequence.state.mark()

    def _rewind(self, number: int, length: int) -> None:
        sequence = self._sequences[number]
        assert sequence.mark
        sequence.state.rewind(length, sequence.mark)
        del sequence.tokens[length:]

    def _keep(self, number: int, snapshot: bool) -> None:
        sequence = self._sequences[number]
        self.store.keep(sequence.tokens, sequence.state, snapshot=snapshot)
        mx.clear_cache()

    def _release(self, number: int) -> None:
        sequence = self._sequences.pop(number)
        self.store.release(sequence.tokens, sequence.state)
        mx.clear_cache()

    def _discard(self, number: int) -> None:
        del self._sequences[number]

    def _fit(self, fraction: float) -> None:
        self.store.fit(int(fraction * self._pool))

    def _run(self, spans: list[Span]) -> list[Logits]:
        if isinstance(self._runner, GraphRunner):
            return self._run_graphs(self._runner, spans)
        if isinstance(self._runner, PlanRunner) and not self._sends_logits:
            self._runner.replay(spans, None)
            return []
        return self._compute(spans)

    def _run_graphs(self, runner: GraphRunner, spans: list[Span]) -> list[Logits]:
        """Compute each graph alone. Given two at once, the ranks might each begin with a different one."""
        tails = []
        for span in spans:
            unwanted = len(span.tokens) - span.wanted
            if unwanted:
                self._compute([replace(span, tokens=span.tokens[:unwanted], wanted=0)])
            tails.append(replace(span, tokens=span.tokens[unwanted:]))
        batch = [span for span in tails if _is_batched(runner, span)]
        logits = dict(zip((span.state for span in batch), self._compute(batch), strict=True))
        return [logits[span.state] if span.state in logits else self._compute([span])[0] for span in tails]

    def _compute(self, spans: list[Span]) -> list[Logits]:
        logits = self._runner.run(spans)
        if self._runner.lazy:
            logits = [cast("mx.array", each).astype(mx.float32) for each in logits]
            self._runner.wait(self._runner.launch(spans, logits))
        return [np.asarray(each) if each.size else np.zeros(each.shape, np.float32) for each in logits]


def _is_batched(runner: GraphRunner, span: Span) -> bool:
    """Return whether the runner puts this span into one graph with the others for which this holds."""
    if not (runner.shares_passes and 0 < span.wanted <= SHARED_TOKENS):
        return False
    return not runner.layout.recurrent or (span.wanted == 1 and span.state.length > 0)
