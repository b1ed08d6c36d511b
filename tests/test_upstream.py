"""A release of mlx-lm that renames one of its internals is refused at load, or gives the same logits."""

import ast
import inspect
import re
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from support.loaded import last_logits, loaded
from support.seeded import write_reference

from warmlm import upstream
from warmlm.errors import StartupError

SOURCES = [path for path in Path(upstream.__file__).parent.rglob("*.py") if path.name != "upstream.py"]


def rename(monkeypatch, module_name, name):
    """Change the name throughout one of mlx-lm's modules, as a release would."""
    module = import_module(f"mlx_lm.models.{module_name}")
    source, count = re.subn(rf"\b{name}\b", "renamed", inspect.getsource(module))
    assert count
    changed = {"__name__": module.__name__, "__package__": module.__package__}
    exec(source, changed)
    for key, value in changed.items():
        if getattr(value, "__module__", None) == module.__name__:
            monkeypatch.setattr(module, key, value, raising=False)
    monkeypatch.delattr(module, name, raising=False)


def load(folder):
    upstream.import_mlx_lm()
    return loaded(folder)


@pytest.mark.parametrize("family", upstream.FAMILY_NAMES)
def test_the_installed_mlx_lm_has_each_familys_names(family):
    upstream.require_family(family)


@pytest.mark.parametrize(
    ("reference", "module", "name"),
    [
        ("phi3-shortrope", "rope_utils", "_freqs"),
        ("phi3-longrope", "rope_utils", "_scale"),
        ("llama-mscale", "rope_utils", "mscale"),
        ("llama-yarn", "rope_utils", "YarnRoPE"),
        ("qwen3_moe-yarn", "qwen3_moe", "rope"),
        ("mistral", "llama", "use_sliding"),
        ("gemma3_text", "cache", "max_size"),
        ("gemma3_text", "cache", "make_mask"),
        ("deepseek_v3-halves", "deepseek_v3", "rope"),
        ("falcon_h1", "falcon_h1", "variance_epsilon"),
        ("jamba", "jamba", "router"),
        ("mamba2", "mamba2", "n_groups"),
        ("qwen3_5", "qwen3_5", "ssm_idx"),
        ("qwen3_5", "gated_delta", "gated_delta_ops"),
    ],
)
def test_a_renamed_internal_is_refused_with_its_name_and_the_version(tmp_path, monkeypatch, reference, module, name):
    folder = write_reference(tmp_path, reference)
    rename(monkeypatch, module, name)
    with pytest.raises(StartupError, match=rf"^mlx-lm {re.escape(version('mlx-lm'))} has no .*{name}\b"):
        load(folder)


@pytest.mark.parametrize("name", ["swa_idx", "fa_idx"])
def test_a_window_does_not_depend_on_how_mlx_lm_finds_its_masks(tmp_path, monkeypatch, name):
    folder = write_reference(tmp_path, "ministral3-window")
    expected = last_logits(load(folder))
    rename(monkeypatch, "ministral3", name)
    assert np.array_equal(last_logits(load(folder)), expected)


def test_no_other_module_uses_a_private_name_of_mlx_lms():
    listed = " ".join(upstream.COMMON_NAMES.values()).split()
    private = "|".join(name for name in (*listed, "_tokenizer") if name.startswith("_"))
    assert [path.name for path in SOURCES if re.search(rf"(?<!self)\.({private})\b", path.read_text())] == []


def test_every_name_that_is_imported_from_mlx_lms_model_code_is_listed():
    listed = {tuple(path.split(":")) for path in upstream.COMMON_NAMES}
    listed |= {(path, name) for path, names in upstream.COMMON_NAMES.items() for name in names.split()}
    imported = {
        (node.module, alias.name)
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mlx_lm.models.")
        for alias in node.names
    }
    assert imported - listed == set()


def test_a_models_classes_are_those_that_mlx_lm_picks():
    utils = upstream.import_mlx_lm_utils()
    configs = [{"model_type": name} for name in ("llama", *utils.MODEL_REMAPPING)]
    configs += [{"model_type": name, "architectures": [kind]} for name, kind in utils.MODEL_ARCHITECTURE_REMAPPING]
    for config in configs:
        assert upstream.model_classes(config) == utils._get_classes(config)


def test_a_program_can_still_use_all_of_mlx_lm():
    program = """
import sys, warmlm.upstream
warmlm.upstream.import_mlx_lm()
assert "transformers" not in sys.modules
from mlx_lm.generate import generate_step
import mlx_lm
from mlx_lm import generate, load
assert callable(generate) and load is mlx_lm.utils.load and mlx_lm.__version__ and mlx_lm.models.cache.KVCache
"""
    subprocess.run([sys.executable, "-c", program], check=True)
