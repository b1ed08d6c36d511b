"""The Python API, adapters, and what small machines need."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.optimizers
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_adapters, load_model
from support.engines import BACKENDS, Driven, assert_same
from support.servers import Client, in_process, wait_until
from support.templates import CALL, FORECAST

import warmlm
from warmlm.kernels import hooks
from warmlm.models.quantize import rounding as quantized
from warmlm.models.store import copies

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tiny):
    with warmlm.Model(tiny()) as model:
        yield model


def served_by(model):
    return model._catalog.default.model


def test_whole_streamed_threaded_and_over_http_agree(model):
    expected = model.chat("Hi", **GREEDY)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: "".join(model.stream_chat("Hi", **GREEDY)), range(4))) == {expected.text}
    assert Client(model.serve()).chat(**GREEDY)["choices"][0]["message"]["content"] == expected.text
    again = model.complete([5, 6, 7], **GREEDY), model.complete((5, 6, 7), **GREEDY)
    assert (again[0].text, again[1].cached_tokens, expected.finish_reason) == (again[1].text, 2, "length")


def test_tools_and_errors(model, script):
    script.say(served_by(model), CALL)
    reply = model.chat("Hi", tools=[{"type": "function", "function": {"name": "forecast", "parameters": FORECAST}}])
    assert (reply.finish_reason, reply.tool_calls[0]["function"]["name"]) == ("tool_calls", "forecast")
    for options in ({"temperature": "hot"}, {"n": 2}, {"stop": object()}):
        with pytest.raises(warmlm.RequestError, match=next(iter(options))):
            model.chat("Hi", **options)
    script.faults.append(RuntimeError())
    with pytest.raises(warmlm.RequestError, match="the model failed"):
        model.chat("Hi")
    with pytest.raises(warmlm.StartupError, match="no folder"):
        warmlm.Model("./no/such")


def test_leaving_a_stream_early_cancels_it(model, script):
    script.say(served_by(model), "x" * 3000)
    script.delay = 0.01
    for _ in model.stream_chat("Hi"):
        break
    wait_until(lambda: not model._catalog.stats()["running"], 5)
    assert len(script.passes) < 50


def test_async_replies_are_the_same_and_run_side_by_side(model):
    async def ask():
        pieces = [piece async for piece in model.astream_chat("Hi", **GREEDY)]
        replies = await asyncio.gather(model.achat("Hi", **GREEDY), model.acomplete([5, 6, 7], **GREEDY))
        with pytest.raises(warmlm.RequestError, match="temperature"):
            await model.achat("Hi", temperature="hot")
        return ["".join(pieces), *(reply.text for reply in replies)]

    chat = model.chat("Hi", **GREEDY).text
    assert asyncio.run(ask()) == [chat, chat, model.complete([5, 6, 7], **GREEDY).text]


@pytest.mark.parametrize("waits_in", ["the reply", "the loop's body"])
def test_cancelling_a_task_stops_its_work(model, script, waits_in):
    script.say(served_by(model), "x" * 3000)
    script.delay = 0.01
    held = []

    async def read():
        if waits_in == "the reply":
            await model.achat("Hi")
        held.append(model.astream_chat("Hi"))
        async for _ in held[0]:
            await asyncio.sleep(100)

    async def cancel():
        task = asyncio.create_task(read())
        await asyncio.to_thread(wait_until, lambda: len(script.passes) > 5)
        task.cancel()
        await asyncio.wait([task])
        await asyncio.to_thread(wait_until, lambda: not model._catalog.stats()["running"], 10)

    asyncio.run(cancel())
    assert len(script.passes) < 1000


def test_a_system_prompt_sizes_as_text_and_a_warning_for_an_unknown_option(model, tiny):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = model.chat(messages, **GREEDY)
    assert model.chat("Hi", system="Be brief.", **GREEDY).text == expected.text != model.chat("Hi", **GREEDY).text
    with warmlm.Model(tiny(), system="Be brief.", cache_memory="2M", memory_limit="8G") as own:
        assert own.chat("Hi", **GREEDY).text == expected.text
        assert own._catalog.stats()["cache_memory_budget"] == 2 * 2**20
    with pytest.raises(warmlm.StartupError, match="memory_limit: expected a size"):
        warmlm.Model(tiny(), memory_limit="plenty")
    with pytest.warns(UserWarning, match="temprature") as warned:
        model.chat("Hi", temprature=0, max_tokens=1)
    assert warned[0].filename == __file__


def test_embeddings_and_reranking_beside_a_chat_model(tiny):
    encoders = {
        "embedding_model": "sentence-transformers/all-MiniLM-L6-v2",
        "rerank_model": "cross-encoder/ms-marco-MiniLM-L6-v2",
    }
    texts = ["Berlin has 3.5 million inhabitants.", "Cats purr."]
    with warmlm.Model(tiny(), **encoders) as model:
        (query,), vectors = model.embed("How many people live in Berlin?"), model.embed(texts)
        near, far = (sum(a * b for a, b in zip(query, vector, strict=True)) for vector in vectors)
        relevant, other = model.rerank("How many people live in Berlin?", texts)
        assert (len(query), near > 0.6 > 0.2 > far, relevant > 5 > -5 > other) == (384, True, True)
        long = ["word " * 502 + texts[0]]
        assert model.rerank("How many people live in Berlin?", long) == pytest.approx([relevant], abs=1e-4)
        assert model.rerank("How many people live in Berlin?", long, max_tokens_per_doc=8)[0] < 0
        assert (model.embed([]), model.rerank("x", [])) == ([], [])


def test_a_forked_child_gets_an_error_at_once_and_the_parent_goes_on(tiny):
    program = """
