import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.servers import REAL_MODEL, wait_until

COMMAND = [sys.executable, "-m", "warmlm", "bridge"]


class Bridge(subprocess.Popen):
    def __init__(self, *flags, **environment):
        super().__init__(
            [*COMMAND, *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment
        )
        assert self.read() == {"id": "__init__", "result": {"ready": True, "pid": self.pid}}

    def write(self, data):
        self.stdin.write(data + b"\n")
        self.stdin.flush()

    def send(self, name, method, **params):
        self.write(json.dumps({"id": name, "method": method, "params": params}).encode())

    def read(self):
        return json.loads(self.stdout.readline())

    def outcome(self, name):
        """The last message about `name`. `self.tokens` gets the token events that came before it."""
        self.tokens = []
        while (message := self.read())["id"] != name or message.get("event") == "token":
            self.tokens += [message] * (message.get("event") == "token")
        return message.get("result") or message.get("data") or message["error"]["message"]

    def call(self, method, **params):
        self.send("call", method, **params)
        return self.outcome("call")


@pytest.fixture(scope="module")
def bridge(tiny):
    with Bridge() as bridge:
        assert bridge.call("tokenize", text="a") == "No model loaded" == bridge.call("generate", prompt="a")
        assert bridge.call("load", model=str(tiny()), vlm="false") == {
            "loaded": True,
            "model": str(tiny()),
            "vlm": False,
        }
        yield bridge
    assert bridge.returncode == 0


def test_the_plain_calls(bridge, tiny):
    assert bridge.call("health").keys() >= {"ok", "mlx_lm"}
    assert bridge.call("detokenize", **bridge.call("tokenize", text="é the")) == {"text": "é the"}
    messages = [{"role": "user", "content": "Hi"}]
    assert bridge.call("apply_chat_template", messages=messages, add_generation_prompt=False, other=1) == {
        "text": "<|im_start|>user\nHi<|im_end|>\n"
    }
    info = bridge.call("get_info")
    assert (info["model"], info["loaded"]) == (str(tiny()), True) and info["peak_memory"] >= info["active_memory"] > 0


def test_generate(bridge):
    first = bridge.call("generate", prompt="Hello", max_tokens=30)
    assert (
        first["text"] == "".join(each["data"]["token"] for each in bridge.tokens)
        and bridge.tokens[0]["data"]["token_id"] >= 0
    )
    again = bridge.call("generate", prompt="Hello", max_tokens=30, stop=first["text"][2:4])
    assert (again["text"], again["finish_reason"], again["cached_tokens"], again["interrupted"]) == (
        first["text"].partition(first["text"][2:4])[0],
        "stop",
        4,
        False,
    )
    assert "image" in bridge.call("generate", prompt="Hello", image=["a.png"])


def test_mlx_lms_meanings_of_the_options(bridge):
    def text(**options):
        return bridge.call("generate", prompt="abcdefghij" * 8, max_tokens=60, ignore_eos=True, **options)["text"]

    assert text(repetition_penalty=0) == text() == text(max_kv_size=4)
    penalised = text(repetition_penalty=9)
    assert penalised == text(repetition_penalty=9, repetition_context_size=20)
    assert penalised != text(repetition_penalty=9, repetition_context_size=0)
    endless = bridge.call("generate", prompt="x" * 3700, max_tokens=-1, ignore_eos=True)
    assert endless["generation_tokens"] == 4096 - 3700


def test_a_reply_runs_past_max_kv_size(bridge):
    result = bridge.call("generate", prompt="Hello", max_kv_size=8, max_tokens=9, ignore_eos=True)
    assert result["generation_tokens"] == 9


def test_apply_chat_template_takes_the_arguments_of_transformers(bridge):
    def apply(**arguments):
        return bridge.call("apply_chat_template", messages=messages, **arguments)

    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hel"}]
    assert apply()["text"].endswith("Hel<|im_end|>\n<|im_start|>assistant\n")
    assert apply(continue_final_message=True, tokenize=False, return_dict=False)["text"].endswith("assistant\nHel")
    assert "add_generation_prompt" in apply(continue_final_message=True, add_generation_prompt=True)
    own = "{% for m in messages %}{{ m.content }}{% endfor %}{{ documents[0].text if documents }}{{ mark }}"
    assert apply(chat_template=own, documents=[{"text": "doc"}], mark="!") == {"text": "HiHeldoc!"}
    assert "template" in apply(chat_template="{% if")
    tokens = bridge.call("tokenize", text=apply()["text"])["tokens"]
    assert apply(tokenize=True)["tokens"] == tokens
    assert apply(tokenize=True, truncation=True, max_length=3)["tokens"] == tokens[:3]


def test_generations_run_together_and_can_be_cancelled_in_prefill_too(bridge):
    endless = {"max_tokens": 4000, "ignore_eos": True}
    bridge.send(1, "generate", prompt="a", **endless)
    bridge.send(2, "generate", prompt="xyz" * 1000, **endless)
    bridge.send(None, "cancel", request_id=2)
    assert bridge.outcome(2)["interrupted"]
    assert bridge.call("generate", prompt="b", max_tokens=2)["generation_tokens"] == 2
    bridge.send(None, "cancel", request_id=1)
    result = bridge.outcome(1)
    assert result["interrupted"] and 0 < result["generation_tokens"] < 4000


@pytest.mark.parametrize("line", [b"{oops", b"[]", b'{"id": []}', b"\xff", b"x" * (2**25 + 1)], ids=range(5))
def test_a_bad_line_gets_an_error_and_the_next_is_served(bridge, line):
    bridge.write(b"\r\n" + line)
    assert bridge.read()["error"]["message"].startswith("Invalid JSON: ")
    assert bridge.call("dance") == "Unknown method: dance"


def test_a_failed_load_leaves_a_working_bridge_and_the_disk_waits_to_be_asked(tiny, tmp_path):
    def cached(prompt):
        return bridge.call("generate", prompt=prompt, max_tokens=1)["cached_tokens"]

    with Bridge(WARMLM_CACHE_DIR=str(tmp_path)) as bridge:
        assert "adapter_config.json" in bridge.call("load", model=str(tiny()), adapter_path="/nowhere")
        bridge.call("load", model=str(tiny()))
        assert "no folder" in bridge.call("load", model="./no/such")
        assert (cached("unwritten"), [path.name for path in tmp_path.iterdir()]) == (0, ["prepared"])  # the tokenizer
        assert bridge.call("configure_cache", max_entries=2) == {"configured": True, "enabled": True, "entries": 0}
        assert [cached(letter * 9) for letter in "xyz"] == [0, 0, 0]
        assert (bridge.call("release"), bridge.call("get_info")) == (
            {"released": True},
            {"model": None, "loaded": False},
        )
        bridge.call("load", model=str(tiny()))
        assert (bridge.call("configure_cache")["entries"], [cached(letter * 9) for letter in "xyz"]) == (2, [0, 8, 8])
        bridge.call(
            "load", model=str(tiny()), model_config={"rope_theta": 50.0}, tokenizer_config={"chat_template": "own"}
        )
        assert (cached("z" * 9), bridge.call("apply_chat_template", messages=[{"role": "user"}])) == (
            0,
            {"text": "own"},
        )


def test_it_exits_when_its_parent_dies_though_stdin_stays_open():
    reading, writing = os.pipe()
    with subprocess.Popen(["sh", "-c", '"$@"; true', "-", *COMMAND], stdin=reading, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.kill()
        os.set_blocking(parent.stdout.fileno(), False)
        wait_until(lambda: parent.stdout.read() == b"", 20)
    os.close(reading)
    os.close(writing)


@pytest.mark.skipif(not shutil.which("node") and not os.environ.get("CI"), reason="needs Node.js")
def test_the_node_example(tmp_path):
    (tmp_path / "warmlm").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m warmlm "$@"\n')
    (tmp_path / "warmlm").chmod(0o755)
    command = ["node", Path(__file__).parents[2] / "examples/bridge.mjs", REAL_MODEL, "What is the capital of France?"]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    )
    assert result.returncode == 0 and "Paris" in result.stdout, result.stderr
