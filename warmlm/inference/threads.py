"""Runs slow work, such as a download or reading a tokenizer, off the inference thread and the event loop."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")
_NAME = "warmlm-loading"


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

    threading.Thread(target=run, name=_NAME, daemon=True).start()
    return result


def join_threads(seconds: float) -> None:
    """Wait a moment for each thread to end. One that is inside MLX when the interpreter ends aborts the process."""
    for thread in threading.enumerate():
        if thread.name == _NAME and thread is not threading.current_thread():
            thread.join(seconds)
