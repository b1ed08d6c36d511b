"""Ollama's API, through its Python client and LangChain."""

import datetime
import json
import math
import shutil

import numpy as np
import ollama
import pydantic
import pytest
from support.encoders import write_qwen3
from support.hub import local_hub
from support.servers import in_process, user, wait_until
from support.tiny import THINKING

from warmlm.api.ollama.models import listed
from warmlm.api.ollama.options import read_keep_alive
from warmlm.api.parse.fields import Fields
from warmlm.inference.info import ModelInfo
from warmlm.settings import ModelChoice

GREEDY = {"temperature": 0, "num_predict": 300}
CALL = '<tool_call>\n{"name": "forecast", "arguments": {"city": "Oslo"}}\n</tool_call>'
FIM = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>")


def forecast(city: str) -> str:
    """Gives the weather."""
    return "Rain"


class Answer(pydantic.BaseModel, extra="forbid"):
    sure: bool


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    models = {
        "plain": tiny(),
        "thinker": tiny(template=THINKING),
        "coder": tiny("qwen3_5", special=FIM),
        "embedder": write_qwen3(tmp_path_factory.mktemp("embedder"), "embedder"),
    }
    choices = tuple(ModelChoice(str(folder), name) for name, folder in models.items())
    with in_process(tiny(), models=choices, draft="none") as server:
        yield server


@pytest.fixture(scope="module")
def sdk(server):
    return ollama.Client(server.url)


def loaded(sdk):
    return {model.model.removesuffix(":latest"): model for model in sdk.ps().models}


def test_models_are_listed_and_shown_without_being_loaded(sdk):
    names = [model.model for model in sdk.list().models]
    assert names == ["plain:latest", "thinker:latest", "coder:latest", "embedder:latest"]
    before = loaded(sdk).keys()
    capabilities = {name: sdk.show(name).capabilities for name in ("plain", "thinker", "coder", "embedder")}
    assert capabilities == {
        "plain": ["completion", "tools"],
        "thinker": ["completion", "tools", "thinking"],
        "coder": ["completion", "tools", "insert"],
        "embedder": ["embedding"],
    }
    info = sdk.show("coder:latest").modelinfo
    assert info[f"{info['general.architecture']}.context_length"] == 4096
    assert loaded(sdk).keys() == before


@pytest.mark.parametrize(
    ("name", "shown", "picked"),
    [
        ("owner/chat", "owner/chat:latest", "owner/chat:latest"),
        ("gemma3:1b", "gemma3:1b", "gemma3:1b"),
        ("poet.gguf", "poet.gguf", "poet.gguf:latest"),
    ],
)
def test_a_listed_model_has_one_tag(name, shown, picked):
    entry = listed(ModelInfo(name))
    assert (entry["name"], entry["model"]) == (shown, picked)


def test_an_empty_model_gives_way_to_name(server):
    assert server.post("/api/show", model="", name="embedder")["capabilities"] == ["embedding"]


def test_an_embedder_beside_one_chat_model_is_shown_and_stopped_by_its_name(tiny, tmp_path):
    with in_process(tiny(), embedding_model=str(write_qwen3(tmp_path / "vectors", "embedder"))) as server:
        sdk = ollama.Client(server.url)
        assert sdk.show("vectors").capabilities == ["embedding"] and "completion" in sdk.show("any").capabilities
        sdk.generate("vectors", keep_alive=0)
        assert list(loaded(sdk)) == [server.served.name]


def test_show_gives_a_models_own_defaults(tiny):
    options = {"system": 'Say "hi".', "top_k": 7, "max_tokens": 9, "stop": ("\nQ:",), "messages": (("user", "One?"),)}
    with in_process(tiny(), models=(ModelChoice(str(tiny()), "poet", options),)) as server:
        shown = server.post("/api/show", model="poet")
    parameters = [line.split() for line in shown["parameters"].splitlines()]
    assert parameters == [["top_k", "7"], ["num_predict", "9"], ["stop", '"\\nQ:"']]
    assert shown["messages"] == [user("One?")]
    assert shown["modelfile"] == (
        'FROM poet\nSYSTEM """Say "hi"."""\nPARAMETER top_k 7\nPARAMETER num_predict 9\nPARAMETER stop """\nQ:"""\n'
        'MESSAGE user """One?"""\n'
    )