import os, signal, sys, warmlm
model = warmlm.Model(sys.argv[1])
model.serve()
if not os.fork():
    signal.alarm(30)
    for attempt in (lambda: model.chat("Hi"), lambda: warmlm.Model(sys.argv[1])):
        try:
            attempt()
        except (warmlm.RequestError, warmlm.StartupError) as error:
            print("spawn" in str(error), flush=True)
    model.close()
    os._exit(0)
print(os.wait()[1], model.chat("Hi", max_tokens=2, ignore_eos=True).completion_tokens)
"""
    result = subprocess.run([sys.executable, "-c", program, tiny()], capture_output=True, text=True)
    assert result.stdout.split() == ["True", "True", "0", "2"], result.stderr


def test_the_host_program_is_left_as_it_was(tiny, tmp_path):
    program = """
import logging, resource, signal, sys, warmlm
assert not {"mlx", "numpy", "transformers", "asyncio"} & set(sys.modules)
resource.setrlimit(resource.RLIMIT_NOFILE, (500, 600))
def state():
    signals = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)]
    return signals, logging.root.level, list(logging.root.handlers), resource.getrlimit(resource.RLIMIT_NOFILE)
before = state()
with warmlm.Model(sys.argv[1]) as model:
    model.serve()
    model.chat("Hi", max_tokens=2)
assert state() == before
"""
    result = subprocess.run(
        [sys.executable, "-c", program, tiny()],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    written = [path.name for path in tmp_path.glob("*/*")]
    assert (result.returncode, result.stdout, written) == (0, "", ["prepared"]), result.stderr


@pytest.mark.parametrize("slow", ["warmlm-disk-read", "warmlm-disk-write", "warmlm-loading"])
def test_closing_returns_the_threads_and_keeps_the_cache_if_asked(tiny, tmp_path, monkeypatch, slow):
    run = threading.Thread.run

    def run_and_end_slowly(thread):
        run(thread)
        time.sleep(0.1 if thread.name.startswith(slow) else 0)

    monkeypatch.setattr(threading.Thread, "run", run_and_end_slowly)
    before, cached = set(threading.enumerate()), []
    for _ in range(2):
        with warmlm.Model(tiny(), cache_dir=tmp_path) as model:
            model.serve()
            cached.append(model.complete([4] * 9, max_tokens=1).cached_tokens)
        assert set(threading.enumerate()) <= before
    assert cached == [0, 8]
    with pytest.raises(warmlm.RequestError, match="closed"):
        model.chat("Hi")


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_cycles_leak_no_native_thread_and_an_unclosed_model_exits_cleanly(tiny, tmp_path):
    program = """
