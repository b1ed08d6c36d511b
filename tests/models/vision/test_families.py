"""Each vision family against transformers on the same random weights, which reference.py recorded."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.engines import BACKENDS
from support.pictures import REFERENCES, image, mosaic, read_reference, saved, text, write_vision_model
from support.servers import in_process, user

from warmlm.chat.messages import Image
from warmlm.chat.prompts.images import Placed
from warmlm.models.vision.layout import rope_positions, whole_blocks_end

FAMILIES = sorted(path.stem for path in REFERENCES.glob("*.json"))
TOLERANCE = 0.01  # the kernels keep the KV cache in 16 bits


def ask(client, parts, **options):
    """Return the top log probabilities of each token of a greedy reply, and the usage."""
    content = [text(part) if isinstance(part, str) else image(saved(mosaic(*part))) for part in parts]
    reply = client.chat(
        messages=[user(content)], max_tokens=4, ignore_eos=True, logprobs=True, top_logprobs=5, **options
    )
    tokens = reply["choices"][0]["logprobs"]["content"]
    return [[each["logprob"] for each in token["top_logprobs"]] for token in tokens], reply["usage"]


def check_against_transformers(client, family, tolerance=TOLERANCE):
    reference = read_reference(family)
    logprobs, usage = ask(client, reference["parts"])
    assert usage["prompt_tokens"] == reference["prompt_tokens"]
    np.testing.assert_allclose(logprobs, reference["logprobs"], atol=tolerance)
    return logprobs, usage


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_two_pictures_give_transformers_logits_cold_warm_and_in_a_batch(tmp_path, monkeypatch, family, kernels):
    monkeypatch.setenv("WARMLM_KERNELS", kernels)
    with in_process(write_vision_model(tmp_path, family)) as client, ThreadPoolExecutor(2) as pool:
        cold, _ = check_against_transformers(client, family)
        with client.opened(max_tokens=2000, ignore_eos=True) as text_stream:
            next(text_stream)
            other = pool.submit(ask, client, [(40, 40), "Another"])
            warm, usage = check_against_transformers(client, family)
            other.result()
    assert usage["prompt_tokens_details"]["cached_tokens"] > usage["prompt_tokens"] - 20
    if kernels != "stock":
        assert warm == cold


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_small_prefill_chunks_change_nothing(tmp_path, monkeypatch, family):
    monkeypatch.setattr("warmlm.inference.engines.decode.cost_model.CostModel.chunk_tokens", lambda *_, **__: 7)
    with in_process(write_vision_model(tmp_path, family)) as client:
        check_against_transformers(client, family)


def as_mlx_vlm_converts(name, tensor):
    name = name.replace("model.text_model.", "language_model.").replace(
        "model.language_model.", "language_model.model."
    )
    name = name.removeprefix("model.").replace("visual.", "vision_tower.")
    if name.startswith("lm_head."):
        name = f"language_model.{name}"
    return name, np.moveaxis(tensor, 1, -1) if tensor.ndim > 3 else tensor


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_checkpoint_converted_for_mlx_gives_the_same_logits(tmp_path, family):
    with in_process(write_vision_model(tmp_path, family, as_mlx_vlm_converts)) as client:
        check_against_transformers(client, family)


def test_a_conversion_without_its_encoder_serves_text_and_says_why(tmp_path):
    def drop_encoder(name, tensor):
        return None if "visual" in name else name, tensor

    with in_process(write_vision_model(tmp_path, "qwen3_5", drop_encoder)) as client:
        assert client.chat(max_tokens=1)["usage"]["completion_tokens"] == 1
        assert "vision" not in client.served.info.capabilities
        assert "of the encoder's" in client.served.info.why_no_images


def placed(start, rows, columns):
    return Placed(Image(b"", False, b"", (7,) * (rows * columns), 7, grid=(rows, columns), bidirectional="all"), start)


def test_text_goes_on_from_an_images_longer_side_whatever_the_chunk():
    images = [placed(1, 2, 3), placed(8, 2, 1)]
    first = [[1, 1, 1], [1, 1, 2], [1, 1, 3], [1, 2, 1], [1, 2, 2], [1, 2, 3]]
    expected = [[0, 0, 0], *first, [4, 4, 4], [5, 5, 5], [5, 6, 5], [7, 7, 7]]
    assert rope_positions(images, 0, 1) is None
    for start in range(len(expected)):
        for end in range(max(2, start + 1), len(expected) + 1):
            assert rope_positions(images, start, end).tolist() == expected[start:end]


def test_a_chunk_that_enters_a_bidirectional_image_takes_all_of_it():
    images = [placed(2, 2, 2)]
    assert [whole_blocks_end(images, 0, end) for end in range(8)] == [0, 1, 2, 6, 6, 6, 6, 7]
    assert whole_blocks_end(images, 4, 4) == 4
