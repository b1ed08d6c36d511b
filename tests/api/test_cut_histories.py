"""A client that sends only the end of its history still finds its prompt in the prefix cache."""

import random

import pytest
from support.servers import CHAT, user, wait_until

import warmlm
from warmlm.api.pipeline import windows
from warmlm.api.pipeline.next_turn import NextTurns
from warmlm.chat.messages import Message, ToolCall
from warmlm.inference.loaded import LoadedModel


def count_tokens(text):
    return len(text.split())


def last_messages(count):
    return lambda history: max(0, len(history) - count)


def last_turns(count):
    return lambda history: [index for index, each in enumerate(history) if each.role == "user"][-count:][0]


def from_a_question(count):
    def start(history):
        starts = range(max(0, len(history) - count), len(history))
        return next(index for index in starts if history[index].role == "user")

    return start


def in_halves(history):
    """It lets the history grow to 15 messages, and then keeps 7."""
    return max(0, (len(history) - 7) // 10 * 10)


def within(budget, size):
    def start(history):
        questions = [index for index, each in enumerate(history) if each.role == "user"]
        return next(index for index in questions if sum(size(each.content) for each in history[index:]) <= budget)

    return start


def play(start_of, seed, pinned=(), calls=0.0, turns=30):
    """Return, for each of a client's cuts, whether it was predicted. Also return how many windows were prefilled."""
    rng = random.Random(seed)

    def text(least, most):
        return " ".join(str(rng.randrange(10 ** rng.randint(1, 6))) for _ in range(rng.randint(least, most)))

    followed = windows.Windows()
    history, hits, predicted, start, prefilled = [], [], [], 0, 0
    for _ in range(turns):
        history.append(Message("tool" if history and history[-1].tool_calls else "user", text(5, 40)))
        before, start = start, max(start, start_of(history))
        if start > before:
            hits.append(range(len(pinned), len(pinned) + start - before) in predicted)
        called = (ToolCall("1", "f", {}),) if rng.random() < calls else ()
        reply = Message("assistant", text(30, 200), tool_calls=called)
        predicted = followed.follow("scope", [*pinned, *history[start:]], reply, count_tokens)
        prefilled += sum(map(bool, predicted))
        history.append(reply)
    return hits, prefilled


SYSTEM = Message("system", "Be brief")
COUNTING = {
    "odd": last_messages(7),
    "even": last_messages(8),
    "turns": last_turns(4),
    "question": from_a_question(10),
    "halves": in_halves,
}


@pytest.mark.parametrize("pinned", [(), (SYSTEM,), (SYSTEM, Message("user", "The task"), Message("assistant", "Yes"))])
@pytest.mark.parametrize("client", COUNTING)
def test_a_client_that_counts_is_predicted_from_its_third_cut_with_little_waste(client, pinned):
    for seed in range(5):
        hits, prefilled = play(COUNTING[client], seed, pinned)
        assert len(hits) > 3 and all(hits[2:]) and prefilled <= len(hits) + 5, (seed, hits, prefilled)


@pytest.mark.parametrize("client", ["even", "turns"])
def test_a_client_that_counts_is_predicted_through_tool_calls(client):
    hits = [hit for seed in range(5) for hit in play(COUNTING[client], seed, (SYSTEM,), calls=0.3)[0][2:]]
    assert sum(hits) > 0.95 * len(hits)


@pytest.mark.parametrize(("budget", "size"), [(800, count_tokens), (4000, len)])
def test_a_client_with_a_budget_is_mostly_predicted(budget, size):
    hits = [hit for seed in range(5) for hit in play(within(budget, size), seed, (SYSTEM,))[0][2:]]
    assert sum(hits) > 0.9 * len(hits)


def test_a_client_that_stops_cutting_soon_costs_nothing():
    hits, prefilled = play(lambda history: min(2, last_messages(5)(history)), seed=0)
    assert hits == [False] and prefilled <= 4 * windows.MAX_WINDOWS


def test_turns_of_another_scope_teach_nothing_and_what_is_remembered_is_bounded():
    followed = windows.Windows()
    history = [Message(("user", "assistant")[index % 2], str(index)) for index in range(2000)]
    for end in range(5, 600, 2):
        assert followed.follow(end, history[max(0, end - 301) : end], history[end], count_tokens) == [range(0)]
    assert len(followed._turns) <= 256 and sum(len(turn.history) for turn in followed._turns.values()) <= 2**15


@pytest.fixture
def rest(monkeypatch):
    """Give a function that waits for the prefills after the last reply, as a user does who reads it."""
    offers, jobs = [], []
    offer, prefill = NextTurns.offer, LoadedModel.prefill_when_idle
    monkeypatch.setattr(NextTurns, "offer", lambda turns, *args: (offer(turns, *args), offers.extend(turns._offered)))
    monkeypatch.setattr(LoadedModel, "prefill_when_idle", lambda *args: jobs.append(prefill(*args)) or jobs[-1])
    return lambda: wait_until(lambda: all(each.done() for each in offers) and all(each.ended for each in jobs))


QUESTION = "Question {} is this one."
NEW_TOKENS = len(QUESTION) + 20  # a token is about one character, and the template adds some


def converse(ask, script, served, rest, keep, turns=7):
    """Return how many tokens each turn prefilled."""
    history = []
    prefilled = []
    for turn in range(turns):
        answer = f"Answer {turn} is a good deal longer than its question was."
        script.say(served, answer)
        history.append(user(QUESTION.format(turn)))
        prefilled.append(ask([{"role": "system", "content": "Be brief."}, *history[-keep:]]))
        history.append({"role": "assistant", "content": answer})
        rest()
    return prefilled


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses", "/api/chat"])
def test_every_dialect_prefills_only_new_tokens_once_its_client_has_cut(client, script, rest, path):
    def ask(messages):
        body = {"model": client.served.name, "stream": False, "cache_salt": path}
        if path == "/v1/messages":
            body |= {"system": messages[0]["content"], "messages": messages[1:], "max_tokens": 200}
        else:
            body["input" if path == "/v1/responses" else "messages"] = messages
        before = client.get("/metrics")["tokens"]
        client.post(path, **body)
        after = client.get("/metrics")["tokens"]
        return after["prompt"] - before["prompt"] - (after["cached"] - before["cached"])

    prefilled = converse(ask, script, client.served, rest, keep=5, turns=6)
    assert prefilled[3] > 3 * NEW_TOKENS and max(prefilled[4:]) <= NEW_TOKENS, prefilled


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gpt_oss"])
@pytest.mark.parametrize("cutter", ["client", "server"])
def test_the_python_api_stays_warm_whoever_cuts(tiny, script, rest, family, cutter):
    options = {"max_seq_len": 500, "truncate": True} if cutter == "server" else {}
    with warmlm.Model(tiny(family), **options) as model:
        replies = []

        def ask(messages):
            replies.append(model.chat(messages))
            return replies[-1].prompt_tokens - replies[-1].cached_tokens

        keep = 5 if cutter == "client" else 100
        prefilled = converse(ask, script, model._catalog.default.model, rest, keep, turns=8)
    assert max(prefilled[4:]) <= NEW_TOKENS, prefilled
    assert replies[-1].truncated == (cutter == "server")
