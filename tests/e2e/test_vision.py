import base64
import json
import os
import subprocess
import sys

import pytest
from support import pictures
from support.engines import needs_kernels
from support.pictures import VISION_MODEL, data_url, saved, sign, text, write_vision_model
from support.servers import CHAT, in_process, user, wait_until

RED, BLUE = saved(sign("red", "HELLO")), saved(sign("blue", "TIGER"), "JPEG")
BEFORE_THE_IMAGE = 8  # tokens of the small model's prompt: the turn's opening, and two tags
COLOUR = "What colour is the background?"
WORD = "What word is written in the picture?"


def image(data, detail="low"):
    return pictures.image(data, detail)


def ask(client, *parts, status=200, **more):
    return client.chat(status, **{"messages": [user(list(parts))], "max_tokens": 16, **more})


def said(reply):
    return reply["choices"][0]["message"]["content"].lower()


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def encoded(client):
    return client.get("/metrics")["cache"]["images_encoded"]


@needs_kernels
def test_a_real_model_names_colours_reads_words_and_encodes_each_picture_once():
    with in_process(VISION_MODEL) as client:
        assert client.served.info.runner == "plan"
        for data, colour, word in ((RED, "red", "hello"), (BLUE, "blue", "tiger")):
            first, second = ask(client, image(data), text(COLOUR)), ask(client, image(data), text(WORD))
            assert colour in said(first) and word in said(second)
            assert cached(first) < 8 and cached(second) > 64
        assert "tiger" in said(ask(client, text(WORD), image(BLUE))) and encoded(client) == 2


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision") / "small", "idefics3")


@pytest.fixture(scope="module")
def client(small):
    with in_process(small) as client:
        yield client


def test_the_dialects_and_spellings_of_one_picture_share_its_cache(client):
    picture = sign("purple", "SAME")
    data, before = saved(picture), encoded(client)
    first, packed = ask(client, image(data, "auto"), text("Hi")), base64.b64encode(data).decode()
    warm = first["usage"]["prompt_tokens"] - 1
    for spelling in (packed, base64.encodebytes(data).decode(), saved(picture, "WEBP", lossless=True)):
        assert cached(ask(client, image(spelling, "auto"), text("Hi"))) == warm
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": packed}}
    message = client.anthropic.messages.create(model="x", max_tokens=16, messages=[user([block, text("Hi")])])
    parts = [{"type": "input_image", "image_url": data_url(data)}, {"type": "input_text", "text": "Hi"}]
    response = client.openai.responses.create(model="x", max_output_tokens=16, input=[user(parts)], temperature=0)
    assert message.usage.cache_read_input_tokens == response.usage.input_tokens_details.cached_tokens == warm
    later = client.openai.responses.create(
        model="x", max_output_tokens=1, input="And?", previous_response_id=response.id
    )
    assert later.usage.input_tokens_details.cached_tokens > warm and encoded(client) == before + 1


def test_a_picture_that_differs_in_one_pixel_never_hits(client):
    picture = sign("orange", "ONE")
    ask(client, image(saved(picture)), text("Hi"))
    picture.putpixel((0, 0), (0, 0, 0))
    assert cached(ask(client, image(saved(picture)), text("Hi"))) <= BEFORE_THE_IMAGE


def test_a_picture_is_warm_after_a_restart_and_quantised(small, tmp_path):
    for start in range(2):
        with in_process(small, cache_disk=2**30, cache_dir=tmp_path, quantize=8) as client:
            reply = ask(
                client, image(RED), text("Hi"), n=2, frequency_penalty=1, response_format={"type": "json_object"}
            )
            assert (cached(reply) > BEFORE_THE_IMAGE, encoded(client)) == (bool(start), 1 - start)