import os, sys, time, warmlm
threads = []
for _ in range(5):
    with warmlm.Model(sys.argv[1]) as model:
        model.chat("Hi", max_tokens=2)
    time.sleep(0.1)
    threads.append(len(os.listdir("/proc/self/task")))
assert threads[-1] == threads[0], threads
stream = warmlm.Model(sys.argv[1], cache_dir=sys.argv[2]).stream_chat("Hi", ignore_eos=True)
next(stream)
"""
    result = subprocess.run([sys.executable, "-c", program, tiny(), tmp_path], capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr and list(tmp_path.glob("kv*/*")), result.stderr


def test_an_idle_model_is_unloaded_and_resumes_warm_from_disk(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    with in_process(folder, idle_unload=0.2, cache_dir=tmp_path / "kv", cache_disk=10**8) as client:
        first = client.chat(**GREEDY)
        wait_until(lambda: not client.get("/health")["model_loaded"])
        (folder / "model.safetensors").rename(tmp_path / "away")
        assert "model lacks config.json or its model*.safetensors" in client.chat(400)["error"]["message"]
        (tmp_path / "away").rename(folder / "model.safetensors")
        second = client.chat(**GREEDY)
        assert (client.get("/health")["status"], second["choices"]) == ("ok", first["choices"])
        assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == first["usage"]["prompt_tokens"] - 1


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "qwen3_5"])
def test_quantising_is_done_once_and_again_if_its_result_is_damaged(tiny, tmp_path, monkeypatch, name):
    def run(root=tmp_path / "cache"):
        return Driven(tiny(name), quantize=4, cache_dir=root).run([1, 2, 3])

    (tmp_path / "file").touch()
    expected = run(tmp_path / "file")  # nothing can be kept there
    assert_same(run(), expected, exact=True)
    with monkeypatch.context() as patch:
        patch.setattr(quantized, "quantize", None)
        assert_same(run(), expected, exact=True)
    (kept,) = copies.list_copies(tmp_path / "cache")
    (kept.folder / "model.safetensors").write_bytes(b"damaged")
    assert_same(run(), expected, exact=True)


def test_a_request_timeout_gives_504_and_stops_the_work(tiny, script):
    with in_process(tiny(), request_timeout=0.6) as client:
        script.delay = 0.06
        assert "--request-timeout" in client.chat(504, ignore_eos=True)["error"]["message"]
        assert "--request-timeout" in client.chunks(ignore_eos=True)[-1]["error"]["message"]
        wait_until(lambda: not client.catalog.stats()["running"], 2)


PROMPT, LESSON = [1, 2, 3, 4], [70, 80, 90, 100]


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    """Really trained: it teaches the model to follow PROMPT with LESSON."""
    folder, model, tokens = tmp_path_factory.mktemp("adapter"), load_model(tiny())[0], mx.array([PROMPT + LESSON])
    config = {"num_layers": 2, "lora_parameters": {"rank": 8, "scale": 0.5, "dropout": 0.1}}
    model.freeze()
    linear_to_lora_layers(model, 2, config["lora_parameters"])
    step = nn.value_and_grad(model, lambda: nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])[:, 3:].mean())
    optimizer = mlx.optimizers.Adam(3e-3)
    with hooks.uncompiled():
        for _ in range(100):
            optimizer.update(model, step()[1])
            mx.eval(model.parameters())
    mx.save_safetensors(str(folder / "adapters.safetensors"), dict(tree_flatten(model.trainable_parameters())))
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("bits", [None, 4])
def test_an_adapter_changes_the_output_as_in_mlx_lm_and_has_its_own_cache(tiny, adapter, tmp_path, kernels, bits):
    reference = load_model(tiny())[0]
    if bits:
        nn.quantize(reference, 64, bits)
    load_adapters(reference, str(adapter)).eval()
    with hooks.uncompiled():
        expected = [
            (token, scores[token].item()) for token, scores in generate_step(mx.array(PROMPT), reference, max_tokens=4)
        ]
    replies = []
    rounded = {"quantize": bits, "quantize_effort": "none"}
    for folder in (None, adapter):
        driven = Driven(tiny(), kernels, adapter=folder, cache_dir=tmp_path, cache_disk=10**8, **rounded)
        assert (driven.served.info.runner == "plan") == (kernels != "stock")
        replies.append(driven.run(PROMPT, 4))
        driven.close()
    base, adapted = replies
    assert (
        base.tokens != adapted.tokens == [token for token, _ in expected] == LESSON and adapted.usage.cached_tokens == 0
    )
    assert [each.value for each in adapted.logprobs] == pytest.approx([score for _, score in expected], abs=0.02)


@pytest.fixture(scope="module")
def other_adapter(adapter, tmp_path_factory):
    """It has another rank, and changes only the first layer."""
    folder = shutil.copytree(adapter, tmp_path_factory.mktemp("other"), dirs_exist_ok=True)
    tensors = {
        name: 3 * (tensor[:, :4] if name.endswith("_a") else tensor[:4])
        for name, tensor in mx.load(str(adapter / "adapters.safetensors")).items()
        if ".0." in name
    }
    mx.save_safetensors(str(folder / "adapters.safetensors"), tensors)
    return folder


@pytest.mark.parametrize("kernels", BACKENDS)
def test_named_adapters_share_a_batch_and_never_share_kv(tiny, adapter, other_adapter, script, tmp_path, kernels):
    folders = [None, adapter, other_adapter]
    alone = [Driven(tiny(), kernels, adapter=folder).run(PROMPT, 4) for folder in folders]
    assert len({tuple(reply.logprobs) for reply in alone}) == 3

    def together(*named):
        disk = {"cache_dir": tmp_path, "cache_disk": 10**8}
        driven = Driven(tiny(), kernels, adapters=tuple((each.name, each) for each in named), **disk)
        assert (driven.served.info.runner == "plan") == (kernels != "stock")
        replies = [driven.submit(PROMPT, 4, adapter=[None, *named].index(folder)) for folder in folders]
        driven.finish(*replies)
        driven.close()
        for reply, expected in zip(replies, alone, strict=True):
            assert_same(reply, expected, exact=False)
        return [reply.usage.cached_tokens for reply in replies]

    assert together(adapter, other_adapter) == [0, 0, 0]
    assert [1, 1, 1] in script.passes
    assert together(other_adapter, adapter) == [3, 3, 3]


def test_a_request_names_an_adapter_as_it_would_a_model(tiny, adapter):
    with warmlm.Model(tiny(), adapters={"lesson": adapter}) as model:
        client = Client(model.serve())
        ask = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0}
        taught, plain = (client.post("/completions", model=name, **ask) for name in ("lesson:latest", None))
        assert "lesson" in client.post("/completions", 404, model="leson", **ask)["error"]["message"]
        with warmlm.Model(tiny(), adapter=adapter) as only_adapter:
            lesson = only_adapter.complete(**ask).text
        assert (taught["model"], taught["choices"][0]["text"]) == ("lesson", lesson)
        assert plain["choices"][0]["text"] != lesson == model.complete(model="lesson", **ask).text
        assert client.get("/v1/models")["data"][1]["id"] == "lesson"


def test_an_adapter_for_another_model_is_refused(tiny, adapter):
    with pytest.raises(warmlm.StartupError, match="does not fit"):
        Driven(tiny(intermediate_size=64), adapter=adapter)
