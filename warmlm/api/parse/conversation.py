"""Reads the output format and the reasoning options, and turns a conversation into a request for the model."""

from collections.abc import Sequence
from dataclasses import replace

from warmlm.api.parse.content import read_text
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import read_request, suggesting_truncation
from warmlm.chat.messages import SYSTEM_ROLES, Conversation, Message, join_parts
from warmlm.errors import ContextOverflow, RequestError
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import GenerateRequest
from warmlm.json_types import JsonObject

_CHARACTERS_PER_TOKEN = 8  # more than most text has
# Local models have no control for verbosity, so they are asked in words.
_VERBOSITY = {"low": "Keep your answers short.", "medium": "", "high": "Give thorough, detailed answers."}


def read_schema(output_format: Fields) -> JsonObject | None:
    """Read the JSON schema of an output format. It is enforced whether or not the format says `strict`."""
    kind = output_format.one_of("type", ("text", "json_object", "json_schema"), "text")
    if kind == "text":
        return None
    holder = output_format.object("json_schema") if "json_schema" in output_format else output_format
    if kind == "json_object" and "schema" not in holder:
        return {"type": "object"}
    if holder.get("schema") is True:
        return {}
    return holder.object("schema", required=True).values


def read_variables(fields: Fields, effort: str | None, thinking: bool | None = None) -> JsonObject:
    """Return the chat template's variables, given the dialect's own effort and switch for thinking."""
    if "enable_thinking" in fields:
        thinking = fields.flag("enable_thinking")
    variables: JsonObject = {}
    if effort is not None:
        variables["reasoning_effort"] = effort
        variables["enable_thinking"] = effort != "none"
    if thinking is not None:
        variables["enable_thinking"] = thinking
    return variables | dict(fields.object("chat_template_kwargs").values)


def with_verbosity(messages: Sequence[Message], holder: Fields) -> tuple[Message, ...]:
    """Add what the `verbosity` in `holder` asks for to the system prompt."""
    instruction = _VERBOSITY[holder.one_of("verbosity", _VERBOSITY, "medium")]
    if not instruction:
        return tuple(messages)
    first = messages[0]
    if first.role in ("system", "developer"):
        return (replace(first, content=join_parts([first.content, instruction])), *messages[1:])
    return (Message("system", instruction), *messages)


def chat_request(
    fields: Fields, model: LoadedModel, conversation: Conversation, schema_param: str, stop_name: str = "stop"
) -> GenerateRequest:
    """Render a conversation and compile its grammar. `schema_param` names the output format in errors."""
    from warmlm.chat.schema import blaming

    request = read_request(fields, model, stop_name)  # first, since these checks are quick and the rest is not
    if _asks_about_unread_image(conversation):
        remedy = "remove the image, or ask a model with vision"
        raise RequestError(f"the last message has an image, but {model.info.why_no_images}; {remedy}", "messages")
    with suggesting_truncation(conversation.truncate), blaming(f"the schema in {schema_param}", schema_param):
        prompt = model.prompter.chat(conversation)
    constraint = model.grammars.compile(conversation, prompt, schema_param)
    return replace(request, prompts=(prompt,), constraint=constraint)


def read_prediction(fields: Fields, model: LoadedModel) -> tuple[int, ...]:
    """Read OpenAI's predicted output. No reply is longer than the context, so no more of it is tokenised."""
    if "prediction" not in fields:
        return ()
    prediction = fields.object("prediction")
    prediction.one_of("type", ("content",), "content")
    text = read_text(prediction, "content")[: _CHARACTERS_PER_TOKEN * model.prompter.maximum]
    return tuple(token for token in model.prompter.vocabulary.encode_continuation(text) if token < model.token_count)


def _asks_about_unread_image(conversation: Conversation) -> bool:
    """Tell whether the user's last message has an image that the model can't see. The answer would be made up.

    Many agents send a tool's image as a user message, right after the result. They can't remove it, so it is allowed.
    """
    answered = conversation.messages[:-1] if conversation.continues else conversation.messages
    turns = [message for message in answered if message.role not in SYSTEM_ROLES]
    if not turns or turns[-1].role != "user":
        return False
    follows_result = len(turns) > 1 and turns[-2].role == "tool"
    return turns[-1].has_unread_image and not follows_result


def single(fields: Fields, request: GenerateRequest) -> GenerateRequest:
    """Refuse a request for several choices, on a route whose reply has only one."""
    if request.n > 1:
        fields.refuse("n", "must be 1 here, since a reply in this dialect has one choice")
    return request


def count_tokens(model: LoadedModel, conversation: Conversation) -> int:
    """Count a conversation's tokens, even if they don't fit: agents count them to learn whether they fit."""
    try:
        return len(model.prompter.chat(conversation).tokens)
    except ContextOverflow as overflow:
        return overflow.tokens
