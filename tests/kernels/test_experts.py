"""A mixture of experts that is larger than memory gives the same answers, from experts that it reads from disk."""

import errno
import gc
import json
import os
import shutil
import threading
import weakref
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from support.engines import BACKENDS, TIERS, Driven, assert_same, needs_kernels
from support.ggufs import byte_tokenizer, converted, random_blocks, write_gguf
from support.runners import tokens_of
from support.servers import in_process, user, wait_until
from support.tiny import build, config_of, write_model, write_tokenizer

from warmlm import machine
from warmlm.cli import main
from warmlm.errors import StartupError
from warmlm.inference import manager
from warmlm.inference.engines import base
from warmlm.inference.engines.decode.cost_model import CostModel
from warmlm.inference.events import Failure
from warmlm.inference.runners.base import Span
from warmlm.kernels import mapped
from warmlm.kernels.backend import native
from warmlm.kernels.experts.cache import ExpertCache
from warmlm.kernels.plan import record

PROMPT = "the quick brown fox jumps over the lazy dog, " * 2
MANY = {"num_hidden_layers": 4, "num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8}


@pytest.fixture
def short_of_memory(monkeypatch):
    """Return a function after which a model's experts stay on disk, with memory for a block and a half."""

    def begin():
        fit = ExpertCache.fit
        monkeypatch.setattr(base, "fits_whole", lambda *_: False)
        monkeypatch.setattr(
            ExpertCache, "fit", lambda cache, _: fit(cache, cache.least_slots // 2 * cache.slots.slot_bytes)
        )

    monkeypatch.setattr(mapped, "SMALLEST_FILE", 0)
    return begin


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*arguments, **settings):
        started.append(Driven(*arguments, threads=1, cache_dir=tmp_path / "cache", **settings))
        return started[-1]

    yield start
    for model in started:
        model.close()


def cache_of(model):
    return model.handle.memory.experts.cache


def fill_the_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))


def save(folder, tensors, config):
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps(config))
    return write_tokenizer(folder)


def hybrid(folder):
    return write_model(folder, "qwen3_next", **MANY)


def mlx_conversion(folder):
    model = build("glm4_moe_lite", **MANY)
    for layer in model.layers[1:]:
        layer.mlp.gate.weight = mx.random.normal(layer.mlp.gate.weight.shape)
    nn.quantize(model, 32, 4, class_predicate=lambda path, layer: "switch_mlp." in path and "weight" in layer)
    config = config_of("glm4_moe_lite", **MANY, quantization={"group_size": 32, "bits": 4})
    return save(folder, dict(tree_flatten(model.parameters())), config)


def one_tensor_for_each_expert(folder):
    tensors = {}
    for name, array in tree_flatten(build("qwen3_moe", **MANY).parameters()):
        each = {name.replace("switch_mlp", f"experts.{index}"): array[index] for index in range(8)}
        tensors |= each if "switch_mlp" in name else {name: array}
    return save(folder, tensors, config_of("qwen3_moe", **MANY))


def gpt_oss_as_published(folder):
    """It has a sliding window, biases, and MXFP4 blocks in which the gate's and the up projection's rows alternate."""
    tensors = dict(tree_flatten(build("gpt_oss", **MANY).parameters()))
    for layer in range(4):
        prefix = f"model.layers.{layer}.mlp.experts"
        parts = {name: tensors.pop(f"{prefix}.{name}_proj.weight") for name in ("gate", "up", "down")}
        joined = mx.stack([parts["gate"], parts["up"]], axis=2).flatten(1, 2)
        for name, weight in (("gate_up", joined), ("down", parts["down"])):
            codes, scales = mx.quantize(weight, mode="mxfp4")
            tensors[f"{prefix}.{name}_proj_blocks"] = codes.view(mx.uint8).reshape(*scales.shape, 16)
            tensors[f"{prefix}.{name}_proj_scales"] = scales
            tensors[f"{prefix}.{name}_proj_bias"] = mx.random.normal(weight.shape[:2]) / 10
        for name in parts:
            del tensors[f"{prefix}.{name}_proj.bias"]
    return save(folder, tensors, config_of("gpt_oss", **MANY, quantization_config={"quant_method": "mxfp4"}))


