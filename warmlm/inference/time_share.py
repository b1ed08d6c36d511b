"""Shares one thread's time evenly between tasks that work in short steps."""

import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

_Task = TypeVar("_Task", bound=Hashable)


class TimeShare:
    """Always steps the task that has had the least time, as a fair CPU scheduler does."""

    def __init__(self) -> None:
        self._lead: dict[Hashable, float] = {}  # how many seconds each task is ahead of the one that ran last

    def step(self, tasks: Mapping[_Task, Callable[[], bool]]) -> bool:
        """Run one step of one task. A step returns False if its task had nothing to do; so does this, if none had."""
        lead: dict[Hashable, float] = {name: self._lead.get(name, 0.0) for name in tasks}
        for name in sorted(tasks, key=lead.__getitem__):
            started = time.perf_counter()
            if tasks[name]():
                # A task that was passed over as idle saves up no time for later.
                self._lead = {other: max(0.0, seconds - lead[name]) for other, seconds in lead.items()}
                self._lead[name] = time.perf_counter() - started
                return True
        self._lead = {}
        return False
