"""Prefills the start of a conversation's next turn while the server is idle.

Many chat templates drop the reasoning of past turns. The next prompt then diverges from the cached one where the last
turn began, and its user would wait for the whole of that turn to be computed again.
"""

import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from warmlm.api.pipeline.exchange import Exchange, TextExchange
from warmlm.api.pipeline.reply import Choice, Reply
from warmlm.chat.messages import Conversation, Message
from warmlm.errors import RequestError
from warmlm.inference.loaded import LoadedModel

log = logging.getLogger("warmlm")

_MAX_WAITING = 8


class NextTurns:
    """Renders next turns on a thread of its own. When it falls behind, the oldest are dropped."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "warmlm-next-turn")
        self._offered: deque[Future[None]] = deque()

    def offer(self, exchange: Exchange, reply: Reply, model: LoadedModel) -> None:
        """Prefill what follows a finished reply, if that is a chat in which the user speaks next."""
        if not isinstance(exchange, TextExchange) or not exchange.conversation or model.outside:
            return
        if reply.first.finish_reason == "tool_calls" or not reply.first.text:
            return
        salt = exchange.request.cache_salt
        self._offered.append(self._executor.submit(_prefill, exchange.conversation, reply.first, model, salt))
        if len(self._offered) > _MAX_WAITING:
            self._offered.popleft().cancel()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


def _prefill(conversation: Conversation, choice: Choice, model: LoadedModel, cache_salt: str) -> None:
    """Queue the prefill, if the template will rewrite the history. This renders prompts, so it takes a while."""
    reasoning = choice.reasoning if _client_keeps_reasoning(conversation) else None
    message = Message("assistant", choice.text, reasoning=reasoning or None)
    try:
        prompt = model.prompter.next_turn_prefix(conversation, message)
        if prompt:
            model.prefill_when_idle(prompt, cache_salt)
    except RequestError as error:
        log.debug("the next turn is not prefilled: %s", error)
    except Exception:  # No client waits for this work, so only the log can show its fault.
        log.exception("prefilling the next turn failed")


def _client_keeps_reasoning(conversation: Conversation) -> bool:
    """Guess from the earlier replies whether the client will send this one's reasoning back."""
    replies = [message for message in conversation.messages if message.role == "assistant"]
    return not replies or any(reply.reasoning for reply in replies)
