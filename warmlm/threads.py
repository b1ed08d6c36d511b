"""Runs slow work, such as a download or reading a tokenizer, off the inference thread and the event loop."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")
_lock = threading.Lock()
_threads: list[threading.Thread] = []


def shared_future() -> Future[_T]:
    """Return a future that one waiter can't cancel for the others."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()
    return future


def run_in_thread(work: Callable[[], _T]) -> Future[_T]:
    """Start `work` on a thread of its own. The thread is a daemon, since nothing can interrupt a download."""
    result: Future[_T] = shared_future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="warmlm-loading", daemon=True)
    thread.start()
    _track(thread)
    return result


def note_ending() -> None:
    """Have `join_threads` wait for the calling thread, which is about to end."""
    _track(threading.current_thread())


def _track(thread: threading.Thread) -> None:
    with _lock:
        _threads[:] = [*filter(_is_running, _threads), thread]


def join_threads(seconds: float) -> None:
    """Wait for the threads of `run_in_thread` and `note_ending` to end, for this long in all."""
    deadline = time.monotonic() + seconds
    for thread in list(_threads):
        if thread is not threading.current_thread():
            join(thread, deadline - time.monotonic())


def join(thread: threading.Thread, seconds: float) -> None:
    """Wait for a thread that has used MLX to end.

    MLX's thread-local destructors run after `Thread.join` has returned, and take the GIL. If the interpreter is ending
    by then, the process aborts.
    """
    deadline = time.monotonic() + seconds
    thread.join(max(0, seconds))
    while _is_running(thread) and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_running(thread: threading.Thread) -> bool:
    return thread.is_alive() or os.path.exists(f"/proc/self/task/{thread.native_id}")
