"""Answers POST /api/generate: one turn of a chat, raw text, or the middle between a prompt and a suffix."""

import json
from collections.abc import Iterable
from dataclasses import replace

from warmlm.api.ollama.chat import read_images
from warmlm.api.ollama.exchange import OllamaExchange, Output
from warmlm.api.ollama.options import read_format, read_think
from warmlm.api.parse.content import message_of
from warmlm.api.parse.conversation import chat_request
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.api.parse.infill import infill_prompt
from warmlm.api.parse.options import MAX_MESSAGES, read_request
from warmlm.chat.messages import IMAGE, Conversation, Image, Message
from warmlm.chat.prompts.prompt import Prompt
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import GenerateRequest
from warmlm.json_types import Json, JsonObject

_LONGEST_CONTEXT = 2  # times the model's context; a longer `context` loses its past reasoning


class GenerateExchange(OllamaExchange):
    """The reply's `context`, which the client may send back, is the turns so far as lines of JSON, tokenised.

    The prompt's own tokens would not do: a template has to render a chat whole, and a long one has to lose whole turns.
    """

    _context: list[int] | None = None

    def _read(self, fields: Fields, options: Fields, served: LoadedModel) -> GenerateRequest:
        if fields.get("template"):
            fields.refuse("template", "can't be set for one request; send raw text, or put it in the model's Modelfile")
        if fields.flag("raw") or fields.string("suffix"):
            return _text_request(fields, options, served)
        messages = _read_context(fields, served)
        system = fields.string("system")
        if system:
            messages = [Message("system", system), *(each for each in messages if each.role != "system")]
        parts = [*read_images(fields, ImageReader(served)), fields.string("prompt") or ""]
        conversation = Conversation(
            (*messages, message_of("user", parts)),
            read_think(fields, served),
            schema=read_format(fields),
            truncate=fields.flag("truncate", True),
        )
        request = chat_request(options, served, conversation, "format")
        self._context = _context_of(conversation, request.prompts[0], served)
        return request

    def _payload(self, output: Output) -> JsonObject:
        payload: dict[str, Json] = {"response": "".join(output.text)}
        if output.thinking:
            payload["thinking"] = "".join(output.thinking)
        return payload

    def _ending(self, output: Output) -> JsonObject:
        if self._context is None:
            return {}
        reply = Message("assistant", "".join(output.text), reasoning="".join(output.thinking))
        return {"context": self._context + _encoded([reply], self._arrival.served)}


def _context_of(conversation: Conversation, prompt: Prompt, served: LoadedModel) -> list[int]:
    """Encode the turns that fit in the prompt. Leaving out those that truncation dropped bounds the context."""
    system = [message for message in conversation.messages if message.role == "system"]
    turns = [message for message in conversation.messages if message.role != "system"]
    dropped = max(0, prompt.dropped_messages - len(served.prompter.examples))  # A model's examples are dropped first.
    kept = system + turns[dropped:]
    context = _encoded(kept, served)
    if len(context) <= _LONGEST_CONTEXT * served.prompter.maximum:
        return context
    # The prompt is far shorter than this, so the template is not showing past reasoning.
    return _encoded((replace(message, reasoning=None) for message in kept), served)


def _encoded(messages: Iterable[Message], served: LoadedModel) -> list[int]:
    tokens = []
    for message in messages:
        turn = [message.role, message.content.replace(IMAGE, ""), message.reasoning or ""]
        tokens += served.prompter.vocabulary.encode(json.dumps(turn, ensure_ascii=False) + "\n")
    return tokens


def _read_context(fields: Fields, served: LoadedModel) -> list[Message]:
    tokens = fields.token_ids("context", fields.get("context") or [], served.token_count)
    lines = b"".join(map(served.prompter.vocabulary.bytes_of, tokens)).splitlines()
    if len(lines) > MAX_MESSAGES:
        fields.refuse("context", f"may hold {MAX_MESSAGES} messages at most")
    messages = []
    for line in lines:
        try:
            turn = json.loads(line)
        except (ValueError, RecursionError):
            turn = None
        match turn:
            case ["system" | "user" | "assistant" as role, str(content), str(reasoning)]:
                messages.append(Message(role, content, reasoning=reasoning or None))
            case _:
                fields.refuse("context", f"is not one that warmlm gave for {served.name}; leave it out")
    return messages


def _text_request(fields: Fields, options: Fields, served: LoadedModel) -> GenerateRequest:
    """Reads a request that does not go through the chat template."""
    request = read_request(options, served)
    text = fields.string("prompt") or ""
    truncate = fields.flag("truncate", True)
    is_raw = fields.flag("raw")
    for name in ("system", "context", "think", "suffix") if is_raw else ("context", "think", "images"):
        if fields.get(name):
            fields.refuse(name, f"can't go with {'raw' if is_raw else 'suffix'}")
    if is_raw:
        images = [part for part in read_images(fields, ImageReader(served)) if isinstance(part, Image)]
        if fields.get("images") and not images:
            fields.refuse("images", f"can't be read: {served.info.why_no_images}")
        prompt = served.prompter.text(text, images, truncate=truncate)
    else:
        prompt = infill_prompt(served.prompter, text, fields.required_string("suffix"), truncate=truncate)
    schema = read_format(fields)
    if schema is not None:
        from warmlm.chat.schema import blaming, json_rule

        with blaming("the schema in format", "format"):
            prompt = replace(prompt, grammar=f"start: {json_rule(schema)}")
    constraint = served.grammars.compile(Conversation((), schema=schema), prompt, "format")
    return replace(request, prompts=(prompt,), constraint=constraint)
