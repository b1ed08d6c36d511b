"""Finds the model's own replies in a prompt, and spells them with the tokens that it sampled.

A model may write "." and "\\n\\n" where the tokenizer would make one token. The text is the same,
but only the sampled spelling is in the cache.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warmlm.cache.tree import Node, shared_length


@dataclass(frozen=True)
class Edit:
    start: int
    end: int
    tokens: tuple[int, ...]  # the same bytes as the prompt's tokens from `start` to `end`


@dataclass(frozen=True)
class _Walk:
    read: int = 0  # of the prompt's tokens
    edits: tuple[Edit, ...] = ()
    unmatched: bytes = b""  # read from the prompt, and not yet spelled by cached tokens
    start: int = 0  # of the edit in progress
    tokens: tuple[int, ...] = ()


def find_edits(
    prompt: list[int],
    replies: Iterable[range],
    trees: Sequence[Mapping[int, Node[Any]]],
    text_of: Callable[[int], bytes],
) -> tuple[Edit, ...]:
    """The edits, within `replies`, that make the longest part of `prompt` match a path in one of the trees.

    `text_of` gives no bytes for a control token, which therefore never stands for text, nor text for it.
    """
    editable = bytearray(len(prompt) + 1)
    for reply in replies:
        editable[reply.start : reply.stop] = b"\1" * len(reply)

    def follow(walk: _Walk, token: int) -> _Walk | None:
        text, read, unmatched = text_of(token), walk.read, walk.unmatched
        while len(unmatched) < len(text) and editable[read] and (more := text_of(prompt[read])):
            unmatched, read = unmatched + more, read + 1
        if not text or not unmatched.startswith(text):
            return None
        start, tokens = (walk.start if walk.unmatched else walk.read), (*walk.tokens, token)
        if len(unmatched) == len(text):
            return _Walk(read, (*walk.edits, Edit(start, read, tokens)))
        return _Walk(read, walk.edits, unmatched[len(text) :], start, tokens)

    def branches(children: Mapping[int, Node[Any]], walk: _Walk) -> Iterable[Node[Any]]:
        if walk.unmatched or editable[walk.read]:
            return children.values()
        return [children[token] for token in prompt[walk.read : walk.read + 1] if token in children]

    best = _Walk()
    stack = [(node, best) for roots in trees for node in branches(roots, best)]
    while stack:
        (node, walk), index = stack.pop(), 0
        while True:
            if not walk.unmatched:
                same = shared_length(node.tokens[index:], prompt[walk.read : walk.read + len(node.tokens)])
                walk, index = _Walk(walk.read + same, walk.edits), index + same
                best = max(best, walk, key=lambda each: (each.read, -len(each.edits)))
            if index == len(node.tokens):
                stack += [(child, walk) for child in branches(node.children, walk)]
                break
            if not (further := follow(walk, node.tokens[index])):
                break
            walk, index = further, index + 1
    return best.edits


def apply_edits(prompt: list[int], edits: Iterable[Edit]) -> list[int]:
    edited: list[int] = []
    copied = 0
    for edit in edits:
        edited += [*prompt[copied : edit.start], *edit.tokens]
        copied = edit.end
    return edited + prompt[copied:]


def move_positions(positions: Iterable[int], edits: Sequence[Edit]) -> list[int]:
    """Where ascending positions are after the edits. One inside an edit moves to its start."""
    moved, shift, passed = [], 0, 0
    for position in positions:
        while passed < len(edits) and edits[passed].end <= position:
            shift += len(edits[passed].tokens) - (edits[passed].end - edits[passed].start)
            passed += 1
        moved.append(shift + (min(position, edits[passed].start) if passed < len(edits) else position))
    return moved
