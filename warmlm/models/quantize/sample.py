"""The calibration text: conversations of many kinds, which a language model wrote for this purpose."""

from importlib.resources import files

import mlx.core as mx

from warmlm.chat.messages import Conversation, Message
from warmlm.models.checkpoint.tokenizer import Tokenizer

_WINDOW = 256  # tokens that are run together, from an empty context


def sample_tokens(tokenizer: Tokenizer, most: int, context: int) -> mx.array:
    """Return at most `most` tokens as [window, token], in the model's own chat format."""
    tokens: list[int] = []
    for exchange in files(__package__).joinpath("sample.txt").read_text(encoding="utf-8").split("\n===\n"):
        question, answer = exchange.split("\n---\n")
        conversation = Conversation((Message("user", question), Message("assistant", answer)))
        text = tokenizer.template.apply(conversation, generation_prompt=False)
        if tokens and question in text:  # a template's own system prompt is needed only once
            text = text[text.index(question) :]
        tokens += tokenizer.vocabulary.encode(text)
    # Models that have a start token behave differently without it, so every window gets it.
    opening = tokenizer.vocabulary.encode("", add_special=True)[:1]
    length = min(_WINDOW, context) - len(opening)
    count = max(1, min(most, len(tokens)) // length)
    return mx.array([opening + tokens[index * length : (index + 1) * length] for index in range(count)])