def gguf_file(folder):
    keys, tensors = converted("qwen3_moe", "qwen3moe")
    for seed, (name, tensor) in enumerate(tensors.items()):
        if name.endswith("_exps.weight"):
            kind = "Q8_0" if "blk.0.ffn_down" in name else "Q4_0"
            tensors[name] = (kind, random_blocks(kind, tensor.shape, seed))
        elif name in ("token_embd.weight", "output.weight"):
            tensors[name] = np.resize(tensor, (320, tensor.shape[1]))
    keys["context_length"] = 4096
    return write_gguf(folder / "model.gguf", "qwen3moe", keys, tensors, byte_tokenizer(write_tokenizer(folder)))


def answers(model):
    """Three replies that are decoded together, and a later turn that starts from the prefix cache."""
    replies = [model.submit(prompt) for prompt in (PROMPT, "a", "zebra crossing")]
    model.finish(*replies)
    later = model.run(PROMPT + "and then")
    return [*replies, later]


@pytest.mark.parametrize("way", ["packed copy", "short disk", "graph"])
@pytest.mark.parametrize("write", [hybrid, mlx_conversion, one_tensor_for_each_expert, gpt_oss_as_published, gguf_file])
def test_the_answers_are_those_of_the_resident_model(write, way, tmp_path, start, short_of_memory, monkeypatch):
    kernels = "stock" if way == "graph" else BACKENDS[0]
    if kernels == "stock":  # Its sums depend on the shapes, so the chunks must not depend on the clock.
        monkeypatch.setattr(CostModel, "chunk_tokens", lambda *_, **__: 256)
    path = write(tmp_path)
    if way == "short disk":
        fill_the_disk(monkeypatch)
    resident = start(path, kernels, device="cpu")
    expected = answers(resident)
    assert not resident.handle.memory.experts
    short_of_memory()
    model = start(path, kernels, device="cpu")
    for ours, theirs in zip(answers(model), expected, strict=True):
        assert_same(ours, theirs, exact=True)
    cache = cache_of(model)
    assert cache.counts.missed > cache.experts
    assert cache.nbytes <= cache.capacity * cache.slots.slot_bytes < cache.experts * cache.slots.slot_bytes
    assert model.served.info.runner == resident.served.info.runner
    assert len(list(tmp_path.glob("cache/packed/*"))) == (way == "packed copy" and bool(TIERS))


@needs_kernels
def test_drafts_and_quantising_change_nothing(tmp_path, start, short_of_memory):
    folder = write_model(tmp_path, "qwen3_moe", **MANY)
    expected = start(folder, quantize=4).run(PROMPT, 24)
    shutil.rmtree(tmp_path / "cache")
    short_of_memory()
    reply = start(folder, quantize=4, draft=str(folder)).run(PROMPT, 24)
    assert_same(reply, expected, exact=True)


@pytest.mark.parametrize("kernels", BACKENDS)
def test_a_long_prompt_is_one_chunk_that_reads_each_expert_once_at_most(kernels, tmp_path, start, short_of_memory):
    short_of_memory()
    model = start(write_model(tmp_path, "qwen3_moe", **MANY), kernels)
    cache = cache_of(model)
    before = cache.counts.read_bytes
    model.run("".join(chr(33 + token % 90) for token in tokens_of(600)), 1)
    last_token = 1 / 4  # the graph gives it a pass of its own
    assert (
        0
        < cache.counts.read_bytes - before
        <= (1 + last_token * (kernels == "stock")) * model.handle.memory.experts.total_bytes
    )


def test_the_graph_waits_once_for_each_block(tmp_path, start, short_of_memory, monkeypatch):
    short_of_memory()
    model = start(write_model(tmp_path, "qwen3_moe", **MANY), "stock")
    runner = model.engine.runner
    state = runner.new_state()
    runner.prefill(state, [1, 2, 3])
    chosen = cache_of(model).counts.chosen
    waits = []
    as_array, evaluate = np.array, mx.eval
    monkeypatch.setattr(np, "array", lambda *given, **options: waits.append(given) or as_array(*given, **options))
    monkeypatch.setattr(mx, "eval", lambda *arrays: waits.append(arrays) or evaluate(*arrays))
    runner.run([Span(state, [4], 1)])
    assert sum(isinstance(given[0], mx.array) for given in waits) == 4
    assert cache_of(model).counts.chosen - chosen == 4 * 2