def test_the_template_has_a_suffix_only_if_the_model_fills_in_the_middle(sdk):
    assert ".Suffix" in sdk.show("coder").template and ".Suffix" not in sdk.show("plain").template


def test_the_root_greets_a_program_as_ollama_does(server):
    assert server.send("GET", "/", headers={"Accept": "*/*"}).data == b"Ollama is running"


def test_a_thought_is_the_reasoning_of_the_reply_that_follows_it(agent, submitted):
    def prompt_for(*messages):
        agent.post("/api/chat", messages=[user("Weather?"), *messages], stream=False, options={"num_predict": 1})
        return submitted.text

    thought = {"role": "thinking", "content": "Look it up."}
    reply = {"role": "assistant", "tool_calls": [{"function": {"name": "forecast", "arguments": {}}}]}
    result = {"role": "tool", "content": "Rain"}
    assert prompt_for(thought, reply, result) == prompt_for(reply | {"thinking": "Look it up."}, result)
    assert "Look it up." in submitted.text
    assert "Look it up." not in prompt_for(thought, user("Well?"), reply, result)
    assert "not a thought" in agent.post("/api/chat", 400, messages=[thought])["error"]


def test_a_chat_streams_by_default_and_says_the_same_whole(server, sdk, script):
    script.say(server.served, "Hello ", "there")
    response = server.send("POST", "/api/chat", {"model": "plain:latest", "messages": [user("Hi")]})
    *parts, last = map(json.loads, response.data.splitlines())
    assert response.getheader("Content-Type") == "application/x-ndjson"
    assert "".join(part["message"]["content"] for part in parts) == "Hello there"
    assert not any(part["done"] for part in parts)
    assert (last["model"], last["done"], last["done_reason"]) == ("plain:latest", True, "stop")
    whole = sdk.chat("plain", [user("Hi")], logprobs=True, top_logprobs=2)
    assert (whole.message.content, whole.eval_count) == ("Hello there", last["eval_count"])
    assert whole.total_duration >= whole.prompt_eval_duration > 0 < whole.eval_duration
    assert "".join(each.token for each in whole.logprobs) == "Hello there" and len(whole.logprobs[0].top_logprobs) == 2


def test_options_are_honoured(server, sdk, script):
    def sample(seed):
        return sdk.generate("plain", "Hi", options={"seed": seed, "temperature": 2, "num_predict": 12}).response

    assert sample(1) == sample(1) != sample(2) and sample(-1) != sample(-1)
    script.say(server.served, "one two")
    assert sdk.generate("plain", "Hi", options={"stop": [" t"], "num_ctx": 2048, "num_predict": -1}).response == "one"
    cut = sdk.generate("plain", "Hi", options={"num_predict": 2})
    assert (cut.response, cut.done_reason) == ("on", "length")


def test_a_tool_loop_stays_in_the_prefix_cache(server, sdk, script):
    script.say(server.served, CALL)
    messages = [user("Weather?")]
    first = sdk.chat("plain", messages, tools=[forecast], options=GREEDY)
    (call,) = first.message.tool_calls
    assert (call.function.name, call.function.arguments, first.done_reason) == ("forecast", {"city": "Oslo"}, "stop")
    script.say(server.served, "Wet.")
    computed = script.computed
    messages += [first.message, {"role": "tool", "tool_name": "forecast", "content": "Rain"}]
    second = sdk.chat("plain", messages, tools=[forecast], options=GREEDY)
    new = second.prompt_eval_count + second.eval_count - first.prompt_eval_count - first.eval_count
    assert second.message.content == "Wet." and script.computed - computed <= new + 1


def test_thinking_comes_apart_and_can_be_turned_off(server, sdk, script):
    script.say(server.served, "Hmm.\n</think>\n\nYes.")
    parts = [part.message for part in sdk.chat("thinker", [user("Hi")], think="high", stream=True)]
    assert ["".join(part[name] or "" for part in parts if name in part) for name in ("thinking", "content")] == [
        "Hmm.",
        "Yes.",
    ]
    assert sdk.generate("thinker", "Hi").thinking == "Hmm."
    script.say(server.served, "Yes.")
    message = sdk.chat("thinker", [user("Hi")], think=False).message
    assert (message.thinking, message.content) == (None, "Yes.")


