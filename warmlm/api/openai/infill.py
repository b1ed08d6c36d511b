"""Answers POST /infill, which is llama.cpp's route for filling in the middle of a file."""

import re
from collections.abc import Iterator
from dataclasses import replace

from warmlm.api.openai.exchange import error_body
from warmlm.api.parse.conversation import single
from warmlm.api.parse.field_table import refuse_unsupported
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.infill import infill_prompt
from warmlm.api.parse.options import read_request, read_token_cap, read_truncate, suggesting_truncation
from warmlm.api.pipeline.exchange import TextExchange, truncation_notice
from warmlm.api.pipeline.reply import Reply, Update
from warmlm.httpcore import sse
from warmlm.httpcore.json_body import dump_json
from warmlm.inference.events import Failure, Text, Usage
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import JsonObject

MAX_FILES = 1024
_MAX_INDENT = 4096


class InfillExchange(TextExchange):
    def __init__(self, fields: Fields, model: LoadedModel) -> None:
        refuse_unsupported("infill", fields)
        self.stream = fields.flag("stream")
        request = single(fields, read_request(fields, model))
        cap = read_token_cap(fields)
        self._indent = _IndentGuard(fields.integer("n_indent", 0, _MAX_INDENT) or 0)
        # Editors send the cursor's line as `prompt`, and the lines above it as `input_prefix`.
        prefix = fields.required_string("input_prefix") + (fields.string("prompt") or "")
        suffix = fields.required_string("input_suffix")
        files = [_read_file(file) for file in fields.objects("input_extra", MAX_FILES)]
        truncate = read_truncate(fields, model)
        with suggesting_truncation(truncate):
            prompt = infill_prompt(model.prompter, prefix, suffix, files, truncate=truncate)
        self.request = replace(request, prompts=(prompt,), max_tokens=cap)
        self._name = model.name

    def whole(self, reply: Reply) -> JsonObject:
        return self._ending(reply, self._indent.feed(reply.first.text))

    def frames(self, update: Update, reply: Reply) -> Iterator[bytes]:
        match update:
            case Text(text=text) if kept := self._indent.feed(text):
                yield _piece(kept)
            case Usage():
                yield sse.event(dump_json(self._ending(reply, "")))
            case Failure(error):
                yield sse.event(dump_json(error_body(error)))

    def heartbeat(self, reply: Reply) -> bytes:
        return _piece("")

    def _ending(self, reply: Reply, content: str) -> JsonObject:
        usage = reply.usage
        word = reply.first.stop if reply.first.stop in self.request.stop else None
        stop_type = "word" if word else "eos"
        if self._indent.has_ended or reply.first.finish_reason == "length":
            stop_type = "limit"
        return {
            "index": 0,
            "content": content,
            "stop": True,
            "stop_type": stop_type,
            "stopping_word": word if stop_type == "word" else "",
            "model": self._name,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "tokens_predicted": usage.completion_tokens,
            "truncated": bool(truncation_notice(self.request)),
            "timings": _timings(usage),
        }


class _IndentGuard:
    """Ends the text at the first line that is indented less than `n_indent`, where the cursor's block ends."""

    def __init__(self, least: int) -> None:
        self._shallow_line = re.compile(rf"\n[ \t]{{0,{least - 1}}}(?=[^ \t\r\n])") if least else None
        self._tail_length = least
        self._tail = ""  # the end of the text so far, in which a match may have begun
        self.has_ended = False

    def feed(self, text: str) -> str:
        """Return the part of the next piece of text that belongs to the reply."""
        if self._shallow_line is None:
            return text
        if self.has_ended:
            return ""
        seen = self._tail + text
        match = self._shallow_line.search(seen)
        if match:
            self.has_ended = True
            return seen[len(self._tail) : match.end()]
        self._tail = seen[-self._tail_length :]
        return text


def _read_file(file: Fields) -> tuple[str, str]:
    return file.string("filename") or "", file.required_string("text")


def _piece(text: str) -> bytes:
    return sse.event(dump_json({"index": 0, "content": text, "stop": False}))


def _timings(usage: Usage) -> JsonObject:
    prefilled = usage.prompt_tokens - usage.cached_tokens
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": prefilled,
        "prompt_ms": _milliseconds(prefilled, usage.prefill_tps),
        "prompt_per_second": usage.prefill_tps,
        "predicted_n": usage.completion_tokens,
        "predicted_ms": _milliseconds(usage.completion_tokens, usage.decode_tps),
        "predicted_per_second": usage.decode_tps,
    }


def _milliseconds(tokens: int, per_second: float) -> float:
    return round(1000 * tokens / per_second, 1) if per_second else 0.0
