import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.templates import SPECIAL, TEMPLATES
from support.tiny import CHATML, prompter_for, write_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from warmlm.chat.messages import Conversation, Message, Tool, ToolCall
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import RequestError

STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
HOISTING = (
    "{% for m in messages if m.role == 'system' %}[system]{{ m.content }}{% endfor %}"
    "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)


@pytest.fixture(scope="module")
def prompter(tmp_path_factory):
    made = {}

    def make(template=CHATML):
        if template not in made:
            made[template] = prompter_for(write_tokenizer(tmp_path_factory.mktemp("t"), template, SPECIAL))
        return made[template]

    return make


def rendered(prompter, *messages, **options):
    messages = tuple(each if isinstance(each, Message) else Message(*each) for each in messages)
    return prompter.vocabulary.decode(prompter.chat(Conversation(messages, **options)).tokens)


@given(
    st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "<", "a", "é"]), max_size=6).map("".join)
)
def test_a_control_token_in_anyones_text_stays_text(prompter, text):
    native = prompter(TEMPLATES["json"])

    def prompt(text):
        call = Message("assistant", text, tool_calls=(ToolCall("1", "f", {text: [text]}),))
        messages = (Message("system", text), Message("user", text), call, Message("tool", text, tool_call_id="1"))
        return native.chat(Conversation(messages, tools=(Tool("f", text, {"title": text}),))).tokens

    def controls(tokens):
        return [token for token in tokens if token in native.vocabulary.special]

    assert controls(prompt(text)) == controls(prompt("x"))
    assert native.vocabulary.decode(prompt(text)) == native.vocabulary.decode(prompt("@")).replace("@", text)


def test_developer_is_system_unless_the_template_knows_it(prompter):
    assert rendered(prompter(), ("developer", "a"), ("user", "b")) == rendered(
        prompter(), ("system", "a"), ("user", "b")
    )
    assert "developer\na" in rendered(prompter("{# developer #}" + CHATML), ("developer", "a"), ("user", "b"))


@pytest.mark.parametrize("template", [CHATML, STRICT, HOISTING])
def test_a_late_system_message_stays_in_its_place(prompter, template):
    history = [("system", "<a>"), ("user", "<b>"), ("assistant", "<c>")]
    text = rendered(prompter(template), *history, ("system", "<d>"), ("user", "<e>"))
    assert [text.index(f"<{letter}>") for letter in "abcde"] == sorted(text.index(f"<{letter}>") for letter in "abcde")
    assert text.startswith(rendered(prompter(template), *history[:2]))


def test_a_template_that_refuses_says_why(prompter):
    with pytest.raises(RequestError, match="roles must alternate"):
        rendered(prompter(STRICT), ("assistant", "a"), ("user", "b"))


def test_the_billing_line_is_dropped(prompter):
    billing = "x-anthropic-billing-header: cc_version=2; cch=123;"
    assert rendered(prompter(), ("system", billing + "\n\nHelp."), ("user", "b")) == rendered(
        prompter(), ("system", "Help."), ("user", "b")
    )
    assert rendered(prompter(), ("system", billing), ("user", "b")) == rendered(prompter(), ("user", "b"))


def test_a_model_without_a_template_gets_a_plain_prompt(prompter):
    assert (
        rendered(prompter(None), ("user", "a"), ("assistant", " b"), ("user", "c"))
        == "User: a\n\nAssistant: b\n\nUser: c\n\nAssistant:"
    )
    assert "\nUser:" in prompter(None).chat(Conversation((Message("user", "a"),))).reply_format.stops


def test_variables_reach_the_template_but_cannot_replace_it(prompter):
    assert rendered(prompter("{{ mood }}"), ("user", "a"), variables={"mood": "{{ 7 }}"}) == "{{ 7 }}"
    with pytest.raises(RequestError, match="can't set chat_template"):
        rendered(prompter(), ("user", "a"), variables={"chat_template": "x"})


def test_a_last_assistant_message_is_left_open(prompter):
    assert rendered(prompter(), ("user", "a"), ("assistant", "Once "), continues=True).endswith("assistant\nOnce ")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_templates_call_format_is_recognised(prompter, name):
    assert prompter(TEMPLATES[name]).template.call_format.name == name


def test_tools_are_described_to_a_template_that_knows_none(prompter):
    call = Message("assistant", tool_calls=(ToolCall("x", "clock", {"zone": "UTC"}),))
    text = rendered(
        prompter(),
        ("user", "a"),
        call,
        Message("tool", "noon", tool_call_id="x"),
        tools=(Tool("clock", "Tells the time", {}),),
    )
    assert text.startswith("<|im_start|>system\n") and "Tells the time" in text
    assert '{"name": "clock", "arguments": {"zone": "UTC"}}' in text and "user\nThe result of clock is: noon" in text


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    pieces = ["<unk>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(
        models.BPE({piece: index for index, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    vocabulary = Vocabulary(PreTrainedTokenizerFast(tokenizer_object=backend), ())
    assert b"".join(map(vocabulary.bytes_of, vocabulary.encode("a é"))) == " a é".encode()
    assert b"".join(map(vocabulary.bytes_of, vocabulary.encode_continuation("a a"))) == b"a a"
