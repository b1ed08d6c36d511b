"""What the Python API gives back: a whole reply, or a stream of its text."""

import inspect
import queue
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from warmlm.api.pipeline import reply as builder
from warmlm.errors import RequestError
from warmlm.inference.events import Event, Failure, Sink, Text, Usage
from warmlm.json_types import JsonObject
from warmlm.library import schemas
from warmlm.library.options import ToolLike
from warmlm.library.wording import rewording

if TYPE_CHECKING:
    import asyncio

    import typing_extensions

    from warmlm.api.openai.exchange import OpenAIExchange
    from warmlm.inference.job import Job

    Parsed = typing_extensions.TypeVar("Parsed", default=Any)  # so that a bare `Reply` is a complete type
else:
    Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Submitted:
    exchange: "OpenAIExchange"
    job: "Job[Any]"
    on_done: Callable[[builder.Reply], None]
    parse: Callable[[str], object] | None  # for a response_format that is a type


# Validates a request, renders its prompt and submits it, which may take a moment.
Prepare = Callable[[Sink], Submitted]


@dataclass(frozen=True, kw_only=True)
class Reply(Generic[Parsed]):
    text: str
    reasoning: str
    tool_calls: list[JsonObject]  # as OpenAI has them, so that they can go back into the messages
    logprobs: JsonObject | None
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    truncated: bool = False  # whether the prompt was cut to fit the context
    parsed: Parsed | None = None  # for a response_format that is a type, unless the model called a tool

    @property
    def message(self) -> JsonObject:
        """The reply as a message, to add to its conversation."""
        optional = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in optional.items() if value}

    def run_tools(self, tools: Iterable[ToolLike]) -> list[JsonObject]:
        """Call the functions that the model asked for, in order, and return their results as messages.

        A call that fits none of the functions gets an error as its result. A function's own exception is raised.
        """
        messages = []
        for call_id, call in self._bound_calls(tools):
            result = call()
            if inspect.iscoroutine(result):
                result.close()
                raise TypeError(f"{result.__name__} is async; use `await reply.arun_tools(tools)`")
            messages.append(_result_message(call_id, result))
        return messages

    async def arun_tools(self, tools: Iterable[ToolLike]) -> list[JsonObject]:
        """Do as `run_tools` does, and await the functions that are async."""
        messages = []
        for call_id, call in self._bound_calls(tools):
            result = call()
            messages.append(_result_message(call_id, await result if inspect.isawaitable(result) else result))
        return messages

    def _bound_calls(self, tools: Iterable[ToolLike]) -> Iterator[tuple[str, Callable[[], object]]]:
        functions = {schemas.name_of(tool): tool for tool in tools if callable(tool)}
        for call in self.tool_calls:
            name = call["function"]["name"]
            try:
                if name not in functions:
                    raise ValueError(f"there is no function {name}")
                bound = schemas.bind(functions[name], call["function"]["arguments"])
            except ValueError as error:
                bound = partial(str, f"Error: {error}")
            yield call["id"], bound


def _result_message(call_id: str, result: object) -> JsonObject:
    return {"role": "tool", "tool_call_id": call_id, "content": schemas.as_text(result)}


