import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.replies import form_for
from support.tiny import prompter_for

from warmlm.chat.reply import ReplyFormat
from warmlm.inference.events import Finish, Logprob, Reasoning, Text
from warmlm.inference.request import GenerateRequest
from warmlm.inference.sampling.stop import StopDetector


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return prompter_for(tiny(generation={"eos_token_id": [7, 8]})).vocabulary


def detect(vocabulary, pieces, form=None, **options):
    """The events after each token, and those of the end."""
    events, steps = [], []
    detector = StopDetector(vocabulary, GenerateRequest((), **options), form or ReplyFormat(), 0, events.append)
    for token in [
        token for piece in pieces for token in ([piece] if isinstance(piece, int) else vocabulary.encode(piece))
    ]:
        if not detector.finish:
            detector.feed(token, Logprob(token, 0, ()))
            steps.append(text_of(events))
    detector.end("length")
    assert [type(event) for event in events].count(Finish) == 1
    return events, steps


def text_of(events, kind=Text):
    return "".join(event.text for event in events if isinstance(event, kind))


TEXT = st.text("abcd é🙂", max_size=4)


@given(st.lists(TEXT, max_size=8), st.lists(TEXT.filter(bool), max_size=3))
def test_the_reply_is_the_text_before_the_first_stop_to_end(vocabulary, pieces, stops):
    text, (events, steps) = "".join(pieces), detect(vocabulary, pieces, stop=tuple(stops))
    ends = sorted((text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text)
    assert (text_of(events), events[-1].reason) == ((text[: ends[0][1]], "stop") if ends else (text, "length"))
    if not ends and steps:
        held = text[len(steps[-1]) :]
        assert not held or any(stop.startswith(held) for stop in stops)
        assert (
            b"".join(vocabulary.bytes_of(each.token) for event in events[:-1] for each in event.logprobs)
            == text.encode()
        )


def test_a_stop_string_across_two_tokens(vocabulary):
    events, steps = detect(vocabulary, ["ab", "cd"], stop=("bc",))
    assert (steps, events[-1]) == (["a", "a"], Finish(0, "stop", "bc"))


def test_a_character_that_is_cut_off_is_dropped(vocabulary):
    assert text_of(detect(vocabulary, ["a", *vocabulary.encode("🙂")[:3]])[0]) == "a"


@pytest.mark.parametrize("eos", ["<|im_end|>", "<|endoftext|>", 7, 8])
def test_every_eos_ends_the_reply_unless_it_is_ignored(vocabulary, eos):
    assert text_of(detect(vocabulary, ["x", eos, "y"])[0]) == "x"
    assert text_of(detect(vocabulary, ["x", eos, "y"], ignore_eos=True)[0]) == "xy"


def test_a_control_token_is_hidden_but_can_be_a_stop_string(vocabulary):
    assert text_of(detect(vocabulary, ["x<|im_start|>y"])[0]) == "xy"
    assert text_of(detect(vocabulary, ["x<|im_start|>y"], stop=("<|im_start|>",))[0]) == "x"


def test_stop_strings_do_not_end_thinking(vocabulary):
    form = form_for("json", begins_in="thinking")
    events, _ = detect(vocabulary, ["a.b</think>\n\nc.d"], form, stop=(".",))
    assert (text_of(events, Reasoning), text_of(events)) == ("a.b", "c")
