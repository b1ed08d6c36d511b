"""What the fuzzer drives. Each target takes bytes, and raises only for a fault of ours."""

import json
import queue
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import cycle
from unittest import mock

from support.pictures import data_url, saved, sign, write_vision_model
from support.replies import FORMATS, form_for, split
from support.servers import user

from warmlm.api.anthropic import messages as anthropic
from warmlm.api.anthropic.threads import Threads
from warmlm.api.bridge import calls as bridge
from warmlm.api.bridge import stdio as lines
from warmlm.api.lazy_json import encode_json
from warmlm.api.openai import tokens
from warmlm.api.openai.chat import ChatExchange
from warmlm.api.openai.completions import CompletionExchange
from warmlm.api.openai.embeddings import EmbeddingExchange
from warmlm.api.openai.errors import error_body
from warmlm.api.openai.responses.exchange import ResponseExchange
from warmlm.api.openai.responses.store import ResponseStore
from warmlm.api.parse.fields import Fields
from warmlm.api.recall import CallMemory
from warmlm.chat.formats.writing import write_calls
from warmlm.chat.messages import ToolCall
from warmlm.errors import RequestError, StartupError
from warmlm.httpcore.json_body import dump_json, read_object
from warmlm.httpcore.limits import Limits
from warmlm.httpcore.messages import HttpError
from warmlm.httpcore.parser import Parser
from warmlm.inference.catalog import Catalog
from warmlm.inference.events import Failure, Usage
from warmlm.inference.request import GenerateRequest
from warmlm.settings import Settings

_SECONDS = 20
_PICTURE = data_url(saved(sign("red", "", (8, 8))))
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}, "s": {"enum": ["a"]}}, "required": ["n"]}
_FUNCTION = {"name": "f", "description": "d", "parameters": _SCHEMA, "strict": True}
_SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 1, "logit_bias": {"5": 1}, "stop": ["x"]}


def lines_of(*messages):
    return b"".join(json.dumps(message).encode() + b"\n" for message in messages)


class Target(ExitStack):
    structured = False  # whether its input is lines of JSON
    seeds = ()

    def __init__(self, folder):
        super().__init__()

    def load(self, folder, **options):
        model = str(write_vision_model(folder / "model"))
        host = Catalog(Settings(model=model, max_seq_len=512, cache_disk=0, cache_memory=2**24, threads=1, **options))
        self.callback(host.stop)
        host.start()
        host.loaded.result()
        return host


class Http(Target):
    seeds = (
        b"\x01POST /a?b HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n"
        b"Content-Length: 2\r\n\r\nabGET / HTTP/1.0\r\n\r\n",
        b"\x07POST http://a/%41 HTTP/1.1\r\nHost: [::1]:8\r\n"
        b"Transfer-Encoding: chunked\r\n\r\n1;a\r\nb\r\n0\r\nA: b\r\n\r\n",
    )

    def __call__(self, data):
        """Cut anywhere, the bytes give the same requests and the same error."""
        assert self._events(data[1:], len(data) + 1) == self._events(data[1:], sum(data[:1]) + 1)

    def _events(self, data, size):
        parser, events = Parser(Limits(request_line_bytes=200, header_bytes=400, header_count=8, body_bytes=300)), []
        try:
            for start in range(0, len(data), size):
                parser.feed(data[start : start + size])
                events += iter(parser.next_event, None)
        except HttpError as error:
            assert 400 <= error.status < 500 or error.status in (501, 505)
            events.append(str(error))
        return events


