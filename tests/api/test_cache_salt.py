"""Requests share what is cached only if they have the same `cache_salt`."""

import pytest
from support.servers import CHAT, in_process, user, wait_until
from support.tiny import THINKING

from warmlm.inference.kv.store import KVStore

SECRET = "The code word is marmalade, and nobody else may learn that it was sent."
ASKS = {
    CHAT: {"messages": [user(SECRET)], "max_tokens": 2},
    "/v1/completions": {"prompt": SECRET, "max_tokens": 2},
    "/v1/messages": {"messages": [user(SECRET)], "max_tokens": 2},
    "/v1/responses": {"input": SECRET, "max_output_tokens": 2},
    "/api/chat": {"messages": [user(SECRET)], "options": {"num_predict": 2}, "stream": False},
}


def cached(client, path=CHAT, **fields):
    reply = client.post(path, **ASKS[path] | fields)
    usage = reply.get("usage", reply)
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or usage
    return next(
        details[name]
        for name in ("cached_tokens", "cache_read_input_tokens", "prompt_eval_cached_count")
        if name in details
    )


@pytest.mark.parametrize("path", ASKS)
def test_each_salt_has_a_cache_of_its_own(client, path):
    cached(client, path)
    assert [cached(client, path, cache_salt=f"{path} {name}") for name in "ab"] == [0, 0]
    assert cached(client, path, cache_salt=f"{path} a") > 40


def test_a_salt_changes_no_answer_and_holds_after_a_restart(tiny, tmp_path):
    options = {"cache_dir": tmp_path, "cache_disk": 2**30}
    with in_process(tiny("qwen3_5"), **options) as own:
        salted = own.chat(**ASKS[CHAT], cache_salt="sesame", logprobs=True)["choices"]
    with in_process(tiny("qwen3_5"), **options) as own:
        assert cached(own) == 0 and cached(own, cache_salt="sesame") > 40
        assert own.chat(**ASKS[CHAT], logprobs=True)["choices"][0]["message"] == salted[0]["message"]
    assert not any(b"sesame" in path.read_bytes() for path in tmp_path.rglob("*.safetensors"))


def test_a_draft_model_and_the_next_turns_prefill_keep_to_the_salt(tiny, script, monkeypatch):
    looked_up = []
    find = KVStore.find
    monkeypatch.setattr(KVStore, "find", lambda store, key, wake: looked_up.append(key[0]) or find(store, key, wake))
    with in_process(tiny(template=THINKING), draft=str(tiny())) as own:
        script.say(own.served, "Hm</think>", "An answer.")
        own.chat(cache_salt="a")
        wait_until(lambda: len(looked_up) >= 4)  # the reply and the prefill, each in both models
        assert min(looked_up) >= own.served.token_count


@pytest.mark.parametrize("salt", ["", 7, "x" * 1025])
def test_a_salt_that_would_isolate_nothing_is_refused(client, salt):
    assert client.chat(400, cache_salt=salt)["error"]["param"] == "cache_salt"
