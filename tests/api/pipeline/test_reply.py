"""The reply builder folds events into parts, and tells a stream where each part starts and ends."""

from hypothesis import given, settings
from hypothesis import strategies as st

from warmlm.api.pipeline.reply import CallPart, PartEnd, PartStart, Reply
from warmlm.errors import RequestError
from warmlm.inference.events import Call, Failure, Finish, Logprob, Reasoning, Text

CHOICE = st.integers(0, 1)
WORD = st.text("ab", min_size=1, max_size=2)
EVENTS = st.lists(
    st.builds(Text, CHOICE, WORD, st.just((Logprob(1, -0.5, ()),)))
    | st.builds(Reasoning, CHOICE, WORD)
    | st.builds(Call, CHOICE, st.just(0), WORD, st.just({})),
    max_size=12,
)


@settings(derandomize=True)
@given(EVENTS)
def test_each_choice_holds_its_own_events_and_each_event_is_inside_one_part(events):
    reply = Reply(choices=2)
    updates = [update for event in (*events, Finish(1, "stop"), Finish(0, "stop")) for update in reply.add(event)]
    for choice in reply.choices:
        own = [event for event in events if event.choice == choice.index]
        texts = [event for event in own if isinstance(event, Text)]
        assert choice.text == "".join(event.text for event in texts) and len(choice.logprobs) == len(texts)
        assert choice.reasoning == "".join(event.text for event in own if isinstance(event, Reasoning))
        assert [call.name for call in choice.calls] == [event.name for event in own if isinstance(event, Call)]

        open_part = None
        ended = []
        for update in (update for update in updates if update.choice == choice.index):
            if isinstance(update, PartStart):
                assert open_part is None and update.index == len(ended)
                open_part = update.part
            elif isinstance(update, PartEnd):
                assert update.part is open_part
                ended.append(open_part)
                open_part = None
            elif isinstance(update, Finish):
                assert open_part is None
            elif isinstance(update, Call):
                assert isinstance(open_part, CallPart)
            else:
                assert open_part.is_reasoning == isinstance(update, Reasoning)
        assert ended == choice.parts


def test_only_the_passage_that_was_cut_off_is_incomplete():
    for last in (Finish(0, "length"), Failure(RequestError("gone"))):
        reply = Reply(choices=1)
        for event in (Reasoning(0, "a"), Text(0, "b"), last):
            reply.add(event)
        assert [part.status for part in reply.first.parts] == ["completed", "incomplete"]


def test_a_streamed_reply_keeps_only_its_first_choice():
    reply = Reply(choices=2, streamed=True)
    for choice in range(2):
        reply.add(Text(choice, "a", (Logprob(1, -0.5, ()),)))
    assert [(choice.text, len(choice.logprobs)) for choice in reply.choices] == [("a", 1), ("", 0)]
