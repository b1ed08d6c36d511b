import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model as load_with_mlx_lm
from support.loaded import last_logits, loaded
from threadpoolctl import threadpool_info

from warmlm.errors import StartupError
from warmlm.models.quantize import effort, gptq
from warmlm.models.quantize.principal import INNER_LAYER, Budget, directions_of, principal_directions
from warmlm.models.store import copies


def output_error(weight, values, inputs):
    return np.linalg.norm(inputs @ (weight - values).T)


@pytest.mark.parametrize("bits", [3, 4, 6])
def test_the_search_and_the_feedback_each_lower_the_error_on_unseen_inputs(bits):
    random = np.random.default_rng(0)
    mixing = random.normal(size=(64, 256)) * random.lognormal(size=256)  # correlated channels, of unequal sizes
    seen, unseen = (random.normal(size=(2, 512, 64)) @ mixing + random.normal(size=(2, 512, 256))).astype(np.float32)
    weight = random.normal(size=(48, 256)).astype(np.float32)
    statistics = gptq.statistics_of(seen, lambda: None)
    grid = gptq.search_grid(weight, statistics.importance, bits, 64, lambda values: values)

    rounded = np.array(mx.dequantize(*mx.quantize(mx.array(weight), 64, bits), 64, bits))
    searched = grid.values(grid.nearest(weight))
    corrected = grid.values(gptq.round_with_feedback(weight, grid, statistics, lambda: None))
    errors = [output_error(weight, values, unseen) for values in (rounded, searched, corrected)]
    assert errors[1] < 0.95 * errors[0] and errors[2] < 0.7 * errors[1]


def test_the_feedback_of_a_matrix_of_several_blocks_is_that_of_its_whole_hessian():
    random = np.random.default_rng(0)
    inputs = (random.normal(size=(300, 40)) @ random.normal(size=(40, 608))).astype(np.float32)
    statistics = gptq.statistics_of(inputs, lambda: None)
    backwards = statistics.order[::-1]
    hessian = inputs[:, backwards].T.astype(float) @ inputs[:, backwards] / len(inputs)
    np.fill_diagonal(hessian, 2.5 * statistics.importance[backwards])
    factor = np.linalg.cholesky(hessian)
    assert np.allclose(statistics.feedback, (factor / factor.diagonal())[::-1, ::-1].T, atol=1e-3)

    weight = random.normal(size=(70, 608)).astype(np.float32)
    grid = gptq.search_grid(weight, statistics.importance, 4, 32, lambda values: values)
    codes = gptq.round_with_feedback(weight, grid, statistics, lambda: None)
    errors = (weight - grid.values(codes))[:, statistics.order]
    targets = weight.copy()
    targets[:, statistics.order] += errors @ np.tril(statistics.feedback, -1).T
    assert np.mean(grid.nearest(targets) == codes) > 0.999


def test_a_group_of_equal_weights_and_an_unused_channel_survive():
    weight = np.full((2, 64), 0.5, np.float32)
    inputs = np.eye(8, 64, dtype=np.float32)
    statistics = gptq.statistics_of(inputs, lambda: None)
    grid = gptq.search_grid(weight, statistics.importance, 4, 64, lambda values: values)
    assert np.allclose(grid.values(gptq.round_with_feedback(weight, grid, statistics, lambda: None)), weight)


@pytest.mark.parametrize(("name", "bits"), [("llama", 3), ("gemma3_text", 5)])
def test_a_calibrated_copy_is_closer_to_the_original_and_mlx_lm_reads_it(tiny, tmp_path, name, bits):
    folder = tiny(name)
    original = np.array(last_logits(loaded(folder)))
    rounded = last_logits(loaded(folder, quantize=bits, quantize_effort="none", cache_dir=tmp_path / "a"))
    calibrated = last_logits(loaded(folder, quantize=bits, cache_dir=tmp_path / "b"))
    assert np.linalg.norm(calibrated - original) < 0.9 * np.linalg.norm(rounded - original)
    (copy,) = copies.list_copies(tmp_path / "b")
    assert last_logits(load_with_mlx_lm(copy.folder)[0]) == calibrated


def inputs_along(directions, sizes):
    """Return 4 windows of 100 tokens: noise, plus a random amount of each direction."""
    random = np.random.default_rng(0)
    amounts = random.normal(size=(4, 100, len(sizes))) * sizes
    return (random.normal(size=(4, 100, 256)) + amounts @ directions).astype(np.float32)


