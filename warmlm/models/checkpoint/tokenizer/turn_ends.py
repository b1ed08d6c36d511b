"""Finds the token that ends a reply, which many checkpoints leave out of `eos_token_id`."""

from collections.abc import Collection

from warmlm.chat.messages import Conversation, Message
from warmlm.chat.templates.template import Template
from warmlm.chat.tokenizer import PretrainedTokenizer
from warmlm.errors import RequestError
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.kinds import Kind

# These end a reply in every model that has them as added tokens. The names are those that llama.cpp knows.
KNOWN_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",  # ChatML
    "<|ifm|im_end|>",  # K2 Horizon
    "<|eot_id|>",  # Llama 3
    "<|eom_id|>",
    "<|eot|>",  # Llama 4 and Muse
    "<eos>",  # Gemma
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",  # Gemma 4 writes it after its calls
    "<|call|>",  # gpt-oss
    "<|return|>",
    "<|calls|>",  # Solar Open
    "<|flush|>",
    "<|observation|>",  # GLM writes it after its calls
    "<｜end▁of▁sentence｜>",  # DeepSeek
    "[EOS]",  # Kimi
    "[EOT]",
    "[e~[",  # MiniMax
    "<end_of_utterance>",  # SmolVLM
    "<EOT>",  # Code Llama
    "_<EOT>",
    "▁<EOT>",
)
# A code model writes one of these after the middle that it fills in: padding, or the start of another file.
INFILL_ENDS = (
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|plamo:file_separator|>"),
)
# Each key is an end token too, unless the vocabulary also has one of the tokens listed for it.
_ENDS_UNLESS = {
    "<|end|>": ("<|channel|>", "<|return|>", "<|content|>", "<|flush|>"),  # there it closes one message of a reply
    "</s>": ("<eos>", "<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="'),  # there it is HTML
}

_QUESTION = Message("user", "<question>")
_FOLLOW_UP = Message("user", "<follow-up>")
_REPLY = Message("assistant", "<reply>", reasoning="<thought>")


def end_tokens(pretrained: PretrainedTokenizer, checkpoint: Checkpoint, template: Template) -> set[int]:
    """Return the tokens that end a reply: those that the files state, the well-known ones, and the template's."""
    added = pretrained.added
    ends = set(pretrained.eos_token_ids) | checkpoint.config.eos_token_ids
    ends.update(added[text] for text in KNOWN_ENDS if text in added)
    if checkpoint.kind is Kind.CHAT:
        ends.update(added[text] for text in INFILL_ENDS if text in added)
        ends.update(added[text] for text in _ENDS_UNLESS if text in added and _may_end(text, added))
    if "<|observation|>" in added and "<|user|>" in added:  # GLM closes a reply by opening the next turn
        ends.add(added["<|user|>"])
    closer = unstated_end(template, added, known=[text for text, token in added.items() if token in ends])
    if closer:
        ends.add(added[closer])
    if "<|end|>" in added and not _may_end("<|end|>", added):
        ends.discard(added["<|end|>"])  # some GGUF files state it as the end of a turn
    if not ends and pretrained.sep_token_id is not None:  # BERT has only that
        ends.add(pretrained.sep_token_id)
    return ends


def _may_end(text: str, added: Collection[str]) -> bool:
    return not any(other in added for other in _ENDS_UNLESS.get(text, ()))


def unstated_end(template: Template, added: Collection[str], known: Collection[str]) -> str | None:
    """Return the added token with which the template closes a reply, unless it closes it with a known end.

    A token that also closes a thought does not count.
    """
    between_turns = _text_between(template, (_QUESTION, _REPLY, _FOLLOW_UP), _REPLY.content, _FOLLOW_UP.content)
    if any(end in between_turns for end in known):
        return None
    candidates = [text for text in added if text.strip() and between_turns.lstrip().startswith(text)]
    closer = max(candidates, key=len, default=None)
    if closer is None or not _may_end(closer, added):
        return None
    within_reply = _text_between(template, (_QUESTION, _REPLY), str(_REPLY.reasoning), _REPLY.content)
    return None if closer in within_reply else closer


def _text_between(template: Template, messages: tuple[Message, ...], first: str, second: str) -> str:
    """Return what the template writes between two of the messages' texts, or nothing if it does not show both."""
    try:
        text = template.apply(Conversation(messages), generation_prompt=False)
    except RequestError:
        return ""
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else ""
