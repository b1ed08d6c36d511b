"""Drafting with a checkpoint's own multi-token prediction head. The weights are random, so most drafts are wrong."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache
from support.engines import BACKENDS, Driven, assert_same
from support.mtp import CONFIGS, write_with_head

from warmlm.errors import StartupError
from warmlm.inference.engines.decode.cost_model import CostModel
from warmlm.inference.engines.decode.speculative.lookup import Lookup
from warmlm.inference.engines.decode.speculative.mtp import MTPDrafter
from warmlm.inference.request import Sampling
from warmlm.kernels import hooks
from warmlm.models.load import load_model
from warmlm.models.mtp import load_mtp_head, text_model
from warmlm.models.store.resolver import open_checkpoint
from warmlm.settings import Settings

TOKENS = [(7 * index * index + 3) % 256 for index in range(12)]
# The first logits after TOKENS, from mlx-vlm 0.8.6 for Qwen3.5, and from transformers' MtpModel for GLM.
PUBLISHED = {
    "qwen3_5": [-0.8504, 1.5686, -0.9523, -0.7101],
    "qwen3_5_moe": [-0.0238, 0.3407, -1.6029, -0.4540],
    "glm4_moe": [-0.1279, 0.6871, -1.2549, -0.4423],
    "glm4_moe_lite": [-0.8304, 0.1302, -0.7908, 0.2037],
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: write_with_head(tmp_path_factory.mktemp(kind), kind) for kind in CONFIGS}


@pytest.fixture
def drafts(monkeypatch):
    """Makes every step draft, and gathers what the head proposed after which tokens."""
    seen = []
    propose = MTPDrafter.propose

    def watched(drafter, lengths):
        proposed = propose(drafter, lengths)
        seen.extend((list(sequence.tokens), draft.tokens) for sequence, draft in proposed.items())
        return proposed

    monkeypatch.setattr(MTPDrafter, "propose", watched)
    monkeypatch.setattr(CostModel, "draft_lengths", lambda _, chances, cost: [min(len(each), 3) for each in chances])
    monkeypatch.setattr(MTPDrafter, "_is_worth_going_on", lambda _, confidences: len(confidences) < 3)
    return seen


def plain_head(folder):
    """Return a function that drafts from nothing cached, and gives each place's logits."""
    checkpoint = open_checkpoint(str(folder))
    model = load_model(checkpoint, Settings())
    head = load_mtp_head(checkpoint, model, None)

    def draft(tokens, length):
        cache, inputs, logits = head.make_cache(), mx.array([tokens[1:]]), []
        with hooks.uncompiled():
            hidden = text_model(model).model(mx.array([tokens[:-1]]), make_prompt_cache(model))
            for _ in range(length):
                output = head(inputs, cache, lambda _, hidden=hidden: hidden)[:, -1:]
                logits.append(output[0, 0, :320])
                inputs, hidden = mx.argmax(output[..., :320], axis=-1), output[..., 320:]
        return logits

    return draft


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_head_gives_the_logits_of_published_implementations(folders, kind):
    (logits,) = plain_head(folders[kind])(TOKENS, 1)
    assert logits[:4].tolist() == pytest.approx(PUBLISHED[kind], abs=2e-4)


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("kind", ["qwen3_5", "glm4_moe_lite"])
def test_drafts_are_the_heads_own_cold_warm_and_batched_and_change_no_answer(
    folders, drafts, monkeypatch, tmp_path, kind, kernels
):
    monkeypatch.setattr(Lookup, "chances", lambda _: [])
    few = Sampling(temperature=0, logit_bias=dict.fromkeys(range(3), 1.0))
    asks = [(TOKENS, 9, few), (TOKENS[::-1] * 2, 4, few), ([9], 4, few)]
    plain = Driven(folders[kind], kernels)
    for cached in (0, len(TOKENS) - 1):
        driven = Driven(folders[kind], kernels, draft="mtp", cache_dir=tmp_path, cache_disk=10**8)
        replies = [driven.submit(*ask) for ask in asks]
        driven.finish(*replies)
        assert (driven.served.info.mode, driven.served.info.runner) == ("mtp", plain.served.info.runner)
        driven.close()
        assert replies[0].usage.cached_tokens == cached and list(tmp_path.glob("*/kv*/*.safetensors"))
        for reply, ask in zip(replies, asks, strict=True):
            assert_same(reply, plain.run(*ask), exact=kernels != "stock")
    expected = plain_head(folders[kind])
    assert len(drafts) >= 10 and max(len(draft) for _, draft in drafts) == 3
    for tokens, draft in drafts:
        assert draft == [int(mx.argmax(logits)) for logits in expected(tokens, len(draft))]


def test_lookup_drafts_what_is_being_copied_and_the_head_the_rest(folders, drafts, script):
    driven = Driven(folders["qwen3_5"], draft="mtp", quantize=8)
    script.tokens = [1, 2, 3, 4, *range(100, 160)]
    usage = driven.run(list(range(100, 160)), 64).usage
    assert 3 <= len(drafts) < 20 and usage.accepted > 30


def test_a_checkpoint_without_a_head_is_refused(tiny):
    with pytest.raises(StartupError, match="has no MTP head"):
        Driven(tiny("qwen3_5"), draft="mtp")
    with pytest.raises(StartupError, match=r"--draft mtp is for qwen3_5.* is llama"):
        Driven(tiny(), draft="mtp")