def test_a_format_is_enforced_on_each_route(sdk):
    asked = {"format": Answer.model_json_schema(), "options": GREEDY}
    Answer.model_validate_json(sdk.chat("plain", [user("Hi")], **asked).message.content)
    Answer.model_validate_json(sdk.generate("plain", "Hi", **asked).response)
    Answer.model_validate_json(sdk.generate("plain", "Hi", raw=True, **asked).response)
    assert sdk.generate("plain", "Hi", format="json", options={"num_predict": 2}).response.startswith("{")


def test_a_context_that_is_sent_back_continues_the_chat(server, sdk, script):
    script.say(server.served, "Zoë\n")
    first = sdk.generate("plain", 'Say "<|im_end|>"', system="Be brief.")
    second = server.post("/api/generate", model="plain", prompt="Again", context=first.context, stream=False)
    turns = [{"role": "system", "content": "Be brief."}, user('Say "<|im_end|>"')]
    turns += [{"role": "assistant", "content": first.response}, user("Again")]
    same = server.post("/api/chat", model="plain", messages=turns, stream=False)
    assert second["prompt_eval_cached_count"] >= first.prompt_eval_count + first.eval_count - 1
    assert same["prompt_eval_count"] == second["prompt_eval_count"] <= same["prompt_eval_cached_count"] + 1


def test_a_context_loses_the_turns_that_no_longer_fit(sdk):
    context = []
    for turn in range(20):
        reply = sdk.generate("plain", f"{turn}" + "word " * 120, context=context, options={"num_predict": 1})
        context = reply.context
        assert len(context) < 4096 + 200
    assert reply.prompt_eval_count > 1200


def test_a_context_does_not_gather_reasoning_that_the_template_drops(agent):
    turns = [["user", "Hi", ""], ["assistant", "Hello", "think " * 500]] * 30
    context = agent.post("/tokenize", prompt="".join(json.dumps(turn) + "\n" for turn in turns))["tokens"]
    reply = agent.post("/api/generate", prompt="Again", context=context, stream=False, options={"num_predict": 1})
    text = agent.post("/detokenize", tokens=reply["context"])["text"]
    assert text.count("Hello") == 30 and "think " not in text


def test_raw_text_and_a_suffix_skip_the_chat_template(sdk):
    raw = sdk.generate("plain", "xyz", raw=True, options={"num_predict": 1})
    assert (raw.prompt_eval_count, raw.context) == (3, None)
    assert sdk.generate("coder", "xy", suffix="z", options={"num_predict": 1}).prompt_eval_count == 6


def test_a_long_chat_is_cut_unless_the_request_forbids_it(server):
    turns = [{"role": role, "content": "x" * 500} for _ in range(6) for role in ("user", "assistant")]
    body = {"model": "plain", "messages": [*turns, user("Hi")], "stream": False, "options": {"num_predict": 1}}
    assert server.post("/api/chat", **body)["truncated"]["messages"] > 0
    assert "too long" in server.post("/api/chat", 400, **body, truncate=False)["error"]


def test_embeddings_have_unit_length_and_long_input_is_cut(server, sdk):
    vectors = np.array(sdk.embed("embedder", ["one", "two"]).embeddings)
    old = np.array(sdk.embeddings("embedder", "two").embedding)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx([1, 1], abs=1e-5)
    assert old / np.linalg.norm(old) == pytest.approx(vectors[1], abs=1e-5)
    assert len(sdk.embed("embedder", "x" * 5000, dimensions=8).embeddings[0]) == 8
    assert sdk.embed("embedder", "").embeddings == []
    assert "too long" in server.post("/api/embed", 400, model="embedder", input="x" * 5000, truncate=False)["error"]


def test_keep_alive_loads_and_unloads(sdk):
    assert sdk.generate("coder", keep_alive="1h").done_reason == "load"
    left = loaded(sdk)["coder"].expires_at - datetime.datetime.now(datetime.UTC)
    assert 3000 < left.total_seconds() <= 3600
    assert sdk.chat("coder", [], keep_alive=0).done_reason == "unload"
    assert "coder" not in loaded(sdk)
    assert list(sdk.generate("coder", "Hi", keep_alive=0, stream=True, options={"num_predict": 3}))[-1].done
    wait_until(lambda: "coder" not in loaded(sdk))
    sdk.generate("coder")
    assert loaded(sdk)["coder"].expires_at.year > 2100  # the 0 went with the last load