OUTLIERS = np.zeros((3, 256))
OUTLIERS[0, [3, 70]] = OUTLIERS[1, [130, 200]] = OUTLIERS[2, [7, 140]] = (0.6, -0.8)


def assert_same_directions(found, planted):
    assert np.abs(found @ planted.T) == pytest.approx(np.eye(len(planted)), abs=0.1)


def test_the_principal_directions_are_those_of_the_outliers_largest_first():
    inputs = inputs_along(OUTLIERS[:2], (60, 20))
    assert_same_directions(principal_directions(inputs, INNER_LAYER), OUTLIERS[:2])
    assert_same_directions(principal_directions(inputs, Budget(most=1, least_gain=3)), OUTLIERS[:1])


def test_first_tokens_get_a_direction_of_their_own_and_do_not_move_the_others():
    inputs = inputs_along(OUTLIERS[:2], (60, 20))
    inputs[:, 0] += 1e5 * (OUTLIERS[2] + 0.3 * OUTLIERS[0])
    assert_same_directions(principal_directions(inputs, INNER_LAYER), OUTLIERS)


@pytest.mark.parametrize("size", [0, 1])
def test_inputs_without_outliers_get_no_direction(size):
    assert principal_directions(size * inputs_along(OUTLIERS, (0, 0, 0)), INNER_LAYER).shape == (0, 256)


@pytest.mark.parametrize(("tied", "bits"), [(False, 4), (True, 8)])
def test_a_calibrated_copy_keeps_its_directions_and_is_made_again_if_they_are_damaged(tiny, tmp_path, tied, bits):
    def directions():
        found = directions_of(loaded(tiny(tie_word_embeddings=tied), quantize=bits, cache_dir=tmp_path))
        return {path: own.tolist() for path, own in found.items()}

    first = directions()
    assert ("model.embed_tokens" if tied else "lm_head") in first and directions() == first
    file = copies.list_copies(tmp_path)[0].folder / copies.DIRECTIONS
    file.write_bytes(file.read_bytes()[:-2] + b"\xff\xff")
    assert directions() == first


def test_a_rounded_copy_stays_in_use_until_a_calibrated_one_is_asked_for(tiny, tmp_path):
    def logits(level):
        return last_logits(loaded(tiny(), quantize=4, quantize_effort=level, cache_dir=tmp_path))

    rounded = logits("none")
    assert logits(None) == rounded
    calibrated = logits("high")
    assert calibrated != rounded and [logits(None), logits("none")] == [calibrated, rounded]


def test_a_large_model_is_only_rounded_and_the_log_says_so(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(effort, "_MOST_PARAMETERS", 1000)
    assert loaded(tiny(), quantize=4, cache_dir=tmp_path).lm_head.bits == 4
    assert "only rounded" in caplog.text


def test_a_model_that_fails_to_calibrate_is_rounded_unless_calibration_was_asked_for(tiny, tmp_path, caplog):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    weights = mx.load(str(tiny() / "model.safetensors"))
    weights["model.layers.1.input_layernorm.weight"] *= mx.inf  # the pass fails with a layer quantised already
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    with pytest.raises(StartupError, match=r"can't calibrate .* not finite"):
        loaded(folder, quantize=4, quantize_effort="high", cache_dir=tmp_path / "a")
    unasked = loaded(folder, quantize=4, cache_dir=tmp_path / "a")
    rounded = loaded(folder, quantize=4, quantize_effort="none", cache_dir=tmp_path / "b")
    assert "only rounded, since calibrating it failed" in caplog.text
    assert mx.array_equal(unasked.layers[0].mlp.up_proj.weight, rounded.layers[0].mlp.up_proj.weight)


def test_calibration_keeps_to_the_threads_that_were_asked_for(tiny, tmp_path, monkeypatch):
    counts = set()
    real = gptq.statistics_of

    def watched(*arguments):
        counts.update(pool["num_threads"] for pool in threadpool_info())
        return real(*arguments)

    monkeypatch.setattr(gptq, "statistics_of", watched)
    loaded(tiny(), quantize=4, threads=1, cache_dir=tmp_path)
    assert counts == {1}


def test_calibrating_experts_is_refused(tiny, tmp_path):
    with pytest.raises(StartupError, match="has experts"):
        loaded(tiny("gpt_oss"), quantize=4, quantize_effort="high", cache_dir=tmp_path)
