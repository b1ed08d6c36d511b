"""What the fuzzer drives. Each target takes bytes, and raises only for a fault of ours."""

import io
import json
import queue
import socket
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from unittest import mock

import numpy as np
from fuzz.seeds import BRIDGE_CALLS, REQUESTS, lines_of
from support.ggufs import write_gguf
from support.go_templates import AGENT, ONE_TURN, TURNS
from support.pictures import write_vision_model
from support.replies import FORMATS, TOOL, form_for, split

from warmlm.api.anthropic.messages import MessageExchange, count_message_tokens
from warmlm.api.bridge import Bridge, stdio
from warmlm.api.openai import tokens
from warmlm.api.openai.chat import ChatExchange
from warmlm.api.openai.completions import CompletionExchange
from warmlm.api.openai.embeddings import EmbeddingExchange
from warmlm.api.openai.exchange import error_body
from warmlm.api.openai.infill import InfillExchange
from warmlm.api.openai.rerank import RerankExchange
from warmlm.api.openai.responses.exchange import ResponseExchange
from warmlm.api.parse.fields import Fields
from warmlm.api.pipeline.lazy_json import encode_json
from warmlm.api.pipeline.recall import RecordStore
from warmlm.api.pipeline.reply import Reply
from warmlm.cache import files
from warmlm.cache.identity import Identity
from warmlm.chat.formats.reasoning import REASONING_FORMATS
from warmlm.chat.formats.writing import write_calls
from warmlm.chat.messages import Message, ToolCall
from warmlm.chat.templates.convention import Convention
from warmlm.chat.templates.go import GoRenderer
from warmlm.chat.templates.limits import TemplateLimit
from warmlm.errors import RequestError, StartupError
from warmlm.httpcore.json_body import dump_json, read_object
from warmlm.httpcore.limits import Limits
from warmlm.httpcore.messages import HttpError
from warmlm.httpcore.parser import Parser
from warmlm.inference.catalog import Catalog
from warmlm.inference.distributed import handshake
from warmlm.inference.distributed.link import Link, LinkError
from warmlm.inference.events import Failure, Usage
from warmlm.inference.request import EmbedRequest, GenerateRequest, ScoreRequest
from warmlm.models.checkpoint.gguf.header import BadHeader, parse_header
from warmlm.origin import Origin
from warmlm.settings import Settings

_SECONDS = 20
_CALLS = [ToolCall("a", "f", {"n": 1, "s": " a\n"}), ToolCall("b", "f", {"o": {"k": [None, 1.5]}})]


class Target(ExitStack):
    structured = False  # whether its input is lines of JSON
    seeds = ()

    def __init__(self, folder):
        super().__init__()

    def load(self, folder, **options):
        model = str(write_vision_model(folder / "model", "idefics3"))
        settings = Settings(model=model, max_seq_len=2048, cache_disk=0, cache_memory=2**24, threads=1, **options)
        catalog = Catalog(settings)
        self.callback(catalog.stop)
        catalog.start()
        catalog.ready.result()
        return catalog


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
        parser = Parser(Limits(request_line_bytes=200, header_bytes=400, header_count=8, body_bytes=300))
        events = []
        try:
            for start in range(0, len(data), size):
                parser.feed(data[start : start + size])
                events += iter(parser.next_event, None)
        except HttpError as error:
            assert 400 <= error.status < 500 or error.status in (501, 505)
            events.append(str(error))
        return events


class ToolFormats(Target):
    """Its first four bytes pick the tool-call format, the reasoning format, some switches and the size of a piece."""

    seeds = tuple(
        bytes([index, 0, 0, 3]) + f"<think>a</think>b{write_calls(form, _CALLS)}c".encode()
        for index, form in enumerate(FORMATS.values())
    )

    def __call__(self, data):
        """Cut anywhere, the text gives the same parts, and each call can be sent as JSON."""
        calls, reasoning, switches, size = data[:4].ljust(4, b"\0")
        text = data[4:].decode(errors="ignore")
        options = {"begins_in": ("start", "thinking", "content", "start")[switches % 4]}
        options["json_content"] = bool(switches & 4)
        if reasoning:
            plain = [form for form in REASONING_FORMATS if not form.channels]
            options["reasoning"] = plain[reasoning % len(plain)]
        form = form_for(list(FORMATS)[calls % len(FORMATS)], **options)
        cut_off = bool(switches & 8)
        whole = split(form, text, cut_off=cut_off)
        assert whole == split(form, text, range(0, len(text), size + 1), cut_off=cut_off)
        dump_json([part.arguments for part in whole if isinstance(part, ToolCall)])