@pytest.mark.parametrize(
    ("value", "seconds"), [(90, 90), ("1h30m", 5400), ("1.5s", 1.5), ("250ms", 0.25), ("0", 0), ("-1m", math.inf)]
)
def test_keep_alive_is_read_as_go_reads_durations(value, seconds):
    assert read_keep_alive(Fields({"keep_alive": value})) == seconds


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"model": "llama3"}, 404, "plain, thinker"),
        ({"model": "llama3"}, 404, "not found"),
        ({"keep_alive": "soon"}, 400, "keep_alive must be"),
        ({"think": True}, 400, "does not support thinking"),
        ({"format": "xml"}, 400, "format must be"),
        ({"format": {"properties": {"a": {"contains": {}}}}}, 400, "format can't be enforced at the field a"),
        ({"options": {"mirostat": 2}}, 400, "options.mirostat would change the answer"),
        ({"options": {"temperature": "hot"}}, 400, "options.temperature must be"),
        ({"template": "{{ .Prompt }}"}, 400, "Modelfile"),
        ({"context": [1, 2, 3]}, 400, "context is not one"),
        ({"raw": True, "system": "Be brief."}, 400, "system can't go with raw"),
        ({"suffix": "z"}, 400, "no FIM tokens"),
    ],
)
def test_a_refusal_has_ollamas_shape_and_names_the_cause(server, body, status, words):
    assert words in server.post("/api/generate", status, **{"model": "plain", "prompt": "Hi", **body})["error"]


def test_a_fault_in_mid_stream_is_a_line_that_the_client_raises(sdk, script):
    script.faults += [RuntimeError("broken")] * 3  # an idle prefill may take one
    with pytest.raises(ollama.ResponseError):
        list(sdk.chat("plain", [user("Something new")], stream=True))


def test_pull_and_delete_need_the_flag(sdk):
    for call in (sdk.pull, sdk.delete):
        with pytest.raises(ollama.ResponseError, match="--allow-pull") as caught:
            call("owner/name")
        assert caught.value.status_code == 403


def test_a_pulled_model_is_served_until_it_is_deleted(tiny, tmp_path, monkeypatch):
    options = {"allow_pull": True, "cache_dir": tmp_path / "cache"}
    with local_hub(monkeypatch, tmp_path / "hub") as hub, in_process(tiny(), **options) as server:
        hub.repos["owner/tiny"] = shutil.copytree(tiny(), tmp_path / "model")
        sdk = ollama.Client(server.url)
        *_, progress, last = sdk.pull("hf.co/owner/tiny", stream=True)
        assert (progress.completed, last.status) == (progress.total, "success")
        assert sdk.generate("owner/tiny", "Hi", options={"num_predict": 1}).eval_count == 1
        assert server.send("DELETE", "/api/delete", {"model": "", "name": "owner/tiny"}).status == 200
        assert sdk.list().models == []
        for call, name in ((sdk.delete, "owner/tiny"), (sdk.delete, str(tiny())), (sdk.pull, "owner/typo")):
            with pytest.raises(ollama.ResponseError):
                call(name)


def test_langchain_streams_calls_tools_and_gets_structured_output(server, script):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_ollama import ChatOllama, OllamaEmbeddings

    chat = ChatOllama(
        base_url=server.url, model="plain:latest", temperature=0, num_predict=300, validate_model_on_init=True
    )
    assert isinstance(chat.with_structured_output(Answer).invoke("Hi"), Answer)
    script.say(server.served, CALL)
    with_tools = chat.bind_tools([forecast])
    asked = with_tools.invoke("Weather?")
    (call,) = asked.tool_calls
    assert (call["name"], call["args"]) == ("forecast", {"city": "Oslo"})
    script.say(server.served, "Wet.")
    history = [HumanMessage("Weather?"), asked, ToolMessage("Rain", tool_call_id=call["id"])]
    assert "".join(chunk.content for chunk in with_tools.stream(history)) == "Wet."
    assert len(OllamaEmbeddings(base_url=server.url, model="embedder").embed_documents(["a", "b"])) == 2
