"""Records attention over the KV cache, whether the model calls MLX's function or writes it out.

Scores have no fixed size, so the nodes that hold them get no steps. The node that sums over the keys reads the
whole pattern behind it, and becomes one step.
"""

from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from warmlm.kernels.backend import native
from warmlm.kernels.plan.elementwise import Call, compute
from warmlm.kernels.plan.layout import LAYOUTS
from warmlm.kernels.plan.nodes import Node, PlanRefused
from warmlm.kernels.plan.program import Addresses, Op
from warmlm.kernels.plan.recorder import Recorder, numbers_of

_HIDDEN = -1e4  # a mask that gives a score this or less hides its key
_BF16_HEAD_SIZE = 128  # heads this wide make attention most of a long prefill


@dataclass(frozen=True)
class _Scores:
    """Stands for `cap * tanh(scale * queries . keys)`, or for `scale * queries . keys` if the cap is 0."""

    queries: Node
    keys: Node  # the cache's own node
    scale: float = 1
    cap: float = 0
    window: int = 0


def record_store(recorder: Recorder, node: Node) -> Addresses:
    op = native().plan.store(recorder.tier, int(node.parameters[0]))
    return recorder.program.step(op, recorder.operands(node), node.shape)


def record_attention(recorder: Recorder, node: Node) -> Addresses:
    """Record a call of `mx.fast.scaled_dot_product_attention`."""
    queries, keys, values, mask, *sinks = node.inputs
    heads = queries.shape[1]
    scores = _Scores(queries, _cached(keys, heads), scale=node.parameters[0])
    mask = _without_layout(mask)
    if mask.name == "Mask":
        return _attend(recorder, replace(scores, window=_window_of(mask)), _cached(values, heads), sinks, node)

    # Latent attention passes the scores of the RoPE keys as a mask, and the latents as both keys and values.
    rope = _read_scores(mask)
    latents = scores.keys
    is_latent = _cached(values, heads) is latents and (latents.name, rope.keys.name) == ("Keys", "Values")
    if not is_latent or rope.keys.inputs != latents.inputs or rope.cap or sinks:
        _refuse()
    joined = np.concatenate([_scaled_queries(recorder, each).reshape(heads, -1) for each in (scores, rope)], axis=1)
    op = _attention_op(recorder, _Scores(queries, latents, window=rope.window), has_sinks=False, latent=True)
    return recorder.program.step(op, [joined], node.shape)


def record_span_attention(recorder: Recorder, node: Node) -> Addresses:
    op = native().plan.attend_within_spans(recorder.tier, node.shape[-1])
    return recorder.program.step(op, recorder.operands(node), node.shape)


def record_weighted_values(recorder: Recorder, node: Node) -> Addresses:
    """Record the last product of attention that a model writes out, as Gemma 2 does for its soft cap."""
    weights = _without_layout(node.inputs[0])
    if weights.name != "Softmax":
        _refuse()
    return _attend(recorder, _read_scores(weights.inputs[0]), _cached(node.inputs[1], weights.size), [], node)


def _attend(recorder: Recorder, scores: _Scores, values: Node, sinks: list[Node], output: Node) -> Addresses:
    if (scores.keys.name, values.name) != ("Keys", "Values") or scores.keys.inputs != values.inputs:
        _refuse()
    op = _attention_op(recorder, scores, has_sinks=bool(sinks), latent=False)
    return recorder.program.step(op, [recorder.addresses(each) for each in (scores.queries, *sinks)], output.shape)


def _read_scores(node: Node) -> _Scores:
    node = _without_layout(node)
    if node.name == "Matmul":
        return _Scores(node.inputs[0], _cached(node.inputs[1], node.size, transposed=True))
    if node.name == "Select" and _scalar(node.inputs[2]) <= _HIDDEN:
        return replace(_read_scores(node.inputs[1]), window=_window_of(_without_layout(node.inputs[0])))
    if node.name not in ("Tanh", "Multiply", "Divide"):
        _refuse()
    scores = _read_scores(node.inputs[0])
    if scores.window or (node.name == "Tanh" and scores.cap):
        _refuse()
    if node.name == "Tanh":
        return replace(scores, cap=1)
    factor = _scalar(node.inputs[1]) if node.name == "Multiply" else 1 / _scalar(node.inputs[1])
    return replace(scores, cap=scores.cap * factor) if scores.cap else replace(scores, scale=scores.scale * factor)


def _cached(node: Node, heads: int, *, transposed: bool = False) -> Node:
    """Return the cache's keys or values, after checking that `node` repeats their heads as grouped queries need."""
    chain = []
    source = node
    while source.name in LAYOUTS and len(source.inputs) == 1 and source.spans_keys:
        chain.append(source)
        source = source.inputs[0]
    if source.name not in ("Keys", "Values") or heads % source.shape[1]:
        _refuse()
    original = np.arange(source.size).reshape(source.shape)
    arranged = original
    for link in reversed(chain):
        arranged = LAYOUTS[link.name](link, arranged)
    size = source.shape[-1]
    if arranged.shape[-2:] != ((size, 1) if transposed else (1, size)):
        _refuse()
    by_head = arranged.reshape(-1, size)
    if not np.array_equal(by_head, np.repeat(original.reshape(-1, size), len(by_head) // source.shape[1], axis=0)):
        _refuse()
    return source


def _without_layout(node: Node) -> Node:
    while node.name == "Broadcast" or node.unshaped() is not node:
        node = node.inputs[0]
    return node


def _scalar(node: Node) -> float:
    node = _without_layout(node)
    if node.varies or node.array.size != 1:
        _refuse()
    return float(numbers_of(node).item())


def _window_of(mask: Node) -> int:
    if mask.name != "Mask":
        _refuse()
    return int(mask.parameters[0])


def _attention_op(recorder: Recorder, scores: _Scores, *, has_sinks: bool, latent: bool) -> Op:
    layer, cache_window = map(int, scores.keys.parameters)
    window = min((each for each in (cache_window, scores.window) if each), default=0)
    is_plain = not (window or scores.cap or has_sinks)  # the bf16 kernel has none of these
    in_bf16 = is_plain and recorder.tier.has_bf16_attention and scores.keys.shape[-1] >= _BF16_HEAD_SIZE
    return native().plan.attend(recorder.tier, layer, window, scores.scale, scores.cap, in_bf16, latent)


def _scaled_queries(recorder: Recorder, scores: _Scores) -> Addresses:
    queries = recorder.addresses(scores.queries)
    if scores.scale == 1:
        return queries
    scale = np.broadcast_to(recorder.program.constant(np.full(1, scores.scale, np.float32)), queries.shape)
    return compute(recorder, Call("Multiply", [queries, scale]), queries.shape)


def _refuse() -> NoReturn:
    raise PlanRefused("it computes attention in a way that plans lack")
