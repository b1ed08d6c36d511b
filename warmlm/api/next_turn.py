"""Prefills the start of a conversation's next turn while the server is idle.

Many chat templates drop the reasoning of past turns. The next prompt then parts from the cached one where the last
turn began, and its user would wait for the whole of that turn to be computed again.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from warmlm.chat.messages import Conversation, Message
from warmlm.errors import RequestError
from warmlm.inference.events import Event, Finish, Reasoning, Text
from warmlm.inference.loaded import LoadedModel

log = logging.getLogger("warmlm")

_MAX_WAITING = 8


class IdleWorker:
    """A thread for work that no client waits for. When it falls behind, the oldest work is dropped."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "warmlm-next-turn")
        self._offered: deque[Future[None]] = deque()

    def offer(self, work: Callable[[], None]) -> None:
        self._offered.append(self._executor.submit(work))
        if len(self._offered) > _MAX_WAITING:
            self._offered.popleft().cancel()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


class NextTurn:
    """Follows the first choice of a reply, to learn how the conversation will be sent back."""

    def __init__(self, conversation: Conversation, served: LoadedModel, cache_salt: str) -> None:
        self._conversation = conversation
        self._served = served
        self._cache_salt = cache_salt
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self.is_users = False  # whether the reply ended the model's turn, so that the user speaks next

    def follow(self, events: Iterable[Event]) -> None:
        for event in events:
            match event:
                case Text(choice=0, text=text):
                    self._text.append(text)
                case Reasoning(choice=0, text=text):
                    self._reasoning.append(text)
                case Finish(choice=0, reason=reason):
                    self.is_users = reason != "tool_calls" and bool(self._text)

    def prefill(self) -> None:
        """Queue the prefill, if the template will rewrite the history. This renders prompts, so it takes a while."""
        reasoning = "".join(self._reasoning) if self._client_keeps_reasoning() else None
        reply = Message("assistant", "".join(self._text), reasoning=reasoning or None)
        try:
            prompt = self._served.prompter.next_turn_prefix(self._conversation, reply)
            if prompt:
                self._served.prefill_when_idle(prompt, self._cache_salt)
        except RequestError as error:
            log.debug("the next turn is not prefilled: %s", error)
        except Exception:  # Nobody waits for this work, so nobody else would see its fault.
            log.exception("prefilling the next turn failed")

    def _client_keeps_reasoning(self) -> bool:
        """Guess from the earlier replies whether the client will send this one's reasoning back."""
        replies = [message for message in self._conversation.messages if message.role == "assistant"]
        return not replies or any(reply.reasoning for reply in replies)