class GoTemplate(Target):
    seeds = tuple(source.encode() for source in (AGENT, ONE_TURN, TURNS, '{{ printf "%*s" 2 (index "a" 0 | print) }}'))

    def __init__(self, folder):
        super().__init__(folder)
        self.enter_context(mock.patch.multiple("warmlm.chat.templates.limits", MAX_STEPS=5000, MAX_LENGTH=2**16))

    def __call__(self, data):
        """A template renders, is stopped by a limit, or is refused with a line."""
        messages = [Message("user", "é"), Message("assistant", "a", tool_calls=tuple(_CALLS)), Message("tool", "b")]
        try:
            convention = Convention(GoRenderer(data.decode(errors="replace")))
            convention.apply(messages, [TOOL], {}, generation_prompt=False)
        except TemplateLimit:
            pass
        except ValueError as error:
            assert str(error).startswith("line "), error


class Validators(Target):
    structured = True
    seeds = tuple(map(lines_of, REQUESTS))

    def __init__(self, folder):
        super().__init__(folder)
        self.catalog = self.load(
            folder,
            embedding_model="sentence-transformers/all-MiniLM-L6-v2",
            rerank_model="cross-encoder/ms-marco-MiniLM-L6-v2",
        )
        store = RecordStore(2**20)
        self.routes = {
            "chat": ChatExchange,
            "completions": CompletionExchange,
            "infill": InfillExchange,
            "responses": partial(ResponseExchange, store=store),
            "messages": partial(MessageExchange, store=store),
            "count_tokens": partial(count_message_tokens, store=store),
            "embeddings": EmbeddingExchange,
            "rerank": RerankExchange,
            "tokenize": tokens.tokenize,
            "detokenize": tokens.detokenize,
        }

    def __call__(self, data):
        """What is accepted also runs, for a few tokens, and its reply can be written."""
        with suppress(HttpError):
            body = read_object(data, Limits())
            route = str(body.get("route"))
            asks = {"embeddings": EmbedRequest, "rerank": ScoreRequest}.get(route, GenerateRequest)
            served = self.catalog.find(None, asks).model
            try:
                result = self.routes.get(route, ChatExchange)(Fields(body), served)
                json.loads(encode_json(result if isinstance(result, dict) else self._run(result, served)))
            except RequestError as error:
                assert error.status < 500, error
                dump_json(error_body(error))

    def _run(self, exchange, served):
        if getattr(exchange, "refusal", None):
            return self._stream(exchange, [Failure(exchange.refusal)])
        request = exchange.request
        if request.choices > 8:
            return None
        if isinstance(request, GenerateRequest):
            request = replace(request, max_tokens=request.reply_limit(2))
        arrived = queue.SimpleQueue()
        served.submit(request, arrived.put)
        events = []
        while not events or not isinstance(events[-1], Usage):
            events.append(arrived.get(timeout=_SECONDS))
            if isinstance(events[-1], Failure):
                raise events[-1].error
        if getattr(exchange, "stream", False):
            return self._stream(exchange, events)
        reply = Reply(request.choices)
        reply.add_all(events)
        return exchange.whole(reply)

    def _stream(self, exchange, events):
        reply = Reply(exchange.request.choices, streamed=True)
        frames = list(exchange.opening())
        for event in events:
            frames += [frame for update in reply.add(event) for frame in exchange.frames(update, reply)]
        return b"".join(frames).decode()


