"""One machine's share of the model and of its KV. It repeats what the root's engine does to states and the store."""

from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from warmlm.cache.prefix_cache import Hit
from warmlm.inference.budget import room_beside
from warmlm.inference.distributed.link import Link, Message
from warmlm.inference.engines.decode.parts import cache_budget, new_cache, warm_up
from warmlm.inference.kv.state import Mark, SequenceCache
from warmlm.inference.kv.store import KVStore
from warmlm.inference.residence import release_memory
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.graph import SHARED_TOKENS
from warmlm.inference.runners.plan import PlanRunner
from warmlm.kernels.backend import Backend
from warmlm.models.load import build_model
from warmlm.models.shard import is_pipelined, shard_model
from warmlm.settings import Settings

_OPS = ("find", "resume", "forward", "rewind", "keep", "release", "discard", "fit")


@dataclass
class _Held:
    state: SequenceCache
    tokens: list[int]  # that it has computed
    mark: Mark | None = None


class Share:
    def __init__(self, settings: Settings, folder: Path, backend: Backend, group: Any, link: Link) -> None:
        model = build_model(settings.model, folder, settings, split=partial(shard_model, group=group))
        self._runner = runner = PlanRunner(model, backend, shares=not is_pipelined(model))
        self._link, self._answers = link, group.rank() == 0
        self.store = KVStore(runner, new_cache(runner, cache_budget(settings, runner.weight_bytes)), None, "")
        self.store.cache.held = lambda: [held.tokens for held in self._held.values()]
        self._held: dict[int, _Held] = {}
        self._found: tuple[list[int], Hit] = ([], Hit())
        release_memory()
        self._pool = room_beside(runner.weight_bytes, settings.memory_limit, loaded=True)

    def warm_up(self) -> Message:
        runner, layout = self._runner, self._runner.layout
        probe, seconds = warm_up(runner, self._run)
        return {
            "seconds": seconds,
            "width": runner.width,
            "max_rows": runner.max_rows,
            "weight_bytes": runner.weight_bytes,
            "footprint": astuple(runner.footprint(probe)),
            "pool": self._pool,
            "cache_tokens": self.store.budget // max(1, layout.row_bytes),
            "known": layout.known,
            "recurrent": layout.recurrent,
            "slides": layout.slides,
        }

    def obey(self, order: Message) -> None:
        if (op := order.pop("op", None)) not in _OPS:
            raise ValueError(f"the root sent the unknown order {op!r}")
        getattr(self, f"_{op}")(**order)

    def _find(self, tokens: list[int]) -> None:
        self._found = (tokens, self.store.find(tokens, lambda: None))
        self._link.send({"length": self._found[1].length})

    def _resume(self, state: int, length: int) -> None:
        (tokens, hit), self._found = self._found if length else ([], Hit()), ([], Hit())
        resumed = self.store.resume(tokens, hit)
        assert resumed and resumed.length == length
        self._held[state] = _Held(resumed, tokens[:length])

    def _forward(self, spans: list[tuple[int, list[int], int]]) -> None:
        for state, tokens, _ in spans:
            held = self._held[state]
            held.mark = held.state.mark()
            held.tokens += tokens
        logits = self._run([Span(self._held[state].state, tokens, wanted) for state, tokens, wanted in spans])
        if self._answers:
            rows = np.concatenate(logits) if len(logits) > 1 else np.ascontiguousarray(logits[0])
            self._link.send({"floats": rows.size}, rows.reshape(-1).view(np.uint8).data)

    def _run(self, spans: list[Span]) -> list[Any]:
        """Without a plan, each graph is computed alone: of two, the machines might begin with different ones."""
        runner = self._runner
        if runner.plan and not self._answers:
            runner.replay(spans, None)
            return []
        if runner.plan:
            return runner.run(spans)
        tails = []
        for span in spans:
            if unwanted := len(span.tokens) - span.wanted:
                self._compute([replace(span, tokens=span.tokens[:unwanted], wanted=0)])
            tails.append(replace(span, tokens=span.tokens[unwanted:]))
        together = [span for span in tails if runner.shares_passes and 0 < span.wanted <= SHARED_TOKENS]
        logits = dict(zip((span.state for span in together), self._compute(together), strict=True))
        return [logits[span.state] if span.state in logits else self._compute([span])[0] for span in tails]

    def _compute(self, spans: list[Span]) -> list[Any]:
        logits = self._runner.run(spans)
        if self._runner.lazy:
            logits = [each.astype(mx.float32) for each in logits]
            self._runner.wait(self._runner.launch(spans, logits))
        return [np.asarray(each) if each.size else np.zeros(each.shape, np.float32) for each in logits]

    def _rewind(self, state: int, length: int) -> None:
        held = self._held[state]
        assert held.mark
        held.state.rewind(length, held.mark)
        del held.tokens[length:]

    def _keep(self, state: int, snapshot: bool) -> None:
        self.store.keep(self._held[state].tokens, self._held[state].state, snapshot=snapshot)
        mx.clear_cache()

    def _release(self, state: int) -> None:
        held = self._held.pop(state)
        self.store.release(held.tokens, held.state)
        mx.clear_cache()

    def _discard(self, state: int) -> None:
        del self._held[state]

    def _fit(self, share: float) -> None:
        self.store.fit(int(share * self._pool))
