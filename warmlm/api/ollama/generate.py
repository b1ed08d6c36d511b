"""Answers POST /api/generate: one turn of a chat, raw text, or the middle between a prompt and a suffix."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace

from warmlm.api.ollama.chat import read_images
from warmlm.api.ollama.exchange import OllamaExchange
from warmlm.api.ollama.options import read_format, read_think
from warmlm.api.parse.content import message_of
from warmlm.api.parse.conversation import chat_request
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.api.parse.infill import infill_prompt
from warmlm.api.parse.options import MAX_MESSAGES, read_request
from warmlm.api.pipeline.reply import CallPart, Choice
from warmlm.chat.messages import IMAGE, Conversation, Image, Message
from warmlm.chat.prompts.prompt import Prompt
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import GenerateRequest
from warmlm.json_types import JsonObject

_LONGEST_CONTEXT = 2  # times the model's context; a longer `context` loses its past reasoning


class GenerateExchange(OllamaExchange):
    """The reply's `context`, which the client may send back, is the turns so far as lines of JSON, tokenised.

    It can't be the prompt's own tokens, since a template renders a whole chat and truncation drops whole turns.
    """

    _context: list[int] | None = None

    def _read(self, fields: Fields, options: Fields, model: LoadedModel) -> GenerateRequest:
        if fields.get("template"):
            fields.refuse("template", "can't be set for one request; send raw text, or put it in the model's Modelfile")
        if fields.flag("raw") or fields.string("suffix"):
            return _text_request(fields, options, model)
        messages = _read_context(fields, model)
        system = fields.string("system")
        if system:
            messages = [Message("system", system), *(each for each in messages if each.role != "system")]
        parts = [*read_images(fields, ImageReader(model)), fields.string("prompt") or ""]
        conversation = Conversation(
            (*messages, message_of("user", parts)),
            read_think(fields, model),
            schema=read_format(fields),
            truncate=fields.flag("truncate", True),
        )
        request = chat_request(options, model, conversation, "format")
        self._context = _context_of(conversation, request.prompts[0], model)
        return request

    def _payload(self, text: str, thinking: str, calls: Sequence[CallPart]) -> JsonObject:
        return {"response": text, "thinking": thinking} if thinking else {"response": text}

    def _ending(self, choice: Choice) -> JsonObject:
        if self._context is None:
            return {}
        reply = Message("assistant", choice.text, reasoning=choice.reasoning)
        return {"context": self._context + _encoded([reply], self._arrival.model)}


def _context_of(conversation: Conversation, prompt: Prompt, model: LoadedModel) -> list[int]:
    """Encode the turns that fit in the prompt. Leaving out those that truncation dropped bounds the context."""
    system = [message for message in conversation.messages if message.role == "system"]
    turns = [message for message in conversation.messages if message.role != "system"]
    dropped = max(0, prompt.dropped_messages - len(model.prompter.examples))  # A model's examples are dropped first.
    kept = system + turns[dropped:]
    context = _encoded(kept, model)
    if len(context) <= _LONGEST_CONTEXT * model.prompter.maximum:
        return context
    # The prompt is far shorter than this, so the template is not showing past reasoning.
    return _encoded((replace(message, reasoning=None) for message in kept), model)


def _encoded(messages: Iterable[Message], model: LoadedModel) -> list[int]:
    tokens = []
    for message in messages:
        turn = [message.role, message.content.replace(IMAGE, ""), message.reasoning or ""]
        tokens += model.prompter.vocabulary.encode(json.dumps(turn, ensure_ascii=False) + "\n")
    return tokens


def _read_context(fields: Fields, model: LoadedModel) -> list[Message]:
    tokens = fields.token_ids("context", fields.get("context") or [], model.token_count)
    lines = b"".join(map(model.prompter.vocabulary.bytes_of, tokens)).splitlines()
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
                fields.refuse("context", f"is not one that warmlm gave for {model.name}; leave it out")
    return messages


def _text_request(fields: Fields, options: Fields, model: LoadedModel) -> GenerateRequest:
    """Read a request that does not go through the chat template."""
    request = read_request(options, model)
    text = fields.string("prompt") or ""
    truncate = fields.flag("truncate", True)
    is_raw = fields.flag("raw")
    for name in ("system", "context", "think", "suffix") if is_raw else ("context", "think", "images"):
        if fields.get(name):
            fields.refuse(name, f"can't go with {'raw' if is_raw else 'suffix'}")
    if is_raw:
        images = [part for part in read_images(fields, ImageReader(model)) if isinstance(part, Image)]
        if fields.get("images") and not images:
            fields.refuse("images", f"can't be read: {model.info.why_no_images}")
        prompt = model.prompter.text(text, images, truncate=truncate)
    else:
        prompt = infill_prompt(model.prompter, text, fields.required_string("suffix"), truncate=truncate)
    schema = read_format(fields)
    if schema is not None:
        from warmlm.chat.schema import blaming, json_rule

        with blaming("the schema in format", "format"):
            prompt = replace(prompt, grammar=f"start: {json_rule(schema)}")
    constraint = model.grammars.compile(Conversation((), schema=schema), prompt, "format")
    return replace(request, prompts=(prompt,), constraint=constraint)
