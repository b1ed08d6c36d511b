import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.engines import BACKENDS, Driven, assert_same
from support.servers import in_process, user

from warmlm import machine
from warmlm.errors import StartupError
from warmlm.inference.budget import MemoryBudget
from warmlm.inference.engines.decode.parts import warm_up
from warmlm.inference.engines.decode.sequence import Status
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.request import Sampling


@given(st.builds(Footprint, *[st.integers(0, 1000)] * 4), st.integers(0, 10**6))
def test_the_tokens_that_fit_are_the_most_that_do(footprint, nbytes):
    tokens = footprint.tokens_within(nbytes, 500)
    assert tokens == 0 or footprint.of(tokens) <= nbytes
    assert tokens == 500 or footprint.of(tokens + 1) > nbytes


def cramped(monkeypatch, folder, tokens, kernels=BACKENDS[0], **settings):
    """An engine with memory for the KV of this many tokens."""
    roomy = Driven(folder, kernels)
    runner = roomy.engine.runner
    pool = runner.footprint(warm_up(runner)[0]).of(tokens)
    real = MemoryBudget.free

    def free(budget, account):
        is_cramped = account.weights and account is not roomy.handle.memory
        return pool - account.reserved if is_cramped else real(budget, account)

    monkeypatch.setattr(MemoryBudget, "free", free)
    return roomy, Driven(folder, kernels, **settings), pool


@pytest.mark.parametrize(
    ("name", "kernels", "options"),
    [("llama", each, {"draft": "lookup"}) for each in BACKENDS]
    + [("llama", BACKENDS[0], {"cache_disk": 2**30}), ("gemma3_text", BACKENDS[0], {}), ("lfm2", BACKENDS[0], {})],
)
def test_replies_that_outgrow_the_memory_take_turns_and_say_the_same(tiny, monkeypatch, name, kernels, options):
    # Stock MLX is scalar, so its model is smaller.
    folder = tiny(name, num_hidden_layers=1, num_attention_heads=2) if kernels == "stock" else tiny(name)
    roomy, tight, pool = cramped(monkeypatch, folder, 1600 if name == "gemma3_text" else 1000, kernels, **options)
    asks = [(f"Story {index}", 450, Sampling(seed=index)) for index in range(3)]
    replies, most, paused = [tight.submit(*ask) for ask in asks], 0, False
    while not all(reply.ended for reply in replies):
        tight.engine.step()
        figures = tight.engine.stats()
        assert figures["kv_reserved"] + figures["cache_memory"] <= pool
        most = max(most, figures["running"])
        paused |= any(each.status is Status.PREEMPTED for each in tight.engine.scheduler.sequences)
    assert most > 1 and paused
    for ask, reply in zip(asks, replies, strict=True):
        assert_same(reply, roomy.run(*ask), exact=kernels != "stock")
        assert reply.usage.completion_tokens == 450 and reply.usage.cached_tokens < reply.usage.prompt_tokens
    tight.close()


def test_a_large_cap_blocks_nobody_and_the_cache_goes_before_anyone_waits(tiny, monkeypatch):
    _, tight, _ = cramped(monkeypatch, tiny(), 1500)
    prompts = [tight.served.prompter.text(letter * 250).tokens for letter in "xyz"]
    for prompt in prompts:
        tight.run(prompt, 1)
    assert [tight.cache.resumable(prompt) for prompt in prompts] == [250] * 3
    for index in range(4):
        tight.submit(f"Story {index}", 32_000)
    tight.engine.step()
    assert tight.engine.stats()["running"] == 4
    assert tight.cache.resumable(prompts[0]) == 0


def test_what_can_never_fit_is_refused_and_a_reply_ends_where_memory_does(tiny, monkeypatch):
    cramped(monkeypatch, tiny(), 600)
    with in_process(tiny()) as client:
        assert client.get("/v1/models")["data"][0]["max_model_len"] == 600
        error = client.chat(400, messages=[user("x" * 700)])["error"]
        assert error["code"] == "context_length_exceeded" and "--memory-limit" in error["message"]
        reply = client.chat(max_tokens=32_000, ignore_eos=True)
        assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (600, "length")


def test_a_model_that_is_too_large_is_refused_before_a_weight_is_read(tiny, monkeypatch):
    monkeypatch.setattr("warmlm.inference.loaders.decode.choose_runner", None)
    with pytest.raises(StartupError, match=r"--quantize 4.*--memory-limit"), in_process(tiny(), memory_limit=2**27):
        pass


def test_the_default_limit_heeds_the_cgroup_and_other_programs(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "own_bytes", lambda: 1000)
    for name, text in {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": str(10**9)}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert machine.usable_bytes(tmp_path) == 9 * 10**8
    (tmp_path / "proc/meminfo").write_text("MemTotal: 9000 kB\nMemAvailable: 5000 kB\n")
    assert machine.usable_bytes(tmp_path) == 5000 * 1024 + 1000


def test_text_that_would_take_too_much_memory_to_tokenise_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(machine, "own_bytes", lambda: 2**27)
    with in_process(tiny(), memory_limit=3072 * 300_000) as client:
        assert client.post("/tokenize", prompt="é" * 150_000)["count"] == 300_000
        assert "--memory-limit" in client.post("/tokenize", 400, prompt="é" * 150_001)["error"]["message"]
