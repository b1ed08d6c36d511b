"""A model in Ollama's store is prompted and sampled as its Modelfile says."""

import hashlib
import json

import pytest
from support.ggufs import byte_tokenizer, converted, write_gguf
from support.servers import in_process, user
from support.templates import TEMPLATES, conversation

from warmlm.errors import RequestError, StartupError
from warmlm.inference.loaded import LoadedModel
from warmlm.models.checkpoint.tokenizer import load_tokenizer
from warmlm.models.store.resolver import open_checkpoint
from warmlm.settings import Settings

LEGACY = "{{ if .System }}Rules: {{ .System }}\n{{ end }}Asked: {{ .Prompt }}\nTold: {{ .Response }}\n"
GO_WITH_TOOLS = (
    "{{ range .Tools }}{{ . }}{{ end }}{{ range .Messages }}[{{ .Role }}]{{ .Content }}{{ range .ToolCalls }}"
    '<tool_call>\n{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n</tool_call>'
    "{{ end }}{{ end }}"
)


@pytest.fixture
def store(tiny, tmp_path, monkeypatch):
    """Gives a function that puts the model `poet` into a store, with these layers."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()

    def blob(role, content):
        data = (
            content
            if isinstance(content, bytes)
            else (content if isinstance(content, str) else json.dumps(content)).encode()
        )
        digest = hashlib.sha256(data).hexdigest()
        (tmp_path / f"blobs/sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.ollama.image.{role}", "digest": f"sha256:{digest}"}

    def create(jinja=None, config=None, adds_start=False, **layers):
        keys, tensors = converted("llama", "llama")
        metadata = byte_tokenizer(tiny())
        size = len(metadata["tokenizer.ggml.tokens"])
        tensors |= {name: each.repeat(4, 0)[:size] for name, each in tensors.items() if len(each) == 96}
        del metadata["tokenizer.chat_template"]
        metadata |= {"tokenizer.chat_template": jinja} if jinja else {}
        if adds_start:
            start = metadata["tokenizer.ggml.tokens"].index("<|im_start|>")
            metadata |= {"tokenizer.ggml.bos_token_id": start, "tokenizer.ggml.add_bos_token": True}
        weights = write_gguf(tmp_path / "model.gguf", "llama", keys | {"context_length": 2048}, tensors, metadata)
        listed = [blob(role, content) for role, content in {"model": weights.read_bytes(), **layers}.items()]
        manifest = tmp_path / "manifests/registry.ollama.ai/library/poet/latest"
        manifest.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"layers": listed, "config": blob("config", config or {})}))
        return "poet"

    return create


def prompt_of(name, **settings):
    template = load_tokenizer(open_checkpoint(name), Settings(**settings)).template
    return template.apply(conversation(("user", "Hi")))


@pytest.mark.parametrize(
    ("layers", "start"),
    [
        ({"template": LEGACY}, "Asked: Hi\nTold: "),
        ({"template": LEGACY, "adds_start": True}, "<|im_start|>Asked: Hi"),
        ({"template": "<|im_start|>" + LEGACY, "adds_start": True}, "<|im_start|>Asked: Hi"),
        ({"template": LEGACY, "jinja": "J {{ messages[0].content }}"}, "Asked: Hi"),
        ({"template": LEGACY, "jinja": TEMPLATES["hermes"]}, "<|im_start|>user"),
        ({"template": GO_WITH_TOOLS, "jinja": TEMPLATES["hermes"]}, "[user]Hi"),
        ({"template": "{{ .Prompt }}", "jinja": "J {{ messages[0].content }}"}, "J Hi"),
        ({"template": LEGACY, "jinja": "J {{ messages[0].content }}", "config": {"renderer": "new"}}, "J Hi"),
        ({"template": "{{ .Prompt }}", "config": {"renderer": "gemma4"}}, "<bos><|turn>user\nHi"),
    ],
)
def test_the_template_is_the_one_that_ollama_would_choose(store, layers, start):
    assert prompt_of(store(**layers)).startswith(start)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"template": "a\n{{ if .Prompt }}"}, "can't be read"),
        ({"template": "Only this."}, "leaves the user's message out"),
        ({"template": "{{ .Prompt }}", "config": {"renderer": "new"}}, "built into Ollama, 'new'"),
    ],
)
def test_a_template_that_cannot_be_read_refuses_chat_until_another_is_given(store, tmp_path, layers, cause):
    with pytest.raises(RequestError, match=f"{cause}.*--chat-template"):
        prompt_of(store(**layers))
    (tmp_path / "own.jinja").write_text("J {{ messages[0].content }}")
    assert prompt_of("poet", chat_template=tmp_path / "own.jinja") == "J Hi"


def test_the_system_prompt_the_messages_and_the_parameters_apply_unless_a_request_has_its_own(store, monkeypatch):
    requests = []
    submit = LoadedModel.submit
    monkeypatch.setattr(LoadedModel, "submit", lambda *args: requests.append(args[1]) or submit(*args))
    parameters = {"temperature": 0.5, "seed": 7, "stop": ["Asked:"], "num_predict": 3, "num_ctx": 512}
    parameters |= {"repeat_penalty": 1.2, "repeat_last_n": 9, "num_gpu": 1}
    examples = [user("One?"), {"role": "assistant", "content": "Two."}]
    name = store(template=LEGACY, system="Rhyme.", messages=examples, params=parameters)
    with in_process(name) as client:
        assert client.post("/api/show", model=name)["system"] == "Rhyme."
        assert client.get("/v1/models")["data"][0]["max_model_len"] == 512
        endless = {"messages": [user("Hi")], "ignore_eos": True}
        assert client.post("/v1/chat/completions", **endless)["usage"]["completion_tokens"] == 3
        client.post("/api/chat", messages=[user("Hi")], stream=False)
        own = {"stop": ["Asked: Hi"], "num_predict": 5, "seed": 1, "repeat_last_n": 4, "ignore_eos": True}
        reply = client.post("/api/generate", system="Be brief.", prompt="Hi", options=own, stream=False)
        texts = [client.served.prompter.vocabulary.decode(request.prompts[0].tokens) for request in requests]
    turns = "Asked: One?\nTold: Two.\nAsked: Hi\nTold: "
    assert texts == [f"Rules: Rhyme.\n{turns}"] * 2 + [f"Rules: Be brief.\n{turns}"] and reply["eval_count"] == 5
    sampled = [(each.stop, each.sampling.seed, each.sampling.repetition_context_size) for each in requests]
    assert sampled == [(("Asked:",), 7, 9)] * 2 + [(("Asked: Hi",), 1, 4)]
    assert {(each.sampling.temperature, each.sampling.repetition_penalty) for each in requests} == {(0.5, 1.2)}


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"params": {"mirostat": 2}}, "sets mirostat"),
        ({"params": {"num_ctx": "many"}}, "num_ctx"),
        ({"messages": [{"role": "pirate"}]}, "MESSAGE"),
        ({"system": b"caf\xe9"}, "is not UTF-8 text"),
    ],
)
def test_a_modelfile_that_cannot_be_honoured_is_refused_with_the_cause(store, layers, cause):
    with pytest.raises(StartupError, match=cause):
        open_checkpoint(store(**layers))
