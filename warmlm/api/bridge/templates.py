"""Implements the bridge's `apply_chat_template`, which takes the arguments of transformers' method of that name."""

from warmlm.api.openai.chat_input import read_conversation
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.chat.messages import Image
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import JsonObject

# Every other parameter is a variable for the template.
_ARGUMENTS = ("messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize")
# These shape only the tokens, so they change nothing unless `tokenize` is true.
_TOKEN_ARGUMENTS = ("truncation", "max_length", "return_dict", "return_tensors")
_UNSUPPORTED_TOKEN_ARGUMENTS = ("padding", "return_assistant_tokens_mask", "tokenizer_kwargs")


def apply_chat_template(params: Fields, model: LoadedModel) -> JsonObject:
    continues = params.flag("continue_final_message")
    opens_reply = params.flag("add_generation_prompt", not continues)
    if continues and opens_reply:
        params.refuse("continue_final_message", "can't be true together with add_generation_prompt")
    own = (*_ARGUMENTS, *_TOKEN_ARGUMENTS, *_UNSUPPORTED_TOKEN_ARGUMENTS)
    body = {
        "messages": params.get("messages"),
        "tools": params.get("tools"),
        "continue_final_message": continues,
        "chat_template_kwargs": {name: value for name, value in params.values.items() if name not in own},
    }
    conversation = read_conversation(Fields(body), _ImageMarks(model))
    template = model.prompter.template
    source = params.string("chat_template")
    if source is not None:
        template = template.with_source(source)
    text = template.apply(conversation, generation_prompt=opens_reply)
    if not params.flag("tokenize"):
        return {"text": text}
    return {"text": text, "tokens": _tokenize(params, model, text)}


def _tokenize(params: Fields, model: LoadedModel, text: str) -> list[int]:
    for name in _UNSUPPORTED_TOKEN_ARGUMENTS:
        if params.get(name):
            params.refuse(name, "is not supported; leave it out")
    tokens = model.prompter.vocabulary.encode(text)
    if not params.flag("truncation"):
        return tokens
    return tokens[: params.integer("max_length", 1) or model.prompter.maximum + 1]


class _ImageMarks(ImageReader):
    """Reads no image, since a template needs only to know where each goes. The images come with `generate`."""

    def read_part(self, part: Fields) -> Image:
        return Image(data=b"", low_detail=False, digest=b"", tokens=(), placeholder=0)