class Splitter(Target):
    seeds = tuple(
        bytes([index, 0, 3])
        + f"<think>a</think>b{write_calls(form, [ToolCall('c', 'f', {'n': 1, 's': 'a'})])}c".encode()
        for index, form in enumerate(FORMATS.values())
    )

    def __call__(self, data):
        """Cut anywhere, the text gives the same parts, and each call can be sent as JSON."""
        (kind, switches, size), text = data[:3].ljust(3, b"\0"), data[3:].decode(errors="ignore")
        begins_in = ("start", "thinking", "content", "start")[switches % 4]
        form = form_for(list(FORMATS)[kind % len(FORMATS)], begins_in=begins_in, json_content=bool(switches & 4))
        whole = split(form, text, cut_off=bool(switches & 8))
        assert whole == split(form, text, range(0, len(text), size + 1), cut_off=bool(switches & 8))
        dump_json([part.arguments for part in whole if isinstance(part, ToolCall)])


class Validators(Target):
    structured = True
    seeds = tuple(
        map(
            lines_of,
            [
                {
                    "route": "chat",
                    "messages": [
                        {"role": "system", "content": "a"},
                        user([{"type": "text", "text": "b"}, {"type": "image_url", "image_url": {"url": _PICTURE}}]),
                        {
                            "role": "assistant",
                            "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
                        },
                        {"role": "tool", "tool_call_id": "1", "content": "c"},
                    ],
                    "tools": [{"type": "function", "function": _FUNCTION}],
                    "tool_choice": "required",
                },
                {"route": "chat", "messages": [user("a")], "logprobs": True, "top_logprobs": 2, "n": 2, **_SAMPLING},
                {
                    "route": "chat",
                    "messages": [user("a"), {"role": "assistant", "content": "{"}],
                    "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
                    "chat_template_kwargs": {"enable_thinking": True},
                },
                {"route": "completions", "prompt": ["a", [1, 2]], "echo": True, "logprobs": 1, **_SAMPLING},
                {
                    "route": "responses",
                    "instructions": "a",
                    "input": [
                        user([{"type": "input_text", "text": "b"}]),
                        {"type": "reasoning", "summary": [{"text": "c"}]},
                        {"type": "function_call", "name": "f", "call_id": "1", "arguments": "{}"},
                        {"type": "function_call_output", "call_id": "1", "output": "d"},
                    ],
                    "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "g"}]}],
                    "text": {"format": {"type": "json_schema", "schema": _SCHEMA}},
                    "metadata": {"a": "b"},
                },
                {
                    "route": "messages",
                    "system": [{"type": "text", "text": "a"}],
                    "messages": [
                        user([{"type": "image", "source": {"type": "base64", "data": _PICTURE}}]),
                        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
                        user([{"type": "tool_result", "tool_use_id": "1", "content": "b"}]),
                    ],
                    "tools": [{"name": "f", "input_schema": _SCHEMA}],
                    "tool_choice": {"type": "tool", "name": "f"},
                    "thinking": {"type": "enabled", "budget_tokens": 1},
                },
                {"route": "count_tokens", "messages": [user("a")]},
                {"route": "embeddings", "input": ["a", "b"], "dimensions": 8, "encoding_format": "base64"},
                {"route": "tokenize", "prompt": "a"},
                {"route": "detokenize", "tokens": [1, 2]},
            ],
        )
    )

    def __init__(self, folder):
        super().__init__(folder)
        self.served = self.load(folder, embedding_model="sentence-transformers/all-MiniLM-L6-v2").main
        self.routes = {
            "chat": ChatExchange,
            "completions": CompletionExchange,
            "responses": partial(ResponseExchange, store=ResponseStore(), calls=CallMemory()),
            "messages": partial(anthropic.MessageExchange, calls=CallMemory(), threads=Threads()),
            "embeddings": EmbeddingExchange,
            "count_tokens": partial(anthropic.count_message_tokens, calls=CallMemory()),
            "tokenize": tokens.tokenize,
            "detokenize": tokens.detokenize,
        }

    def __call__(self, data):
        """What is accepted also runs, for a few tokens, and its reply can be written."""
        with suppress(HttpError):
            body = read_object(data, Limits())
            try:
                result = self.routes.get(str(body.get("route")), ChatExchange)(Fields(body), self.served)
                json.loads(encode_json(result if isinstance(result, dict) else self._run(result)))
            except RequestError as error:
                assert error.status < 500, error
                dump_json(error_body(error))

    def _run(self, exchange):
        if refusal := getattr(exchange, "refusal", None):
            return len(b"".join([*exchange.opening(), *exchange.translate(Failure(refusal))]))
        request = exchange.request
        if request.choices > 8:
            return None
        if isinstance(request, GenerateRequest):
            request = replace(request, max_tokens=request.reply_limit(2))
        arrived = queue.SimpleQueue()
        events = []
        self.served.submit(request, arrived.put)
        while not events or not isinstance(events[-1], Usage):
            events.append(arrived.get(timeout=_SECONDS))
            if isinstance(events[-1], Failure):
                raise events[-1].error
        if not getattr(exchange, "stream", False):
            return exchange.whole(events)
        return len(b"".join([*exchange.opening(), *(each for event in events for each in exchange.translate(event))]))


