"""A kept tokenizer is used only for the files and the code that made it, and a bad cache folder does no harm."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from support.ggufs import byte_tokenizer, converted, write_gguf
from support.loaded import change_json
from transformers import AutoTokenizer

from warmlm.models.checkpoint.tokenizer import pretrained
from warmlm.models.store import inventory, prepared, removal
from warmlm.models.store.resolver import open_checkpoint
from warmlm.settings import Settings

PIECES = ("the", " the", "ab", "\n\n", "<|im_end|>", "<|im_", "é", "€", "😀", " ", "\x00")


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.fixture
def settings(tmp_path):
    return Settings(cache_dir=tmp_path / "kept")


@pytest.fixture
def builds(monkeypatch):
    """Has an item for each time that a tokenizer is built."""
    calls = []
    build = pretrained._build
    monkeypatch.setattr(pretrained, "_build", lambda *arguments: calls.append(1) or build(*arguments))
    return calls


def load(path, settings):
    return pretrained.load_pretrained(open_checkpoint(str(path)), settings)


def contents(tokenizer):
    return vars(tokenizer) | {"codec": tokenizer.codec.backend.to_str()}


def kept_files(settings):
    return prepared.list_files(settings.cache_root / prepared.FOLDER)


@pytest.mark.parametrize("options", [{}, {"split_special_tokens": True}, {"bos_token": "ab", "add_bos_token": True}])
def test_a_kept_tokenizer_gives_transformers_tokens(model, settings, builds, options):
    settings = replace(settings, tokenizer_config=options)
    reference = AutoTokenizer.from_pretrained(model, **options)
    load(model, settings)
    kept = load(model, settings)
    generator = random.Random(0)
    for _ in range(50):
        text = "".join(generator.choices(PIECES, k=8))
        assert kept.codec.encode(text, True) == reference.encode(text)
        assert kept.codec.decode(reference.encode(text)) == reference.decode(reference.encode(text))
    assert len(builds) == 1 and kept.special_tokens_map == reference.special_tokens_map


def test_a_change_of_the_files_the_options_or_the_code_is_noticed(model, settings, builds, monkeypatch):
    load(model, settings)
    change_json(model / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert load(model, settings).special_tokens_map["eos_token"] == "<|endoftext|>"
    (model / "chat_template.jinja").write_text("{{ messages }}")
    assert load(model, settings).chat_template == "{{ messages }}"
    assert load(model, replace(settings, tokenizer_config={"bos_token": "ab"})).bos_token == "ab"
    monkeypatch.setattr(prepared, "code_version", lambda: "a later one")
    load(model, settings)
    load(model, settings)
    assert len(builds) == 5


def test_a_change_of_a_gguf_files_header_is_noticed(tiny, tmp_path, settings):
    for template in ("one", "two"):
        metadata = byte_tokenizer(tiny()) | {"tokenizer.chat_template": template}
        path = write_gguf(tmp_path / "model.gguf", "llama", *converted("llama", "llama"), metadata)
        assert load(path, settings).chat_template == template


def test_any_damage_is_noticed_and_mended(model, settings):
    expected = contents(load(model, settings))
    (path,) = kept_files(settings)
    whole = path.read_bytes()
    generator = random.Random(0)
    for place in [0, *generator.sample(range(250), 8), *generator.sample(range(len(whole)), 8)]:
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for damaged in (flipped, whole[:place]):
            path.write_bytes(damaged)
            assert contents(load(model, settings)) == expected
            assert path.read_bytes() == whole


def test_a_cache_folder_that_cannot_be_written_does_no_harm(model, settings):
    settings.cache_root.touch()
    assert load(model, settings).codec.encode("ab", False) == [256]


def test_starts_at_the_same_time_leave_one_whole_file(model, settings, builds):
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(lambda _: contents(load(model, settings)), range(4)))
    builds.clear()
    assert loaded == [contents(load(model, settings))] * 4 and not builds
    assert len(list((settings.cache_root / prepared.FOLDER).iterdir())) == 1


def test_a_tokenizer_with_python_code_of_its_own_is_not_kept(model, settings):
    (model / "own.py").write_text(
        "from transformers import TokenizersBackend\n"
        "class Own(TokenizersBackend):\n"
        "    def encode(self, text, **options):\n"
        "        return super().encode(text.lower(), **options)\n"
    )
    change_json(model / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]})
    assert load(model, replace(settings, trust_remote_code=True)).codec.encode("AB", False) == [256]
    assert not kept_files(settings)


def test_the_number_of_files_is_limited(model, settings, monkeypatch):
    monkeypatch.setattr(prepared, "MOST_FILES", 2)
    for length in (10, 11, 12):
        load(model, replace(settings, tokenizer_config={"model_max_length": length}))
    assert len(kept_files(settings)) == 2


def test_it_is_counted_and_removed_with_its_model(model, settings):
    load(model, settings)
    (path,) = kept_files(settings)
    size = path.stat().st_size
    usage = {each.name: items for each, items in inventory.disk_usage(settings.cache_root).items()}
    assert [item.nbytes for item in usage["model"]] == [size]
    assert removal.remove("model", settings.cache_root) == size and not path.exists()


def test_the_cache_folder_does_for_a_system_with_no_temporary_folder(model, settings, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(model / "missing"))
    assert load(model, settings).codec.encode("ab", False) == [256]
    assert [path.name for path in settings.cache_root.iterdir()] == [prepared.FOLDER]
