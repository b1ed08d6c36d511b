"""Reads the bridge's calls, and runs them in order."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from warmlm.api.bridge.generation import CallId, Generation
from warmlm.api.bridge.session import Session, health
from warmlm.api.bridge.stdio import LineWriter, read_messages
from warmlm.api.parse.fields import Fields
from warmlm.errors import RequestError, StartupError, one_line
from warmlm.json_types import JsonObject
from warmlm.jsonl import LineError, Message
from warmlm.settings import Settings

log = logging.getLogger(__name__)

MAX_WAITING_CALLS = 1024
_EXIT_SECONDS = 10  # for flushing, once the parent has gone


class Bridge:
    """Calls start in order, so a `generate` may follow its `load` at once. `health` and `cancel` don't queue."""

    def __init__(self, settings: Settings) -> None:
        self._waiting: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._generations: dict[CallId, Generation] = {}
        self._session = Session(settings, before_unload=self._interrupt_generations)
        self._writer = LineWriter(on_broken=self._stop)

    def run(self) -> None:
        """Serve calls until stdin ends or the parent dies."""
        threading.Thread(target=self._watch_parent, args=(os.getppid(),), name="warmlm-parent", daemon=True).start()
        self._writer.send({"id": "__init__", "result": {"ready": True, "pid": os.getpid()}})
        threading.Thread(target=self.read_calls, name="warmlm-stdin", daemon=True).start()
        try:
            self.run_calls()
        finally:
            self._session.unload()
            self._writer.close(_EXIT_SECONDS)

    def read_calls(self) -> None:
        """Queue the calls on stdin, and then the signal to stop."""
        try:
            for message in read_messages():
                self._accept(message)
        finally:
            self._stop()

    def run_calls(self) -> None:
        """Run the queued calls until the signal to stop."""
        while call := self._waiting.get():
            call()

    def _stop(self) -> None:
        self._waiting.put(None)

    def _watch_parent(self, parent: int) -> None:
        """Exit when the parent dies. Stdin may never end, if another process has inherited the parent's pipe."""
        while os.getppid() == parent:
            time.sleep(1)
        self._stop()
        time.sleep(_EXIT_SECONDS)
        os._exit(0)

    def _accept(self, message: Message | LineError) -> None:
        if isinstance(message, LineError):
            self._writer.send({"error": {"message": f"Invalid JSON: {message}"}})
        elif not isinstance(message.get("id"), CallId):
            self._writer.send({"error": {"message": "Invalid JSON: id must be a string or an integer"}})
        else:
            self._guarded(message.get("id"), partial(self._dispatch, Fields(message)))

    def _dispatch(self, call: Fields) -> None:
        call_id = call.get("id")
        method = call.required_string("method")
        params = Fields(call.object("params").values)  # Errors then name a parameter without "params."
        if method == "cancel":
            self._cancel(params)
        elif method == "health":
            self._answer(call_id, health)
        elif method != "generate" and method not in self._session.methods:
            raise RequestError(f"Unknown method: {method}")
        elif self._waiting.qsize() >= MAX_WAITING_CALLS:
            raise RequestError(f"{MAX_WAITING_CALLS} calls are waiting already")
        elif method == "generate":
            self._queue_generation(call_id, params)
        else:
            self._queue(call_id, partial(self._answer, call_id, partial(self._session.methods[method], params)))

    def _queue_generation(self, call_id: CallId, params: Fields) -> None:
        if call_id in self._generations:
            raise RequestError("a generation with this id is still running")
        generation = Generation(call_id, self._writer.send, on_end=partial(self._generations.pop, call_id))
        self._generations[call_id] = generation
        self._queue(call_id, partial(generation.start, params, self._session))

    def _cancel(self, params: Fields) -> None:
        target = params.get("request_id")
        generation = self._generations.get(target) if isinstance(target, CallId) else None
        if generation:
            generation.cancel()

    def _interrupt_generations(self) -> None:
        for generation in list(self._generations.values()):
            generation.interrupt_if_running()

    def _queue(self, call_id: CallId, work: Callable[[], None]) -> None:
        self._waiting.put(partial(self._guarded, call_id, work))

    def _answer(self, call_id: CallId, compute: Callable[[], JsonObject]) -> None:
        self._writer.send({"id": call_id, "result": compute()})

    def _guarded(self, call_id: CallId, work: Callable[[], None]) -> None:
        """Do some of a call's work, and answer the call with an error if that fails."""
        try:
            work()
        except Exception as error:
            if not isinstance(error, RequestError | StartupError):
                log.exception("a call failed")
            self._writer.send({"id": call_id, "error": {"message": one_line(error)}})