class BridgeReader(Target):
    """Its `load` finds nothing and it opens no disk cache, since those would reach outside the process."""

    structured = True
    seeds = (
        lines_of(
            {"id": 1, "method": "generate", "params": {"prompt": "a", "max_kv_size": 9, **_SAMPLING}},
            {"id": 2, "method": "cancel", "params": {"request_id": 1}},
        ),
        lines_of({"id": "a", "method": "generate", "params": {"prompt": "<image>", "image": [_PICTURE]}}),
        lines_of({"id": 3, "method": "apply_chat_template", "params": {"messages": [user([{"type": "image"}])]}}),
        lines_of({"method": "tokenize", "params": {"text": "a"}}, {"method": "detokenize", "params": {"tokens": [1]}}),
        lines_of({"id": 4, "method": "load", "params": {"model": "a", "vlm": "auto", "adapter_path": "~a/b"}}),
        lines_of({"id": 5, "method": "configure_cache", "params": {"cache_dir": "a", "max_entries": 1}}),
        lines_of({"id": 6, "method": "get_info"}, {"id": 7, "method": "health"}),
    )

    def __init__(self, folder):
        super().__init__(folder)
        self.host, self.sent, self.logged = self.load(folder), queue.SimpleQueue(), []
        writer = mock.NonCallableMock(send=lambda message: self.sent.put(json.loads(dump_json(message))))
        for name, stand_in in {
            "warmlm.api.bridge.calls.LineWriter": lambda on_broken: writer,
            "warmlm.api.bridge.session.Session.unload": lambda _: None,
            "warmlm.api.bridge.calls.log.exception": lambda _: self.logged.append(sys.exception()),
            "pathlib.Path.is_file": lambda _: False,
            "warmlm.models.hub.find_folder": self._find_nothing,
            "warmlm.inference.served.ServedModel.configure_disk": lambda *_: 0,
            "warmlm.api.bridge.stdio.MAX_LINE_BYTES": 2000,
        }.items():
            self.enter_context(mock.patch(name, stand_in))

    def _find_nothing(self, *_):
        raise StartupError("no model")

    def __call__(self, data):
        """Every call is answered, with no unforeseen error."""
        reader = bridge.Bridge(Settings(memory_limit=2**32))
        reader._session.catalog = self.host
        rest = bytearray(data)
        sizes = cycle((1, 70, 900))

        def read(*_):
            chunk, rest[:] = bytes(rest[: (size := next(sizes))]), rest[size:]
            return chunk

        with mock.patch.object(lines, "os", mock.NonCallableMock(read=read)):
            reader.read_calls()
        reader.run_calls()
        while reader._generations or not self.sent.empty():
            message = self.sent.get(timeout=_SECONDS)
            assert "the model failed" not in str(message.get("error"))
            if message.get("event") == "token":
                for generation in list(reader._generations.values()):
                    generation.cancel()
        if self.logged:
            raise self.logged.pop()


TARGETS = {"http": Http, "validators": Validators, "bridge": BridgeReader, "splitter": Splitter}
