"""The engine for masked-diffusion models. Replies take turns, since a pass has rows enough without batching."""

import logging
from collections import deque
from collections.abc import Callable

from warmlm.chat.prompts.prompter import Prompter
from warmlm.errors import RequestError
from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.engines.diffusion.model import MaskedModel
from warmlm.inference.engines.diffusion.reply import Reply
from warmlm.inference.job import Job
from warmlm.inference.request import GenerateRequest

log = logging.getLogger("warmlm")


def refuse_what_needs_order(request: GenerateRequest) -> None:
    reason = "a masked-diffusion model does not write from left to right"
    request.refuse(reason, "constraint", "score_prompt", "thinking_budget", "repetition_context_size")


class DiffusionEngine(Engine):
    def __init__(
        self, model: MaskedModel, prompter: Prompter, mask: int, context: EngineContext[GenerateRequest]
    ) -> None:
        self._model = model
        self._prompter = prompter
        self._mask = mask
        self._context = context
        self._running: deque[Reply] = deque()
        self._waiting: deque[Reply] = deque()  # for memory

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    def stats(self) -> dict[str, int]:
        reserved = self._context.memory.reserved
        return {"running": len(self._running), "paused": len(self._waiting), "kv_reserved": reserved}

    def step(self) -> bool:
        self._drop(lambda job: job.cancelled or job.ended)
        self._admit()
        self._start_waiting()
        if not self._running:
            return False
        reply = self._running[0]
        try:
            next(reply.slices)
            self._running.rotate(-1)
        except StopIteration:
            self._running.popleft()
            reply.job.finish_choice()
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("a step failed")
            reply.job.fail(error)
        return True

    def close(self) -> None:
        self._drop(lambda job: True)

    def _admit(self) -> None:
        while len(self._running) + len(self._waiting) < self._context.settings.parallel:
            admitted = self._context.queue.next_choice()
            if not admitted:
                return
            self._waiting.append(Reply(self._model, self._prompter, self._mask, *admitted))

    def _start_waiting(self) -> None:
        memory = self._context.memory
        memory.reserved = sum(reply.nbytes for reply in self._running)
        while self._waiting:
            if self._context.reserve(memory.reserved + self._waiting[0].nbytes, alone=not self._running):
                self._running.append(self._waiting.popleft())
                self._context.fit_caches()
                continue
            try:
                self._context.refuse_if_hopeless()
                return
            except RequestError as error:
                self._waiting.popleft().job.fail(error)

    def _drop(self, unwanted: Callable[[Job[GenerateRequest]], bool]) -> None:
        self._context.queue.drop_abandoned()
        for replies in (self._running, self._waiting):
            for reply in [reply for reply in replies if unwanted(reply.job)]:
                replies.remove(reply)
                reply.job.abandon()
