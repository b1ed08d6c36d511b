"""Carries one request's events from the inference thread to the event loop, within a bound on their memory."""

import asyncio
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from warmlm.errors import RequestError
from warmlm.inference.events import Event, Failure, Logprob, PromptScores, Text, Usage

# Roughly what Python takes for an event, and for a `Logprob` without its alternatives.
_EVENT_BYTES = 250
_LOGPROB_BYTES = 300
_ALTERNATIVE = struct.Struct("<id")


class Inbox:
    """Queues the events that the client has yet to get. Adding one never blocks the inference thread."""

    def __init__(self, max_bytes: int, *, streams: bool) -> None:
        """Without `streams`, the reader is woken only by the last event."""
        self._loop = asyncio.get_running_loop()
        self._max_bytes = max_bytes
        self._streams = streams
        self._events: deque[Event] = deque()
        self._arrived = asyncio.Event()
        self._ended = False
        # Each counter has one thread that writes it, so they need no lock.
        self._bytes_put = 0
        self._bytes_taken = 0

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def put(self, event: Event) -> None:
        """Add an event, from any thread. Events that follow a `Usage` or a `Failure` are dropped."""
        if self._ended:
            return
        self._bytes_put += _size_of(event)
        if self._bytes_put - self._bytes_taken > self._max_bytes:
            event = Failure(self._too_large())
        is_last = isinstance(event, Usage | Failure)
        self._events.append(_packed(event))
        if is_last:
            self._ended = True
        if is_last or self._streams:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._arrived.set)

    async def wait(self, seconds: float | None = None) -> Event | None:
        """Wait until there is an event to take, and return it without taking it. Return None after `seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (self._events and (self._streams or self._ended)):
                    self._arrived.clear()
                    await self._arrived.wait()
            return self._events[0]
        return None

    def take(self, limit: int | None = None) -> list[Event]:
        """Remove and return up to `limit` of the events that have arrived, stopping at a `Usage` or `Failure`."""
        events: list[Event] = []
        while self._events and len(events) != limit:
            event = self._events.popleft()
            events.append(event)
            if isinstance(event, Usage | Failure):
                break
            if self._streams:
                self._bytes_taken += _size_of(event)
        return events

    def _too_large(self) -> RequestError:
        message = (
            f"the reply outgrew the limit of {self._max_bytes} bytes that wait for one client; "
            "ask for fewer choices, tokens or top_logprobs, or stream it and read it as it comes"
        )
        return RequestError(message, status=413, code="reply_too_large")


class _PackedAlternatives:
    """A token's likeliest alternatives, in a ninth of the memory that tuples take."""

    __slots__ = ("_data",)

    def __init__(self, pairs: Sequence[tuple[int, float]]) -> None:
        self._data = b"".join(_ALTERNATIVE.pack(*pair) for pair in pairs)

    def __len__(self) -> int:
        return len(self._data) // _ALTERNATIVE.size

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return _ALTERNATIVE.iter_unpack(self._data)


def _packed(event: Event) -> Event:
    if not isinstance(event, Text | PromptScores) or not event.logprobs:
        return event
    logprobs = []
    for logprob in event.logprobs:
        top = cast(tuple[tuple[int, float], ...], _PackedAlternatives(logprob.top))
        logprobs.append(Logprob(logprob.token, logprob.value, top))
    return replace(event, logprobs=tuple(logprobs))


def _size_of(event: Event) -> int:
    if not isinstance(event, Text | PromptScores):
        return _EVENT_BYTES
    alternatives = sum(len(logprob.top) for logprob in event.logprobs)
    return _EVENT_BYTES + len(event.logprobs) * _LOGPROB_BYTES + alternatives * _ALTERNATIVE.size
