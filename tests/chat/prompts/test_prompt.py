import logging
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.replies import split
from support.templates import CHATML, SPECIAL, TEMPLATES, conversation, prompter_with, rendered
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from warmlm.chat.messages import Message, Tool, ToolCall
from warmlm.chat.prompts.prompter import Prompter
from warmlm.chat.templates.template import Template
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import RequestError
from warmlm.models.checkpoint.tokenizer.convert import from_backend

# It shows reasoning only after the last question.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and (loop.last or KEEPS) %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")


@cache
def native():
    return prompter_with(TEMPLATES["hermes"], SPECIAL)


@settings(max_examples=30)
@given(
    st.lists(
        st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "<", "a", "é"]), min_size=1, max_size=6
    ).map("".join)
)
def test_a_control_token_in_anyones_text_stays_text(text):
    vocabulary = native().vocabulary

    def prompt(text):
        call = Message("assistant", text, tool_calls=(ToolCall("1", "f", {text: [text]}),))
        messages = (("system", text), ("user", text), call, Message("tool", text, tool_call_id="1"))
        tools = (Tool("f", text, {"title": text}),)
        return native().chat(conversation(*messages, tools=tools, schema={"title": text})).tokens

    def controls(tokens):
        return [token for token in tokens if token in vocabulary.special]

    assert controls(prompt(text)) == controls(prompt("x"))
    assert vocabulary.decode(prompt(text)) == vocabulary.decode(prompt("@")).replace("@", text)


def test_a_model_without_a_template_gets_a_plain_prompt_and_a_warning():
    plain = prompter_with(None)
    text = rendered(plain, ("user", "a"), ("assistant", " b"), ("user", "c"))
    assert text == "<s>User: a\n\nAssistant: b\n\nUser: c\n\nAssistant:"
    assert "\nUser:" in plain.chat(conversation(("user", "a"))).reply_format.stops


def test_the_log_names_the_formats(caplog):
    caplog.set_level(logging.INFO, "warmlm")
    prompter_with(TEMPLATES["qwen3_coder"], ["</think>"]).log_formats("tiny")
    assert "qwen3_coder" in caplog.text and "<think>" in caplog.text


def test_a_last_assistant_message_is_left_open():
    assert rendered(native(), ("user", "a"), ("assistant", "Once "), continues=True).endswith("assistant\nOnce ")


def test_the_default_system_prompt_gives_way_to_the_requests_own():
    prompter = prompter_with()
    prompter.system = "Be brief."
    assert rendered(prompter, ("user", "a")) == rendered(prompter, ("system", "Be brief."), ("user", "a"))
    assert "brief" not in rendered(prompter, ("developer", "Rhyme."), ("user", "a"))


def test_a_prompt_of_no_tokens_starts_a_document():
    prompter = prompter_with("{% for m in messages %}{{ m.content }}{% endfor %}")
    prompts = [prompter.chat(conversation(("user", ""))), prompter.text(""), prompter.text([])]
    assert [prompt.tokens for prompt in prompts] == [list(prompter.vocabulary.eos)] * 3


def test_thinking_that_is_turned_off_is_closed_if_the_template_has_no_switch():
    always = prompter_with(CHATML.replace("assistant\n", "assistant\n<think>\n") + "{# </think> #}")
    off = {"enable_thinking": False, "reasoning_effort": "none"}
    assert rendered(always, ("user", "a"), variables=off).endswith("<think>\n\n</think>\n\n")
    assert always.chat(conversation(("user", "a"), variables=off)).reply_format.begins_in == "content"
    assert always.chat(conversation(("user", "a"))).reply_format.begins_in == "thinking"


def test_a_history_that_the_template_rewrites_can_be_prefilled_before_the_next_turn():
    prompter = prompter_with(FORGETFUL.replace("KEEPS", "false"))
    reply = Message("assistant", "Three.", reasoning="Count them.")
    prefix = prompter.next_turn_prefix(conversation(("user", "How many?")), reply).tokens
    following = prompter.chat(conversation(("user", "How many?"), reply, ("user", "Sure?"))).tokens
    assert following[: len(prefix)] == prefix
    assert prompter.vocabulary.decode(prefix).endswith("assistant\nThree.<|im_end|>\n<|im_start|>user")
    assert prompter.next_turn_prefix(conversation(("user", "How many?")), Message("assistant", "Three.")) is None


def test_past_reasoning_is_kept_with_the_templates_own_switch_unless_the_request_sets_it():
    prompter = prompter_with(FORGETFUL.replace("KEEPS", "preserve_thinking"))
    history = [("user", "a"), Message("assistant", "b", reasoning="Count them."), ("user", "c")]
    assert "Count them." in rendered(prompter, *history)
    assert "Count them." not in rendered(prompter, *history, variables={"preserve_thinking": False})
    assert prompter.next_turn_prefix(conversation(history[0]), history[1]) is None


def test_an_infill_prompt_has_the_models_tokens_and_keeps_its_start_as_the_user_types():
    prompter = prompter_with(special=FIM)
    prompt = prompter.infill("def f(<|fim_middle|>", ")\n", [("a.py", "x = 1")])
    text = "<|file_sep|>a.py\nx = 1<|file_sep|>\n<|fim_prefix|>def f(<|fim_middle|><|fim_suffix|>)\n<|fim_middle|>"
    assert prompter.vocabulary.decode(prompt.tokens) == text
    assert prompt.tokens.count(prompter.vocabulary.added["<|fim_middle|>"]) == 1
    assert "<|file_sep|>" in prompt.reply_format.stops
    cursor = prompt.tokens.index(prompter.vocabulary.added["<|fim_suffix|>"])
    assert cursor - 1 in prompt.snapshot_points
    typed = prompter.infill("def f(<|fim_middle|>a", ")\n", [("a.py", "x = 1")])
    assert typed.tokens[:cursor] == prompt.tokens[:cursor]


def test_typing_only_appends_for_a_model_that_takes_the_suffix_first():
    prompter = prompter_with(special=("[SUFFIX]", "[PREFIX]"))
    assert prompter.vocabulary.decode(prompter.infill("ab", "z").tokens) == "[SUFFIX]z[PREFIX]ab"


def test_a_model_without_fim_tokens_refuses_to_infill():
    assert not native().can_infill
    with pytest.raises(RequestError, match="no FIM tokens"):
        native().infill("a", "b")


def test_a_byte_level_token_may_be_part_of_a_character():
    vocabulary = native().vocabulary
    assert [vocabulary.bytes_of(token) for token in vocabulary.encode("é \n")] == [b"\xc3", b"\xa9", b" ", b"\n"]
    assert not vocabulary.adds_space


@cache
def sentencepiece():
    pieces = ["<unk>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    ids = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(ids, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return Vocabulary(from_backend(backend, {}), ())


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    vocabulary = sentencepiece()
    assert b"".join(map(vocabulary.bytes_of, vocabulary.encode("a é"))) == " a é".encode()
    assert b"".join(map(vocabulary.bytes_of, vocabulary.encode_continuation("a a"))) == b"a a"


def test_a_sentencepiece_reply_loses_its_first_space_but_a_continuation_keeps_it():
    prompter = Prompter(sentencepiece(), Template.from_jinja(CHATML, {}), 1000)
    reply = prompter.chat(conversation(("user", "a")))
    continued = prompter.chat(conversation(("user", "a"), ("assistant", "a"), continues=True))
    texts = [split(prompt.reply_format, "  a a", [1]) for prompt in (reply, continued, prompter.text("a"))]
    assert texts == [[" a a"], ["  a a"], ["  a a"]]
