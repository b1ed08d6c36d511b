"""Notices a client that sends only the end of its history, and predicts the window that it will send next.

A client's rule is not known, so several are weighed: it may count messages, turns, tokens or characters, and may cut
anywhere or only before a question. Each rule votes for the cut that it would make, by how well it explains the past
cuts. Only hashes and sizes of messages are kept.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import prod
from typing import NamedTuple

from warmlm.chat.messages import SYSTEM_ROLES, Conversation, Message

MAX_WINDOWS = 2  # that are predicted for one turn
_MAX_TURNS = 256  # that are remembered, of all conversations
_MAX_MESSAGES = 2**15  # in those turns together
_RECENT = 8  # the cuts and the questions that a prediction looks back on
_MAX_MISSES = 4  # wrong predictions in a row, after which none is acted on until one is right
_LEAST_SHARE = 0.1  # of the votes, for a window to be predicted
_LIMITS_TRIED = 16  # for each rule
_UNEXPLAINED = 0.05  # a rule's weight is multiplied by this for each cut that it does not explain
_MARKUP_TOKENS = 4  # what a client usually counts for a message, beside its text
_CHARACTERS_PER_TOKEN = 4


class _Entry(NamedTuple):
    """A message, without its text."""

    digest: int
    role: str
    characters: int
    tokens: int | None = None  # counted only once its client has cut, since most never do


def _tokens(entry: _Entry) -> int:
    return _MARKUP_TOKENS + (entry.characters // _CHARACTERS_PER_TOKEN if entry.tokens is None else entry.tokens)


class _Rule(NamedTuple):
    """The client keeps the most messages whose sizes stay within a limit."""

    size: Callable[[_Entry], int]
    whole_turns: bool  # whether a window always begins with a question
    weight: float  # before any cut has been seen

    def windows(self, history: Sequence[_Entry], pinned: int) -> dict[int, int]:
        """Return the size of each window that could be sent, by where it starts. The longest is first."""
        before = [0, *accumulate(map(self.size, history))]
        return {
            start: before[pinned] + before[-1] - before[start]
            for start in range(pinned, len(history))
            if start == pinned or not self.whole_turns or history[start].role == "user"
        }

    def limits_for(self, history: Sequence[_Entry], dropped: range) -> range:
        """Return the limits under which the rule makes this cut."""
        windows = self.windows(history, dropped.start)
        if dropped.stop not in windows:
            return range(0)
        return range(windows[dropped.stop], min(size for start, size in windows.items() if start < dropped.stop))


_RULES = (
    _Rule(lambda entry: entry.role == "user", whole_turns=True, weight=4),
    *(_Rule(lambda entry: 1, whole_turns, weight=4) for whole_turns in (True, False)),
    *(_Rule(_tokens, whole_turns, weight=1) for whole_turns in (True, False)),
    *(_Rule(lambda entry: entry.characters, whole_turns, weight=1) for whole_turns in (True, False)),
)


@dataclass(frozen=True)
class _Turn:
    """A request and its reply, with what is known of their client."""

    history: tuple[_Entry, ...]  # the reply is last
    pinned: int = 0  # the first messages, which the client never drops
    cuts: tuple[dict[_Rule, range], ...] = ()  # for each recent cut, the limits under which each rule explains it
    longest: dict[_Rule, int] = field(default_factory=dict)  # the largest request since just before the last cut
    predicted: tuple[range, ...] = ()
    misses: int = 0


class Windows:
    """Follows the conversations of one server. One thread at a time may use it."""

    def __init__(self) -> None:
        self._turns: OrderedDict[int, _Turn] = OrderedDict()  # by the hash of a scope, a last message and its reply

    def follow(
        self, scope: Hashable, messages: Sequence[Message], reply: Message, count_tokens: Callable[[str], int]
    ) -> list[range]:
        """Note a turn, and return which of its messages the next may drop, the likeliest guess first.

        An empty range means that none is dropped. Only turns with the same `scope` can be one conversation.
        """
        if len(messages) >= _MAX_MESSAGES // 8:
            return [range(0)]
        sent = list(map(_entry, messages))
        turn = self._continued(scope, sent)
        history = [*turn.history, _entry(reply)]
        if turn.cuts:
            for index, message in enumerate((*messages, reply)):
                if history[index].tokens is None:
                    history[index] = history[index]._replace(tokens=count_tokens(_text(message)))
        turn = replace(turn, history=tuple(history))
        if turn.cuts:
            turn = replace(turn, predicted=_predict(turn, results=len(reply.tool_calls)))
        self._remember(_key(scope, history, len(history) - 1), turn)
        return list(turn.predicted) if turn.cuts and turn.misses < _MAX_MISSES else [range(0)]

    def _continued(self, scope: Hashable, sent: list[_Entry]) -> _Turn:
        """Return a request as a turn that has no reply yet, with what the turn before it shows of the client."""
        for place in reversed(range(1, len(sent))):
            previous = self._turns.get(_key(scope, sent, place))
            dropped = _dropped(previous.history, sent[: place + 1]) if previous else None
            if previous and dropped is not None:
                return _after(previous, dropped, sent[place + 1 :])
        return _Turn(tuple(sent))

    def _remember(self, key: int, turn: _Turn) -> None:
        self._turns[key] = turn
        self._turns.move_to_end(key)
        messages = sum(len(each.history) for each in self._turns.values())
        while len(self._turns) > _MAX_TURNS or messages > _MAX_MESSAGES:
            _, oldest = self._turns.popitem(last=False)
            messages -= len(oldest.history)


def _text(message: Message) -> str:
    return message.content + "".join(str(call.arguments) for call in message.tool_calls)


def _entry(message: Message) -> _Entry:
    """The digest covers only what clients send back unchanged."""
    content = message.content
    if message.role in SYSTEM_ROLES:
        from warmlm.chat.prompts.history import stable  # its libraries would delay the opening of the port

        content = "".join(each.content for each in stable(Conversation((message,))).messages)
    names = tuple(call.name for call in message.tool_calls)
    return _Entry(hash((message.role, content.strip(), names)), message.role, len(_text(message)))


def _key(scope: Hashable, history: Sequence[_Entry], reply: int) -> int:
    return hash((scope, history[reply - 1].digest, history[reply].digest))


def _dropped(before: Sequence[_Entry], after: Sequence[_Entry]) -> range | None:
    """Return the run of messages whose removal turns one history into the other, or None if it was edited."""
    count = len(before) - len(after)
    if count < 0:
        return None
    start = len(after)
    while start and after[start - 1].digest == before[start - 1 + count].digest:
        start -= 1
    starts_alike = all(one.digest == other.digest for one, other in zip(before[:start], after, strict=False))
    return range(start, start + count) if starts_alike else None


def _after(previous: _Turn, dropped: range, added: Sequence[_Entry]) -> _Turn:
    whole = (*previous.history, *added)
    sent = (*whole[: dropped.start], *whole[dropped.stop :])
    if not dropped and not previous.cuts:
        return _Turn(sent)
    misses = previous.misses + 1 if previous.cuts and dropped not in previous.predicted else 0
    if not dropped:
        longest = {rule: max(previous.longest[rule], sum(map(rule.size, sent))) for rule in _RULES}
        return _Turn(sent, previous.pinned, previous.cuts, longest, misses=misses)
    cut = {rule: rule.limits_for(whole, dropped) for rule in _RULES}
    longest = {rule: sum(map(rule.size, previous.history[:-1])) for rule in _RULES}
    return _Turn(sent, dropped.start, (*previous.cuts, cut)[-_RECENT:], longest, misses=misses)


def _predict(turn: _Turn, results: int) -> tuple[range, ...]:
    """Vote on the next cut. What the client adds next is `results` tool results, or else one question."""
    role = "tool" if results else "user"
    # The next message's size is not known, so each recent one stands in for it.
    stand_ins = [entry for entry in turn.history if entry.role == role][-_RECENT:] or [_Entry(0, role, 0)]
    votes: defaultdict[range, float] = defaultdict(float)
    for rule in _RULES:
        limits = _weighted_limits(rule, turn.cuts)
        for stand_in in stand_ins:
            windows = rule.windows((*turn.history, *[stand_in] * max(results, 1)), turn.pinned)
            for limit, weight in limits.items():
                # Some clients let the history grow well past the limit, and then cut much at once.
                must_cut = windows[turn.pinned] > turn.longest[rule]
                fitting = (start for start, size in windows.items() if size <= limit or not must_cut)
                start = min(next(fitting, max(windows)), len(turn.history))
                votes[range(turn.pinned, start)] += weight
    likeliest = sorted(votes, key=votes.__getitem__, reverse=True)[:MAX_WINDOWS]
    return (likeliest[0], *(each for each in likeliest[1:] if votes[each] >= _LEAST_SHARE * sum(votes.values())))


def _weighted_limits(rule: _Rule, cuts: Sequence[dict[_Rule, range]]) -> dict[int, float]:
    """Sample the limits that explain the last cut, and weigh each by the earlier cuts that it explains too."""
    possible = cuts[-1][rule]
    if not possible:
        return {}
    sampled = Counter(possible[(2 * step + 1) * len(possible) // (2 * _LIMITS_TRIED)] for step in range(_LIMITS_TRIED))
    return {
        limit: rule.weight * count * prod(1 if limit in cut[rule] else _UNEXPLAINED for cut in cuts)
        for limit, count in sampled.items()
    }