class _Generation:
    """A submitted request, and the reply so far."""

    def __init__(self, prepare: Prepare, sink: Sink) -> None:
        self._submitted = prepare(sink)
        self._exchange = self._submitted.exchange
        self._job = self._submitted.job
        self._reply = builder.Reply(choices=1)
        self._is_whole = False
        self.ended = False
        weakref.finalize(self, self._job.cancel).atexit = False

    def read(self, event: Event) -> str:
        """Add an event to the reply, and return its text."""
        self._reply.add(event)
        self._is_whole = isinstance(event, Usage)
        self.ended = self.ended or isinstance(event, Usage | Failure)
        if isinstance(event, Failure) and not self._job.cancelled:
            with rewording():
                raise event.error
        if self._is_whole:
            self._submitted.on_done(self._reply)
        return event.text if isinstance(event, Text) else ""

    def cancel(self) -> None:
        self.ended = True
        self._job.cancel()

    def reply(self) -> Reply:
        from warmlm.api.openai.chat import tool_call
        from warmlm.api.pipeline.lazy_json import LazyList

        if not self._is_whole:
            raise RequestError("the stream ended before the reply did")
        choice = self._reply.first
        usage = self._reply.usage
        prompt = self._exchange.request.prompts[0]
        logprobs = self._exchange.logprobs_of(choice)
        if logprobs:
            logprobs = {name: list(value) if isinstance(value, LazyList) else value for name, value in logprobs.items()}
        return Reply(
            text=self._exchange.text_of(choice),
            reasoning=choice.reasoning,
            tool_calls=list(map(tool_call, choice.calls)),
            logprobs=logprobs,
            finish_reason=str(choice.finish_reason),
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
            truncated=bool(prompt.dropped_messages or prompt.dropped_tokens),
            parsed=self._parsed(choice),
        )

    def _parsed(self, choice: builder.Choice) -> object:
        if not self._submitted.parse or choice.calls:
            return None
        if choice.finish_reason == "length":
            remedy = "raise max_tokens, or bound the type's strings and lists"
            message = f"the reply reached its limit before its JSON ended; {remedy}"
            raise RequestError(message, "max_tokens", code="incomplete_reply")
        try:
            return self._submitted.parse(self._exchange.text_of(choice))
        except ValueError as error:  # A validator may ask for more than a schema can.
            message = f"the reply does not fit response_format: {error}"
            raise RequestError(message, "response_format", code="invalid_reply") from error


class Stream(Iterator[str], Generic[Parsed]):
    """The pieces of a reply's text. Closing it, or dropping it before its end, cancels the work."""

    def __init__(self, prepare: Prepare) -> None:
        self._queue: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._generation = _Generation(prepare, self._queue.put)

    def __next__(self) -> str:
        while not self._generation.ended:
            try:
                event = self._queue.get()
            except BaseException:  # Ctrl-C
                self.close()
                raise
            text = self._generation.read(event)
            if text:
                return text
        raise StopIteration

    def reply(self) -> Reply[Parsed]:
        """Wait for the end, and return the whole reply."""
        for _ in self:
            pass
        return self._generation.reply()

    def close(self) -> None:
        self._generation.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(AsyncIterator[str], Generic[Parsed]):
    """A `Stream` for asyncio, which starts when it is first read. Cancelling the task that reads it cancels it too."""

    def __init__(self, prepare: Prepare) -> None:
        import asyncio  # It is slow to import, and a program that gets here has it loaded.

        self._prepare = prepare
        self._queue: asyncio.Queue[Event] = asyncio.Queue()
        self._generation: _Generation | None = None
        self._closed = False

    async def __anext__(self) -> str:
        try:
            generation = await self._started()
            while generation and not generation.ended:
                text = generation.read(await self._queue.get())
                if text:
                    return text
        except BaseException:
            self.close()
            raise
        raise StopAsyncIteration

    async def reply(self) -> Reply[Parsed]:
        """Wait for the end, and return the whole reply."""
        async for _ in self:
            pass
        if not self._generation:
            raise RequestError("the stream ended before the reply did")
        return self._generation.reply()

    def close(self) -> None:
        self._closed = True
        if self._generation:
            self._generation.cancel()

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _started(self) -> _Generation | None:
        import asyncio

        if self._generation or self._closed:
            return self._generation
        sink = _sink_into(self._queue, asyncio.get_running_loop())
        generation = await asyncio.to_thread(_Generation, self._prepare, sink)
        if self._closed:
            generation.cancel()
            return None
        self._generation = generation
        task = asyncio.current_task()
        if task:  # The task may be cancelled while it awaits something else, and still hold the stream.
            _cancel_with(task, weakref.ref(generation))
        return generation


def _sink_into(events: "asyncio.Queue[Event]", loop: "asyncio.AbstractEventLoop") -> Sink:
    def sink(event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(events.put_nowait, event)

    return sink


def _cancel_with(task: "asyncio.Task[object]", reference: weakref.ref[_Generation]) -> None:
    def on_done(_: object) -> None:
        generation = reference()
        if generation and task.cancelled():
            generation.cancel()

    task.add_done_callback(on_done)