@needs_kernels
def test_the_shared_expert_runs_while_the_others_are_read(tmp_path, start, short_of_memory, monkeypatch):
    programs = []
    place_buffers = record.place_buffers
    monkeypatch.setattr(record, "place_buffers", lambda *given: programs.append(given[0]) or place_buffers(*given))
    short_of_memory()
    start(write_model(tmp_path, "qwen3_next", **MANY, shared_expert_intermediate_size=160))
    (program,) = programs
    request = next(index for index, step in enumerate(program.steps) if native().is_request(step.op))
    later = program.steps[request + 1 :]
    chosen = program.steps[request].inputs[0]
    shared_down = next(index for index, step in enumerate(later) if [each.width for each in step.inputs] == [160])
    assert shared_down < next(index for index, step in enumerate(later) if chosen in step.inputs)


@needs_kernels
def test_a_plan_guesses_the_next_blocks_experts_with_its_router(tmp_path, start, short_of_memory, monkeypatch):
    tensors = dict(tree_flatten(build("gpt_oss", **MANY).parameters()))
    tensors["model.embed_tokens.weight"] *= 1000  # so that the layers hardly change it, and the guesses are right
    short_of_memory()
    model = start(save(tmp_path, tensors, config_of("gpt_oss", **MANY)))
    calls = []
    request = ExpertCache.request
    monkeypatch.setattr(ExpertCache, "request", lambda cache, *given: calls.append(given) or request(cache, *given))
    model.engine.runner.run([Span(model.engine.runner.new_state(), [5], 1)])
    requests = [call for call in calls if len(call) == 3]
    assert [sorted(guesses) for *_, guesses in requests] == [
        *(list(np.flatnonzero(uses)) for _, uses, _ in requests[1:]),
        [],
    ]


def cut_short(path, monkeypatch):
    os.truncate(path, path.stat().st_size - 200_000)


def flip_bits(path, monkeypatch):
    with path.open("r+b") as file:
        file.seek(-400_000, os.SEEK_END)
        file.write(bytes(390_000))


def break_the_disk(path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "preadv", fail)


@needs_kernels
@pytest.mark.parametrize(
    ("harm", "cause"), [(cut_short, "cut short"), (flip_bits, "damaged"), (break_the_disk, "Input/output error")]
)
def test_a_failed_read_fails_the_request_with_its_cause_and_the_next_is_served(
    harm, cause, tmp_path, short_of_memory, monkeypatch
):
    short_of_memory()
    with in_process(write_model(tmp_path, "qwen3_moe", **MANY), threads=1, cache_dir=tmp_path / "cache") as client:
        (path,) = tmp_path.glob("cache/packed/*")
        path.chmod(0o600)
        with monkeypatch.context() as patch:
            harm(path, patch)
            message = client.chat(500, messages=[user(PROMPT)], max_tokens=40)["error"]["message"]
        assert cause in message
        assert str(tmp_path) not in message
        assert client.chat(messages=[user(PROMPT)], max_tokens=40)["choices"]


def test_a_failed_read_in_the_graph_fails_only_that_models_request(tmp_path, start, short_of_memory, monkeypatch):
    short_of_memory()
    folder = write_model(tmp_path, "qwen3_moe", **MANY)
    model = start(folder, "stock")
    other = start(tiny_llama(tmp_path), "stock", manager=model.manager)
    break_the_disk(None, monkeypatch)
    failed, served = model.submit(PROMPT), other.submit(PROMPT)
    while not (failed.ended and served.ended):
        model.manager.turn()
    assert isinstance(failed.events[-1], Failure)
    assert "Input/output error" in str(failed.events[-1].error)
    assert len(served.tokens) == 8


