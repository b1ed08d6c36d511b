"""Prefills the start of a conversation's next turn while the server is idle.

The next prompt may diverge early from the cached one: many chat templates drop the reasoning of past turns, many
clients send only the last turns, and truncation drops the first ones. The user would then wait for all that follows to
be computed again.
"""

import logging
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from typing import Any

from warmlm.api.pipeline.exchange import Exchange, TextExchange
from warmlm.api.pipeline.reply import Choice, Reply
from warmlm.api.pipeline.windows import Windows
from warmlm.chat.messages import Conversation, Message, ToolCall
from warmlm.errors import RequestError
from warmlm.inference.job import Job
from warmlm.inference.loaded import LoadedModel

log = logging.getLogger("warmlm")

_MAX_WAITING = 8
_RECENT_MESSAGES = 16  # that show how long the next one may be
_MAX_COUNTED = 2**16  # characters of a message that are tokenised to learn its size


class NextTurns:
    """Renders next turns on a thread of its own. When it falls behind, the oldest are dropped."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "warmlm-next-turn")
        self._offered: deque[Future[None]] = deque()
        self._windows = Windows()
        # The unfinished prefills, each with the hash of the scope and the reply that it follows.
        self._prefills: weakref.WeakKeyDictionary[Job[Any], int] = weakref.WeakKeyDictionary()

    def offer(self, exchange: Exchange, reply: Reply, model: LoadedModel) -> None:
        """Prefill what follows a finished reply, if that is a chat. Any thread may call this."""
        if not isinstance(exchange, TextExchange) or not exchange.conversation or model.outside:
            return
        if exchange.conversation.continues or not (reply.first.text or reply.first.calls):
            return
        length = len(exchange.request.prompts[0].tokens) + reply.usage.completion_tokens
        turn = (exchange.conversation, reply.first, length, model, exchange.request.cache_salt)
        with suppress(RuntimeError):  # It is closed, or the interpreter is ending.
            self._offered.append(self._executor.submit(self._prefill_safely, *turn))
        if len(self._offered) > _MAX_WAITING:
            self._offered.popleft().cancel()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _prefill_safely(self, *turn: Any) -> None:
        try:
            self._prefill(*turn)
        except RequestError as error:
            log.debug("the next turn is not prefilled: %s", error)
        except Exception:  # No client waits for this work, so only the log can show its fault.
            log.exception("prefilling the next turn failed")

    def _prefill(self, conversation: Conversation, choice: Choice, length: int, model: LoadedModel, salt: str) -> None:
        """Queue the next prompts that would miss the cache. `length` is the turn's tokens, with those of its reply."""

        def count_tokens(text: str) -> int:
            counted = text[:_MAX_COUNTED]
            return len(model.prompter.vocabulary.encode(counted)) * len(text) // len(counted) if text else 0

        scope = (model.name, model.adapter, salt)
        reply = _as_sent_back(choice, conversation)
        self._cancel_outdated(scope, conversation)
        windows = self._windows.follow(scope, conversation.messages, reply, count_tokens)
        # Templates keep the reasoning of an agent's loop, so only a cut makes its next step miss the cache.
        guesses = [(dropped, 0) for dropped in windows if dropped or not reply.tool_calls]
        if conversation.truncate:
            asked = (
                each.content for each in conversation.messages[-_RECENT_MESSAGES:] if each.role in ("user", "tool")
            )
            long_message = max(2 * count_tokens(max(asked, key=len, default="")), model.prompter.maximum // 16)
            if length + long_message > model.prompter.truncated_maximum:
                guesses = [(windows[0], 0), (windows[0], long_message), *guesses]
        queued: list[list[int]] = []
        for dropped, next_tokens in dict.fromkeys(guesses):
            prompt = model.prompter.next_turn_prefix(conversation, reply, dropped, next_tokens)
            if prompt and prompt.tokens not in queued:
                queued.append(prompt.tokens)
                self._prefills[model.prefill_when_idle(prompt, salt)] = _place(scope, conversation.messages[-1], reply)

    def _cancel_outdated(self, scope: object, conversation: Conversation) -> None:
        """Cancel what is left of the prefills for a turn that has come."""
        recent = conversation.messages[-_RECENT_MESSAGES:]
        passed = {_place(scope, *pair) for pair in pairwise(recent)}
        for job, place in list(self._prefills.items()):
            if place in passed:
                job.cancel()


def _place(scope: object, message: Message, reply: Message) -> int:
    return hash((scope, message.content, reply.content.strip()))


def _as_sent_back(choice: Choice, conversation: Conversation) -> Message:
    """Return a reply as its client will send it. The earlier replies show whether that includes the reasoning."""
    replies = [message for message in conversation.messages if message.role == "assistant"]
    keeps_reasoning = not replies or any(reply.reasoning for reply in replies)
    reasoning = choice.reasoning if keeps_reasoning else None
    calls = tuple(ToolCall(call.id, call.name, call.arguments) for call in choice.calls)
    return Message("assistant", choice.text, reasoning=reasoning or None, tool_calls=calls)
