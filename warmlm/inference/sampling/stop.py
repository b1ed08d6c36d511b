"""Turns one choice's tokens into events, and decides where its reply ends."""

import codecs
import json
from collections import Counter, deque
from collections.abc import Iterable

from warmlm.chat.markers import MarkerScanner
from warmlm.chat.messages import ToolCall
from warmlm.chat.reply import Part, ReplyFormat, Thought
from warmlm.chat.splitters import splitter_for
from warmlm.chat.vocabulary import Vocabulary
from warmlm.inference.events import Call, Finish, FinishReason, Logprob, Reasoning, Sink, Text
from warmlm.inference.request import GenerateRequest

MAX_EQUAL_CALLS = 8  # in an unconstrained reply, where a repeat (of `roll_die`, say) may be meant


class StopDetector:
    """Looks for stop strings in the reply's content, as text, so one may start or end inside a token."""

    def __init__(
        self, vocabulary: Vocabulary, request: GenerateRequest, form: ReplyFormat, choice: int, sink: Sink
    ) -> None:
        self._vocabulary = vocabulary
        self._form = form
        self._choice = choice
        self._sink = sink
        stops = (*request.stop, *(() if form.json_content else form.stops))
        self._eos = frozenset() if request.ignore_eos else vocabulary.eos
        # Control tokens are left out of the text, except those that the splitter or a stop string needs.
        self._shown = vocabulary.special_within((*form.markers, *stops))
        # Holds a character's first bytes until the rest arrive, and drops bytes that never make one.
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self._splitter = splitter_for(form)
        self._stops = MarkerScanner(stops)
        self._calls: Counter[str] = Counter()  # how often the model has written each call
        self._taken = 0  # characters of content that the stop scanner has been given
        self._released = 0  # characters of content that have been sent
        self._logprobs: deque[tuple[int, Logprob]] = deque()  # each with the place of its token in the content
        self._latest = -1
        self.finish: Finish | None = None

    @property
    def thinking(self) -> bool:
        return self._splitter.thinking

    def feed(self, token: int, logprob: Logprob | None = None) -> None:
        """Take the reply's next token, and send the text that can no longer be part of a stop string."""
        if token in self._eos:
            self.end("stop")
            return
        self._latest = token
        shown = token in self._shown or self._splitter.in_call
        data = self._vocabulary.bytes_of(token) if shown else self._vocabulary.text_bytes_of(token)
        if logprob:
            self._logprobs.append((self._taken, logprob))
        self._route(self._splitter.feed(self._decoder.decode(data)))

    def end(self, reason: FinishReason) -> None:
        """End the reply, if it has not ended, and send what was held back."""
        if not self.finish:
            self._route(self._splitter.finish(cut_off=reason == "length"))
        if not self.finish:
            self._taken += 1  # so that tokens with no text of their own are reported too
            self._release(self._stops.flush(), self._taken)
            self._close(reason)

    def _route(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if isinstance(part, Thought):
                self._logprobs.clear()
                self._sink(Reasoning(self._choice, part.text))
            elif isinstance(part, ToolCall):
                self._send_call(part)
            elif self._calls and self._form.only_calls:
                self._close("stop")
            else:
                self._send_text(part)
            if self.finish:
                return

    def _send_call(self, call: ToolCall) -> None:
        """Send a call, or end a reply that has begun to repeat one."""
        serialised = json.dumps([call.name, call.arguments], sort_keys=True)
        if self._calls[serialised] == (1 if self._form.only_calls else MAX_EQUAL_CALLS):
            self._close("stop")
            return
        self._logprobs.clear()
        held = self._stops.flush()
        self._release(held, self._released + len(held))
        self._sink(Call(self._choice, self._calls.total(), call.name, call.arguments))
        self._calls[serialised] += 1
        if not self._form.parallel_calls:
            self._close("stop")

    def _send_text(self, part: str) -> None:
        self._taken += len(part)
        text, stop = self._stops.feed(part)
        self._release(text, self._released + len(text))
        if stop:
            # JSON that a stop string cuts short is not whole, and "stop" would promise that it is.
            self._close("length" if self._form.json_content else "stop", stop)

    def _release(self, text: str, up_to: int) -> None:
        self._released = up_to
        logprobs = []
        while self._logprobs and self._logprobs[0][0] < up_to:
            logprobs.append(self._logprobs.popleft()[1])
        if text or logprobs:
            self._sink(Text(self._choice, text, tuple(logprobs), self._latest))

    def _close(self, reason: FinishReason, stop: str | None = None) -> None:
        self.finish = Finish(self._choice, "tool_calls" if reason == "stop" and self._calls else reason, stop)
        self._sink(self.finish)