class BridgeReader(Target):
    """Its `load` finds nothing and it opens no disk cache, since those would reach outside the process."""

    structured = True
    seeds = BRIDGE_CALLS

    def __init__(self, folder):
        super().__init__(folder)
        self.catalog = self.load(folder)
        self.sent = queue.SimpleQueue()
        self.logged = []
        writer = mock.NonCallableMock(send=lambda message: self.sent.put(json.loads(dump_json(message))))
        stand_ins = {
            "warmlm.api.bridge.calls.LineWriter": lambda on_broken: writer,
            "warmlm.api.bridge.calls.log.exception": lambda _: self.logged.append(sys.exception()),
            "warmlm.api.bridge.session.Session.unload": lambda _: None,
            "warmlm.api.bridge.stdio.MAX_LINE_BYTES": 2000,
            "warmlm.models.store.resolver.open_model": mock.Mock(side_effect=StartupError("no model")),
            "warmlm.inference.handle.ModelHandle.use_disk": lambda *_: 0,
            "pathlib.Path.is_file": lambda _: False,
        }
        for name, stand_in in stand_ins.items():
            self.enter_context(mock.patch(name, stand_in))

    def __call__(self, data):
        """Every call is answered, with no unforeseen error."""
        bridge = Bridge(Settings(memory_limit=2**32))
        bridge._session.catalog = self.catalog
        stdin = io.BytesIO(data)
        sizes = cycle((1, 70, 900))
        with mock.patch.object(stdio, "os", mock.NonCallableMock(read=lambda *_: stdin.read(next(sizes)))):
            bridge.read_calls()
        bridge.run_calls()
        while bridge._generations or not self.sent.empty():
            message = self.sent.get(timeout=_SECONDS)
            assert "the model failed" not in str(message.get("error"))
            if message.get("event") == "token":
                for generation in list(bridge._generations.values()):
                    generation.cancel()
        if self.logged:
            raise self.logged.pop()


class CacheFile(Target):
    def __init__(self, folder):
        super().__init__(folder)
        self.path = folder / "segment.safetensors"
        identity = Identity(Origin("model", "checkpoint", "files"), "stock", "1")
        self.header = files.Header(identity, "prefix", start=8, tokens=[1, 2], width=4, since=2)
        self.rows = np.arange(8, dtype=np.uint8).reshape(2, 4)
        files.write(self.path, self.header, self.rows)
        self.seeds = (self.path.read_bytes(),)

    def __call__(self, data):
        """A file is refused, or gives the rows that were written."""
        self.path.write_bytes(data)
        with suppress(files.BadFile):
            assert np.array_equal(files.read(self.path, self.header), self.rows)


class GgufHeader(Target):
    def __init__(self, folder):
        super().__init__(folder)
        path = folder / "seed.gguf"
        tensors = {name: np.zeros((2, 32), np.float32) for name in ("a.weight", "b.weight")}
        write_gguf(path, "llama", {"block_count": 1, "rope.freq_base": 1.5}, tensors, {"words": ["a", "b"]})
        self.seeds = (path.read_bytes(),)

    def __call__(self, data):
        """A header is refused, or all of its tensors lie inside the file."""
        with suppress(BadHeader):
            assert all(tensor.offset + tensor.nbytes <= len(data) for tensor in parse_header(data, Path()).tensors)


class Handshake(Target):
    """Its input is all that the other end of a pair of sockets says."""

    structured = True
    seeds = (
        lines_of({"challenge": "a", "proof": "b", "versions": "c"}),
        lines_of({"challenge": "a", "keyed": True}, {"proof": "b"}),
        lines_of({"challenge": "a", "keyed": True}, {"error": "b"}),
    )

    def __call__(self, data):
        """A peer that does not know the key is refused by the root and by the worker."""
        for greet in (handshake.greet_root, handshake.greet_worker):
            ours, theirs = socket.socketpair()
            # The peer seems to be on another machine, so it can't do without the key.
            with ours, theirs, mock.patch.object(socket.socket, "getpeername", lambda _: ("192.0.2.1", 1)):
                theirs.sendall(data)
                theirs.shutdown(socket.SHUT_WR)
                with suppress(LinkError):
                    greet(Link(ours), "key")
                    raise AssertionError("the peer was accepted")


TARGETS = {
    "http": Http,
    "validators": Validators,
    "bridge": BridgeReader,
    "tool-formats": ToolFormats,
    "go-template": GoTemplate,
    "cache-file": CacheFile,
    "gguf": GgufHeader,
    "handshake": Handshake,
}
