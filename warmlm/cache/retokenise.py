"""Finds the model's own replies in a prompt, and replaces their tokens with those that it sampled.

A model may sample "." and "\\n\\n" where the tokenizer would make one token. The text is the same,
but only the sampled tokens are in the prefix cache.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warmlm.cache.tree import Node, shared_length

_Node = Node[Any]  # of either tree


@dataclass(frozen=True)
class Edit:
    start: int
    end: int
    tokens: tuple[int, ...]  # the same text as the prompt's tokens from `start` to `end`


@dataclass(frozen=True)
class _Walk:
    """How much of the prompt's text a path of cached tokens has matched."""

    read: int = 0  # how many of the prompt's tokens
    edits: tuple[Edit, ...] = ()
    unmatched: bytes = b""  # read from the prompt, and not yet matched by cached tokens
    start: int = 0  # of the edit in progress
    tokens: tuple[int, ...] = ()


def find_edits(
    prompt: list[int],
    replies: Iterable[range],
    trees: Sequence[Mapping[int, _Node]],
    text_of: Callable[[int], bytes],
    *,
    drops_first_space: bool = False,
) -> tuple[Edit, ...]:
    """Return the edits, within `replies`, that make the longest part of `prompt` match a path in one of the trees.

    `text_of` gives no bytes for a control token, so an edit never swaps a control token and plain text.
    If the model's format `drops_first_space`, a cached reply may start with a space that the client never got.
    """
    matcher = _Matcher(prompt, list(replies), text_of, drops_first_space)
    best = _Walk()
    stack = [(node, best) for roots in trees for node in matcher.branches(roots, best)]
    while stack:
        node, first = stack.pop()
        walk: _Walk | None = first
        index = 0
        while walk:
            if not walk.unmatched:
                same = shared_length(node.tokens[index:], prompt[walk.read : walk.read + len(node.tokens)])
                walk = _Walk(walk.read + same, walk.edits)
                index += same
                best = max(best, walk, key=lambda each: (each.read, -len(each.edits)))
            if index == len(node.tokens):
                stack += [(child, walk) for child in matcher.branches(node.children, walk)]
                break
            walk = matcher.follow(walk, node.tokens[index])
            index += 1
    return best.edits


class _Matcher:
    def __init__(
        self, prompt: list[int], replies: list[range], text_of: Callable[[int], bytes], drops_first_space: bool
    ) -> None:
        self._prompt = prompt
        self._text_of = text_of
        self._lost_spaces = {reply.start for reply in replies if drops_first_space}
        self._editable = bytearray(len(prompt) + 1)
        for reply in replies:
            self._editable[reply.start : reply.stop] = b"\1" * len(reply)

    def branches(self, children: Mapping[int, _Node], walk: _Walk) -> Iterable[_Node]:
        """Return the nodes that `walk` may go on to."""
        if walk.unmatched or self._editable[walk.read]:
            return children.values()
        return [children[token] for token in self._prompt[walk.read : walk.read + 1] if token in children]

    def follow(self, walk: _Walk, token: int) -> _Walk | None:
        """Return the walk after a cached token, or None if the prompt's text goes on differently."""
        text = self._text_of(token)
        if not text:
            return None
        further = self._consume(walk, token, text)
        is_first = not walk.unmatched and not (walk.edits and walk.edits[-1].start == walk.read)
        if not further and is_first and walk.read in self._lost_spaces and text.startswith(b" "):
            return self._consume(walk, token, text[1:])
        return further

    def _consume(self, walk: _Walk, token: int, text: bytes) -> _Walk | None:
        read = walk.read
        unmatched = walk.unmatched
        while len(unmatched) < len(text) and self._editable[read] and self._text_of(self._prompt[read]):
            unmatched += self._text_of(self._prompt[read])
            read += 1
        if not unmatched.startswith(text):
            return None
        start = walk.start if walk.unmatched else walk.read
        tokens = (*walk.tokens, token)
        if len(unmatched) == len(text):
            return _Walk(read, (*walk.edits, Edit(start, read, tokens)))
        return _Walk(read, walk.edits, unmatched[len(text) :], start, tokens)


def apply_edits(prompt: list[int], edits: Iterable[Edit]) -> list[int]:
    edited: list[int] = []
    copied = 0
    for edit in edits:
        edited += [*prompt[copied : edit.start], *edit.tokens]
        copied = edit.end
    return edited + prompt[copied:]


def move_positions(positions: Iterable[int], edits: Sequence[Edit]) -> list[int]:
    """Return where ascending positions are after the edits. One inside an edit moves to its start."""
    moved = []
    shift = 0
    passed = 0
    for position in positions:
        while passed < len(edits) and edits[passed].end <= position:
            shift += len(edits[passed].tokens) - (edits[passed].end - edits[passed].start)
            passed += 1
        moved.append(shift + (min(position, edits[passed].start) if passed < len(edits) else position))
    return moved
