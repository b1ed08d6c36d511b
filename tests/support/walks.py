"""Writes replies at random inside a grammar, as a model that knows nothing would."""

import json
import random
from functools import cache
from types import SimpleNamespace

import numpy as np

from warmlm.chat.messages import Conversation
from warmlm.chat.schema import json_rule
from warmlm.inference.sampling.grammar import Grammars

# Real vocabularies have tokens that cross the boundaries of JSON's values.
PIECES = [bytes([byte]) for byte in range(256)]
PIECES += [b'{"', b' {"', b'":', b' ["', b'["', b' "', b'",', b'"]', b'"}', b'"]}', b"},", b"],", b"red", b"10"]
EOS = len(PIECES)
_CLOSES = [index for index, piece in enumerate(PIECES) if piece[:1] in b'"]},'] + [EOS]


class _Vocabulary:
    eos = special = frozenset([EOS])

    def bytes_of(self, token):
        return PIECES[token] if token < EOS else b""

    def encode_continuation(self, text):
        return list(text.encode())

    def special_within(self, markers):
        return frozenset()


@cache
def _grammars():
    return Grammars(_Vocabulary(), EOS + 1)


def constraint_for(schema=None, *, grammar=None, begun=""):
    grammar = grammar or f"start: {json_rule(schema)}"
    prompt = SimpleNamespace(grammar=grammar, begun=begun, reply_format=SimpleNamespace(markers=()))
    return _grammars().compile(Conversation((), schema=schema), prompt, "response_format")


def allows(constraint, value):
    """Says whether the whole value may be written. Bytes are taken as they are."""
    constraint = constraint.copy()
    for token in value if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False).encode():
        if not constraint.allowed([])[token]:
            return False
        constraint.accept(token)
    return bool(constraint.allowed([])[EOS])


def walk(constraint, seed, limit=3000):
    """Returns a reply's text, or None if it did not end. The longer it runs, the more it favours closing."""
    constraint = constraint.copy()
    chance = random.Random(seed)
    text = b""
    while len(text) < limit:
        mask = constraint.allowed([])
        assert not constraint.error, (constraint.error, text)
        closing = [token for token in _CLOSES if mask[token]]
        hurries = closing and chance.random() < 0.25 + len(text) / 400
        token = chance.choice(closing if hurries else np.flatnonzero(mask).tolist())
        if token == EOS:
            return text.decode()
        constraint.accept(token)
        text += PIECES[token]
    return None
