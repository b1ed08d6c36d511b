import random

import pytest
from support.replies import FORMATS, WITH_CHANNELS, form_for, split

from warmlm.chat.formats import reading
from warmlm.chat.formats.description import pieces
from warmlm.chat.formats.reasoning import REASONING_FORMATS
from warmlm.chat.formats.writing import write_calls
from warmlm.chat.messages import ToolCall
from warmlm.chat.reply import ReplyFormat, Thought
from warmlm.chat.splitters import splitter_for

F = ToolCall("", "f", {"n": 1})
CALL = write_calls(FORMATS["hermes"], [F])
HARMONY_THOUGHT = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("hermes", "\n<think>\na b\n</think>\n\nc\n", [Thought("a b"), "c\n"]),
        ("hermes", "a <think>b</think>", ["a <think>b</think>"]),
        ("hermes", "</think>\na", ["a"]),
        ("hermes", "<thin", ["<thin"]),
        ("hermes", f"Sure.\n\n{CALL}\n{CALL}\n", ["Sure.", F, F]),
        ("hermes", f"<think>Maybe {CALL} will do</think>No.", [Thought(f"Maybe {CALL} will do"), "No."]),
        ("hermes", f"<think>Never closed\n{CALL}\n{CALL}", [Thought("Never closed"), F, F]),
        ("hermes", f"<think>Never closed\n{CALL}\nDone.", [Thought("Never closed"), F, "Done."]),
        ("harmony", HARMONY_THOUGHT + "<|channel|>final<|message|>b", [Thought("a"), "b"]),
        ("harmony", "<|channel|>commentary<|message|>a<|end|><|channel|>final<|message|>b", ["a\n\nb"]),
        ("harmony", "<|channel|>commentary to=python<|message|>print(1)", ["print(1)"]),
        ("harmony", "No header", ["No header"]),
        ("muse", " to=self<|message|>a<|eom|><|start|>assistant to=user<|message|>b", [Thought("a"), "b"]),
    ],
)
def test_a_reply_is_split_alike_whole_and_a_character_at_a_time(name, text, parts):
    assert split(form_for(name), text) == split(form_for(name), text, range(len(text))) == parts


@pytest.mark.parametrize("reasoning", [each for each in REASONING_FORMATS if not each.channels], ids=lambda r: r.start)
def test_no_markup_of_a_reasoning_format_leaks(reasoning):
    markup = "".join(reasoning.ignored)
    text = f"{reasoning.start}\na\n{reasoning.end}\n{markup}b{markup}"
    assert split(ReplyFormat(reasoning, ignored=reasoning.ignored), text, range(len(text))) == [Thought("a"), "b"]


@pytest.mark.parametrize("end", [5, 20, -3])
def test_a_call_that_is_cut_off_leaks_nothing(end):
    assert split(form_for(), "a" + CALL[:end], cut_off=True) == ["a"]


def test_thinking_that_is_cut_off_stays_thinking():
    assert split(form_for(begins_in="thinking"), "a </thi", cut_off=True) == [Thought("a </thi")]
    assert split(form_for(begins_in="thinking"), CALL, cut_off=True) == [Thought(CALL)]


def test_a_marker_in_a_json_reply_is_text():
    assert split(form_for(json_content=True), f'"{CALL}"') == [f'"{CALL}"']


def test_a_call_without_its_marker_is_text_under_a_grammar():
    text = "<function=f>\n</function>"
    assert split(form_for("qwen3_coder", only_calls=True), text) == [text]


def test_a_call_is_released_as_soon_as_it_closes_and_text_is_not_held():
    long_call = ToolCall("", "f", {"s": "x" * 5000})
    splitter = splitter_for(form_for())
    text = write_calls(FORMATS["hermes"], [long_call])
    assert [part for character in text for part in splitter.feed(character)] == [long_call]
    assert "".join(splitter.feed("See <tool_call> there")) == "See <tool_call> there"
    assert "".join(splitter_for(form_for("llama3")).feed('{"city": ')) == '{"city":'


def test_the_work_for_a_long_call_is_linear(monkeypatch):
    read = []
    block = reading.CallReader.block
    monkeypatch.setattr(reading.CallReader, "block", lambda self, at: read.append(len(at.text)) or block(self, at))
    call = ToolCall("", "f", {"s": "line\n" * 10_000})
    text = write_calls(FORMATS["hermes"], [call])
    assert split(form_for(), text, range(0, len(text), 5)) == [call]
    assert sum(read) < 20 * len(text)


@pytest.mark.parametrize("name", FORMATS)
def test_no_split_changes_the_result_of_any_text(name):
    chance = random.Random(name)
    whole_call = write_calls(FORMATS[name], [ToolCall("c", "f", {"s": "a"})])
    for _ in range(60):
        form = form_for(
            name,
            reasoning=WITH_CHANNELS.get(name) or chance.choice([r for r in REASONING_FORMATS if not r.channels]),
            begins_in=chance.choice(["start", "thinking", "content"]),
            json_content=chance.random() < 0.2,
        )
        markup = [piece for text in form.markers for piece in pieces(text) if not piece.startswith("$")]
        others = [whole_call, whole_call[: chance.randrange(len(whole_call))], '{"name": "f"}', *'{}[]"\\ \nf<']
        others += ["```", "\n```\n", "`", "\n~~~", "json", CALL, "[f(n=1)]", "<function=f>"]
        text = "".join(chance.choice(chance.choice([markup, others])) for _ in range(chance.randrange(8)))
        cut_off = chance.random() < 0.3
        cuts = [chance.randrange(400) for _ in range(4)]
        whole = split(form, text, (), cut_off)
        assert whole == split(form, text, cuts, cut_off) == split(form, text, range(len(text)), cut_off), text