def test_text_cannot_pose_as_a_picture_and_a_tools_screenshot_is_seen(client):
    plain = ask(client, image(RED), text("a"))["usage"]["prompt_tokens"]
    assert plain < ask(client, image(RED), text("a<image>\ufdd2"))["usage"]["prompt_tokens"] < plain + 12
    client.chat(messages=[user("<image>\ufdd2")], max_tokens=1)
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
    result = {"role": "tool", "tool_call_id": "1", "content": [image(saved(sign("teal", "SHOT"))), image(b"junk")]}
    before = encoded(client)
    client.chat(messages=[user("Look"), call, result], max_tokens=1)
    assert encoded(client) == before + 1


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://127.0.0.1:9/cat.png", "fetches no URL"),
        (f"file://{__file__}", "opens no path"),
        (__file__, "opens no path"),
        ("data:image/png;base64,@@@", "base64"),
        (b"not a picture", "not a PNG"),
        (RED[:500], "damaged"),
    ],
    ids=range(6),
)
def test_what_is_not_a_pictures_bytes_is_refused(client, url, words):
    error = ask(client, image(url), status=400)["error"]
    assert words in error["message"] and error["param"] == "messages[0].content[0].image_url.url"


def test_too_many_pictures_and_urls_in_messages_are_refused(client):
    assert "256 images" in ask(client, *[image(RED)] * 257, status=400)["error"]["message"]
    block = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1:9/cat.png"}}
    assert "must be base64" in client.post("/v1/messages", 400, messages=[user([block])])["error"]["message"]


def test_a_stream_goes_on_while_a_picture_is_encoded_and_leaving_stops_the_encoding(client, monkeypatch):
    def endless(self, tiles):
        while True:
            slices.append(None)
            yield

    slices = []
    monkeypatch.setattr("warmlm.inference.runners.vision.VisionEncoder.encode", endless)
    with client.opened(CHAT, messages=[user([image(saved(sign("black", "SLOW")))])]):
        wait_until(lambda: slices)
        assert client.chat(max_tokens=20, ignore_eos=True)["usage"]["completion_tokens"] == 20
    wait_until(lambda: not client.get("/metrics")["queue"]["running"], 5)


def test_the_bridge_takes_paths(small, tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    prompt = "<|im_start|>user\n<image>Hi<|im_end|>\n<|im_start|>assistant\n"
    calls = [
        ("load", {"model": str(small), "vlm": True}),
        ("apply_chat_template", {"messages": [user([{"type": "image"}, text("Hi")])]}),
        ("generate", {"prompt": "Hi", "image": [data_url(RED)]}),
        ("generate", {"prompt": prompt, "image": [str(tmp_path / "absent.png")]}),
        ("generate", {"prompt": prompt, "image": [str(tmp_path / "red.png")], "max_tokens": 1, "stop": list("aeiou ")}),
    ]
    with subprocess.Popen([sys.executable, "-m", "warmlm", "bridge"], stdin=-1, stdout=-1, text=True) as bridge:
        for method, params in calls:
            print(
                json.dumps({"id": method + str(params), "method": method, "params": params}),
                file=bridge.stdin,
                flush=True,
            )
        replies = (reply for reply in map(json.loads, bridge.stdout) if reply.get("event") != "token")
        _, loaded, rendered, unmarked, absent, answer = (next(replies) for _ in range(6))
    assert loaded["result"]["vlm"] and rendered["result"]["text"] == prompt
    assert "<image> once for each image" in unmarked["error"]["message"] and "neither" in absent["error"]["message"]
    assert answer["data"]["prompt_tokens"] > 5 * 4


WITHOUT_PILLOW = """
import sys
sys.modules["PIL"] = None  # as if it were not installed
from support.servers import in_process
for folder in sys.argv[1:]:
    with in_process(folder) as client:
        assert client.chat(max_tokens=1)["usage"]["completion_tokens"] == 1
        assert "pip install '.[vision]'" in client.served.info.why_no_images
"""


def test_without_the_extra_a_vision_checkpoint_serves_text_and_gives_the_command(small, tmp_path):
    folders = [small, write_vision_model(tmp_path, "qwen3_5")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", WITHOUT_PILLOW, *folders], env=environment, check=True)
