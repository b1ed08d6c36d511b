"""The inference thread. It owns every model and every lazy array in the process."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

import mlx.core as mx

from warmlm.errors import RequestError
from warmlm.kernels.backend import own_stream
from warmlm.threads import join

_T = TypeVar("_T")

STUCK_SECONDS = 120.0  # a step is sized to take about one


class InferenceLoop:
    """Calls `turn` again and again, and between turns runs what other threads have asked for with `call`.

    `turn` does a little work and returns how many seconds the loop may sleep: 0 to go on, or None until it is woken.
    `finish` is the last thing that runs on the thread.
    """

    def __init__(self, turn: Callable[[], float | None], finish: Callable[[], None]) -> None:
        self._turn = turn
        self._finish = finish
        self._woken = threading.Event()
        self._stopping = False
        self._step_began: float | None = None
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._calls: deque[Callable[[bool], None]] = deque()
        self.ended: Future[None] = Future()  # with an exception, if the loop died
        # A daemon, since nothing can interrupt a step that is stuck.
        self._thread = threading.Thread(target=self._run, name="warmlm-inference", daemon=True)

    @property
    def forked(self) -> bool:
        """Whether this is a child of the process that the thread runs in. Threads don't survive a fork."""
        return os.getpid() != self._process

    def refuse_if_forked(self) -> None:
        if self.forked:
            message = "the model was opened before this process forked; start processes with the spawn method"
            raise RequestError(message, status=503)

    @property
    def stuck_seconds(self) -> float:
        """How long the present step has run, if that is far too long, and otherwise 0."""
        began = self._step_began
        seconds = 0.0 if began is None else time.monotonic() - began
        return seconds if seconds > STUCK_SECONDS else 0.0

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self._step_began = time.monotonic()
        try:
            yield
        finally:
            self._step_began = None

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, timeout: float) -> None:
        """Ask the thread to end, and wait that long for it."""
        self._stopping = True
        self.wake()
        join(self._thread, timeout)

    def call(self, function: Callable[[], _T]) -> Future[_T]:
        """Run `function` on the inference thread, between two steps."""
        result: Future[_T] = Future()

        def run(alive: bool) -> None:
            try:
                if not alive:
                    raise RequestError("the model is not running", status=503)
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

        with self._lock:
            if self.ended.done():
                run(False)
            else:
                self._calls.append(run)
        self.wake()
        return result

    def run_calls(self) -> None:
        """Run what other threads have asked for. A turn that takes long calls this itself."""
        while self._calls:
            self._calls.popleft()(True)

    def sleep(self, seconds: float | None) -> None:
        if seconds != 0:
            self._woken.wait(seconds)
        self._woken.clear()

    def _run(self) -> None:
        failure: BaseException | None = None
        try:
            self._serve()
        except BaseException as error:
            failure = error
        with self._lock:
            while self._calls:
                self._calls.popleft()(False)
            if failure:
                self.ended.set_exception(failure)
            else:
                self.ended.set_result(None)

    def _serve(self) -> None:
        with own_stream(mx.default_device()):
            try:
                while not self._stopping:
                    self.run_calls()
                    self.sleep(self._turn())
            finally:
                self._finish()
