"""Pairs tool results with their calls. Most templates show no ids, so the model can pair them only by their order."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from warmlm.chat.messages import Message, ToolCall

_NO_RESULT = "[no result]"


def in_order_of_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Puts the results that follow a turn in the order of its calls, each with its call's id and name."""
    earlier_ids: set[str] = set()
    position = 0
    while position < len(messages):
        turn = messages[position]
        position += 1
        if not turn.tool_calls:
            yield turn
            continue
        start = position
        while position < len(messages) and messages[position].role != "assistant":
            position += 1
        following = messages[start:position]
        yield from _exchange(turn, [message for message in following if message.role == "tool"], earlier_ids)
        yield from (message for message in following if message.role != "tool")
        earlier_ids.update(call.id for call in turn.tool_calls if call.id)


def _exchange(turn: Message, results: list[Message], earlier_ids: set[str]) -> Iterator[Message]:
    """Yields a turn and its results, paired by id, or else by name, or else by place. Those left over come last."""
    calls = turn.tool_calls
    answers: dict[int, Message] = {}  # by the index of the call
    unpaired = _pair(calls, results, answers, lambda call: call.id, lambda result: result.tool_call_id or None)
    late = [result for result in unpaired if result.tool_call_id in earlier_ids]
    unpaired = [result for result in unpaired if result.tool_call_id not in earlier_ids]
    unpaired = _pair(calls, unpaired, answers, lambda call: call.name, lambda result: result.name)
    unpaired = _pair(calls, unpaired, answers, lambda call: "", lambda result: "")

    # Some clients give every call the same id, or none.
    if len({call.id for call in calls}) < len(calls):
        calls = tuple(replace(call, id=f"{call.id}_{index}") for index, call in enumerate(calls))
    yield replace(turn, tool_calls=calls)
    for index, call in enumerate(calls[: max(answers, default=-1) + 1]):
        yield replace(answers.get(index, Message("tool", _NO_RESULT)), name=call.name, tool_call_id=call.id)
    yield from (*unpaired, *late)


def _pair(
    calls: Sequence[ToolCall],
    results: list[Message],
    answers: dict[int, Message],
    key_of_call: Callable[[ToolCall], str],
    key_of_result: Callable[[Message], str | None],
) -> list[Message]:
    """Gives each result to the first unanswered call with the same key. Returns the results that are left."""
    waiting: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        if index not in answers:
            waiting[key_of_call(call)].append(index)
    left = []
    for result in results:
        key = key_of_result(result)
        if waiting[key]:
            answers[waiting[key].popleft()] = result
        else:
            left.append(result)
    return left
