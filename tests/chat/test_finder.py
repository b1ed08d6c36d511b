"""What trained models write in place of their format is a call, and an example of a call is text."""

from dataclasses import replace

import pytest
from support.replies import FORMATS, TOOL, WITH_CHANNELS, form_for, split

from warmlm.chat.formats.writing import write_calls
from warmlm.chat.messages import Tool, ToolCall

F = ToolCall("", "f", {"n": 1})
JSON = '{"arguments": {"n": 1}, "name": "f"}'
MARKED = [name for name in FORMATS if name not in WITH_CHANNELS]
IMPROVISED = [
    f"<tool_call>[{JSON}]",
    f"<tool_call>\n{JSON}\n</tool_call>",
    f"<function_call> {JSON}",
    f"<tools>\n{JSON}\n</tools>",
    '<function=f>{"n": 1}</function>',
    "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
    JSON,
    f"[{JSON}]",
    f"```json\n{JSON}\n```",
    f"```\n[{JSON}]```\n",
    f"```xml\n<tool_call>{JSON}</tool_call>\n```",
    "[f(n=1)]",
    "```python\n[f(n=1)]\n```",
]


def read(form, text, **options):
    """Returns the parts, which must be the same a character at a time."""
    parts = split(form, text, **options)
    assert parts == split(form, text, range(len(text)), **options)
    return parts


@pytest.mark.parametrize("name", MARKED)
def test_a_call_in_a_borrowed_form_counts_if_it_names_a_tool_of_the_request(name):
    other = form_for(name, tools=(Tool("g", "", {}),))
    for text in IMPROVISED:
        assert read(form_for(name), text) == [F], text
        if not text.startswith(FORMATS[name].start or "\0"):
            assert read(other, text) == [text]


@pytest.mark.parametrize("text", IMPROVISED)
def test_a_call_that_no_grammar_guided_must_fit_a_strict_tool(text):
    def with_schema(**number):
        tool = replace(TOOL, parameters={"properties": {"n": {"type": "integer", **number}}}, strict=True)
        return form_for("granite3", tools=(tool,))

    assert read(with_schema(), text) == [F]
    assert read(with_schema(minimum=2), text) == [text]


@pytest.mark.parametrize("name", MARKED)
def test_an_example_of_a_call_is_text(name):
    call = write_calls(FORMATS[name], [replace(F, id="c")])
    for text in (
        f"Like this:\n```\n{call}\n```\nThat is all.",
        f"```xml\n{call}\n```\nThat is all.",
        f"1. Write:\n   ~~~\n   {call}\n   ~~~\n2. Wait.",
        f"````md\n```\n{call}\n```\n````\nThat is all.",
        f"```python\nreply = '''{call}'''\n```",
    ):
        assert read(form_for(name), text) == [text]
        assert not any(isinstance(part, ToolCall) for part in read(form_for(name), text, cut_off=True))


CALL = f"<tool_call>{JSON}</tool_call>"
UNKNOWN = CALL.replace('"f"', '"g"')


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"Write `{CALL}` for that.", None),
        (f"Write `{CALL}`", None),
        (f"Like this:\n```\n{UNKNOWN}\n```", None),
        (f"Like this: {UNKNOWN} That is all.", None),
        (f"It would be:\n```json\n{JSON}\n```", None),
        (f"```json\n{JSON}\n```\nThat is the call.", None),
        ("[f](https://example.com) is a link.", None),
        (UNKNOWN + CALL, [replace(F, name="g"), F]),
        (f"I will.\n```\n{CALL}\n{CALL}\n```\n```\n{CALL}\n```", ["I will.", F, F, F]),
        (f"```\n{CALL}\n```\nSo:\n{CALL}", [f"```\n{CALL}\n```\nSo:", F]),
        (f"```sh\nls\n```\n{CALL}\nDone.", ["```sh\nls\n```", F, "\nDone."]),
        (f"```sh\nls\n{CALL}", ["```sh\nls", F]),
        (f"A ` alone.\n{CALL}\nDone.", ["A ` alone.", F, "\nDone."]),
        (f"Run ```ls``` and `pwd`. {CALL} Done.", ["Run ```ls``` and `pwd`.", F, " Done."]),
    ],
)
def test_code_and_calls_in_one_reply(text, parts):
    assert read(form_for(), text) == (parts or [text])


@pytest.mark.parametrize("text", ["See:\n```", "See:\n```pyt", f"```json\n{JSON}", f"```\nx\n{CALL[:20]}"])
def test_code_that_is_cut_off_is_not_lost(text):
    assert read(form_for(), text, cut_off=True) == [text]
