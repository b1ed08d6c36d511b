"""Answers GET /metrics with JSON, or with Prometheus's text for a client that asks for it."""

import time
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from warmlm import machine
from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import Request, Response
from warmlm.inference.catalog import Catalog
from warmlm.inference.metrics import BUCKETS, OUTCOMES, Ended, Totals
from warmlm.json_types import JsonObject

_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
# Prometheus's name and help, and the place of the figure in the JSON.
_SERIES = (
    ("prompt_tokens_total", "Tokens of prompts, cached or not.", "tokens", "prompt"),
    ("cached_tokens_total", "Tokens of prompts that came from the prefix cache.", "tokens", "cached"),
    ("generated_tokens_total", "Tokens of replies.", "tokens", "generated"),
    ("embedded_tokens_total", "Tokens of texts that were embedded.", "tokens", "embedded"),
    ("drafted_tokens_total", "Tokens that a drafter proposed.", "draft", "drafted"),
    ("accepted_tokens_total", "Drafted tokens that were accepted.", "draft", "accepted"),
    ("encoded_images_total", "Images that went through the vision encoder.", "cache", "images_encoded"),
    ("waiting_requests", "Requests that wait for a place.", "queue", "waiting"),
    ("running_replies", "Replies being generated.", "queue", "running"),
    ("paused_replies", "Replies that were preempted, and wait for memory.", "queue", "paused"),
    ("cache_memory_bytes", "The prefix cache in memory.", "cache", "memory_bytes"),
    ("cache_disk_bytes", "The prefix cache on disk.", "cache", "disk_bytes"),
    ("resident_memory_bytes", "Memory of the process.", "memory", "resident_bytes"),
    ("reserved_memory_bytes", "Memory set aside for running replies.", "memory", "reserved_bytes"),
    ("memory_limit_bytes", "The memory limit.", "memory", "limit_bytes"),
)


class MetricsRoute:
    def __init__(self, catalog: Catalog, memory_limit: int) -> None:
        self._catalog = catalog
        self._memory_limit = memory_limit
        self._started = time.monotonic()

    async def __call__(self, request: Request) -> Response:
        info = self._catalog.default.info if self._catalog.default else None
        totals = self._catalog.metrics.read()
        figures = self._figures(totals, Counter(self._catalog.stats()))
        if _wants_prometheus(request):
            text = "".join(f"{line}\n" for line in _prometheus(figures, totals))
            return Response(200, text.encode(), {"Content-Type": _PROMETHEUS, "Vary": "Accept"})
        return json_response({"mode": info and info.mode, **figures}, headers={"Vary": "Accept"})

    def _figures(self, totals: Totals, now: Counter[str]) -> JsonObject:
        tokens = totals.tokens
        resident, peak = machine.resident_bytes()
        return {
            "request_count": totals.outcomes.total(),
            "total_tokens": tokens["completion_tokens"],
            "avg_tokens_per_sec": _ratio(tokens["completion_tokens"], totals.generating_seconds),
            "recent_requests": [_recent(each) for each in totals.recent],
            "uptime_sec": round(time.monotonic() - self._started, 3),
            "requests": {outcome: totals.outcomes[outcome] for outcome in OUTCOMES},
            "tokens": {
                "prompt": tokens["prompt_tokens"],
                "cached": tokens["cached_tokens"],
                "generated": now["generated"],  # with the replies that are under way
                "embedded": tokens["embedded"],
            },
            "queue": {name: now[name] for name in ("waiting", "running", "paused")},
            "cache": {
                "hit_rate": _ratio(tokens["cached_tokens"], tokens["prompt_tokens"]),
                "images_encoded": now["images_encoded"],
                "memory_bytes": now["cache_memory"],
                "memory_budget_bytes": now["cache_memory_budget"],
                "disk_bytes": now["cache_disk"],
                "disk_budget_bytes": now["cache_disk_budget"],
            },
            "memory": {
                "resident_bytes": resident,
                "peak_bytes": peak,
                "limit_bytes": self._memory_limit,
                "kv_pool_bytes": now["kv_pool"],
                "reserved_bytes": now["kv_reserved"],
            },
            "draft": {
                "drafted": tokens["drafted"],
                "accepted": tokens["accepted"],
                "acceptance": _ratio(tokens["accepted"], tokens["drafted"]),
            },
        }


def _wants_prometheus(request: Request) -> bool:
    accepted = {kind.partition(";")[0].strip() for kind in request.header_list("accept")}
    return "application/json" not in accepted and bool(accepted & {"text/plain", "application/openmetrics-text"})


def _recent(ended: Ended) -> JsonObject:
    usage = ended.usage
    return {
        "timestamp": round(ended.timestamp, 3),
        "tokens": usage.completion_tokens,
        "time_sec": round(ended.seconds, 3),
        "tok_s": _ratio(usage.completion_tokens, ended.seconds),
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "outcome": ended.outcome,
    }


def _ratio(part: float, whole: float) -> float:
    return round(part / whole, 3) if whole else 0.0


def _prometheus(figures: JsonObject, totals: Totals) -> Iterator[str]:
    def family(name: str, kind: str, about: str) -> list[str]:
        return [f"# HELP warmlm_{name} {about}", f"# TYPE warmlm_{name} {kind}"]

    yield from family("requests_total", "counter", "Requests that reached the model and have ended.")
    yield from (f'warmlm_requests_total{{outcome="{name}"}} {count}' for name, count in figures["requests"].items())
    for name, about, group, field in _SERIES:
        yield from family(name, "counter" if name.endswith("_total") else "gauge", about)
        yield f"warmlm_{name} {figures[group][field]}"
    for name, about, histogram in (
        ("request_seconds", "From a request's arrival at the queue to its end.", totals.request),
        ("first_token_seconds", "From there to its first token.", totals.first_token),
        ("token_seconds", "A request's mean time between tokens.", totals.token),
    ):
        yield from family(name, "histogram", about)
        for bound, count in zip((*BUCKETS, "+Inf"), accumulate(histogram.counts), strict=True):
            yield f'warmlm_{name}_bucket{{le="{bound}"}} {count}'
        yield f"warmlm_{name}_sum {histogram.total}"
        yield f"warmlm_{name}_count {sum(histogram.counts)}"
