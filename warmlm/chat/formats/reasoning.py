"""Lists the reasoning formats. No other file knows their markers."""

from collections.abc import Container

from warmlm.chat.formats import calls
from warmlm.chat.formats.description import Channels, ReasoningFormat

THINK = ReasoningFormat("<think>", "</think>")
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    ignored=("<|call|>", "<|return|>"),
    hint="<|channel|>",
    channels=Channels(answer="<|channel|>final<|message|>", next_message="<|start|>assistant", calls=calls.HARMONY),
    efforts=("low", "medium", "high"),
)
MUSE = ReasoningFormat(
    " to=self<|message|>",
    "<|eom|>",
    ignored=("<|eot|>",),
    hint="to=self",
    channels=Channels(
        answer=" to=user<|message|>", next_message="<|start|>assistant", calls=calls.MUSE, call_body=calls.ATEM
    ),
)

REASONING_FORMATS = (
    HARMONY,
    MUSE,
    # Kimi K3
    ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        ignored=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        answer_starts=("<|open|>response<|sep|>",),
        hint="<|open|>",
    ),
    # Gemma 4
    ReasoningFormat("<|channel>thought", "<channel|>", ignored=("<|channel>", "<channel|>"), anywhere=True),
    # Command R7B and Command A
    ReasoningFormat(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        ignored=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
        answer_starts=("<|START_RESPONSE|>", "<|START_TEXT|>"),
        anywhere=True,
    ),
    # Inkling
    ReasoningFormat(
        "<|message_model|><|content_thinking|>",
        "<|end_message|>",
        ignored=("<|message_model|><|content_text|>", "<|end_message|>"),
        anywhere=True,
        hint="<|content_thinking|>",
    ),
    # Solar Open
    ReasoningFormat(
        "<|think|>", "<|end|>", ignored=("<|begin|>assistant", "<|content|>", "<|end|>"), hint="assistant<|think|>"
    ),
    # Apriel
    ReasoningFormat("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", ignored=("[END FINAL RESPONSE]",)),
    ReasoningFormat("<mm:think>", "</mm:think>"),  # MiniMax M3
    ReasoningFormat("<seed:think>", "</seed:think>"),  # Seed-OSS
    ReasoningFormat("<longcat_think>", "</longcat_think>"),
    ReasoningFormat("<think:opensource>", "</think:opensource>"),  # Hunyuan 3
    ReasoningFormat("<ifm|think>", "</ifm|think>", hint="ifm|think"),  # K2 Horizon has a tag for each effort.
    ReasoningFormat("<ifm|think_fast>", "</ifm|think_fast>", hint="ifm|think_fast"),
    ReasoningFormat("<ifm|think_faster>", "</ifm|think_faster>", hint="ifm|think_faster"),
    ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    THINK,
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
)


def reasoning_formats(template_text: str, added_tokens: Container[str]) -> list[ReasoningFormat]:
    """Returns the formats that a model may use, the likeliest first.

    The template decides. The vocabulary is searched only if the template has no reasoning markers.
    """
    in_template = [each for each in REASONING_FORMATS if (each.hint or each.end) in template_text]
    return in_template or [each for each in REASONING_FORMATS if not each.hint and each.end in added_tokens]