def tiny_llama(folder):
    (folder / "other").mkdir()
    return write_model(folder / "other", "llama")


@pytest.mark.parametrize("kernels", BACKENDS)
def test_another_models_reply_goes_on_during_a_long_pass(kernels, tmp_path, start, short_of_memory, monkeypatch):
    short_of_memory()
    model = start(write_model(tmp_path, "qwen3_moe", **MANY), kernels)
    other = start(tiny_llama(tmp_path), manager=model.manager)
    expected = model.run(PROMPT, 1, cache_salt="alone"), other.run("a", 3, cache_salt="alone")
    monkeypatch.setattr(manager, "_LONGEST_STRETCH", 0)
    long, short = model.submit(PROMPT, 1), other.submit("a", 3)
    model.manager._step(model.handle)
    assert short.tokens
    other.finish(short)
    model.finish(long)
    assert_same(long, expected[0], exact=kernels != "stock")
    assert_same(short, expected[1], exact=bool(TIERS))


def test_the_experts_give_way_to_the_kv_cache(tmp_path, start, monkeypatch):
    monkeypatch.setattr(base, "fits_whole", lambda *_: False)
    model = start(write_model(tmp_path, "qwen3_moe", **MANY))
    cache, memory = cache_of(model), model.handle.memory
    expected = model.run(PROMPT, cache_salt="first")
    assert cache.nbytes > 2 * cache.least_slots * cache.slots.slot_bytes
    memory.usable -= model.manager.budget.free(memory) - 10 * cache.slots.slot_bytes
    reply = model.submit(PROMPT)
    model.engine.step()
    held = cache.nbytes - cache.least_slots * cache.slots.slot_bytes
    assert memory.reserved
    assert held <= max(0, model.manager.budget.free(memory) - memory.cached)
    assert_same(model.finish(reply), expected, exact=bool(TIERS))


@pytest.mark.parametrize("kernels", BACKENDS)
def test_an_unload_ends_the_readers_and_closes_the_files(kernels, tmp_path, start, short_of_memory):
    short_of_memory()
    gc.collect()
    model = start(write_model(tmp_path, "qwen3_moe", **MANY), kernels)
    model.run("a")
    slots = weakref.ref(cache_of(model).slots)
    model.close()
    gc.collect()
    assert slots() is None
    wait_until(lambda: not any(thread.name == "warmlm-experts" for thread in threading.enumerate()), 10)


def test_the_log_health_and_ps_say_that_experts_are_on_disk(tmp_path, short_of_memory, caplog, capsys):
    short_of_memory()
    with in_process(write_model(tmp_path, "qwen3_moe", **MANY), threads=1, cache_dir=tmp_path / "cache") as client:
        report = client.get("/health")["experts_on_disk"]
        main(["ps", "--port", str(client.address[1])])
    assert report["total_bytes"] == 4 * 8 * 3 * 64 * 64 * 4
    assert report["memory_bytes"] == report["total_bytes"] * 12 // 32
    assert report["tokens_per_second"] > 0
    assert "read from disk as they are chosen" in caplog.text
    assert "of experts from disk" in capsys.readouterr().out


def test_experts_that_no_file_holds_as_they_run_are_refused_with_advice(tmp_path, start, short_of_memory):
    short_of_memory()
    with pytest.raises(StartupError, match="GGUF file or an MLX conversion"):
        start(write_model(tmp_path, "qwen3_moe", **MANY), "stock", quantize=4)


def test_a_real_limit_decides_whether_the_experts_stay_on_disk(tmp_path, start, monkeypatch):
    monkeypatch.setattr(machine, "own_bytes", lambda: 1)
    folder = write_model(tmp_path, "qwen3_moe", **MANY)  # 1.6 MB of experts, and 0.4 MB of other weights

    def with_room(nbytes):
        monkeypatch.setattr(manager, "usable_memory", lambda _: nbytes)
        return start(folder, max_seq_len=64)

    assert not with_room(20_000_000).handle.memory.experts
    assert len(with_room(1_900_000).run("a").tokens) == 8
    with pytest.raises(StartupError, match="leaves out 1 MB of experts"):
        with_room(500_000)
