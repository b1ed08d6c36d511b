"""--config, and the flags that name models and adapters."""

import argparse
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmlm.cli.flags import add_flags, choose_model, read_settings
from warmlm.config.options import FLAGS
from warmlm.errors import StartupError
from warmlm.settings import ModelChoice

CONFIG = """
[models.chat]
model = "owner/name"
quantize = 4
context = 8192
system = '''
Sé breve.
Very.'''
top-p = 0.9
draft = "./small"
adapters.sql = "adapters/sql"

[models."embed.v2"]
model = "./embedder"
truncate = true
"""


def settings_of(*words):
    parser = argparse.ArgumentParser()
    parser.add_argument("positional", nargs="*")
    add_flags(parser)
    return read_settings(parser.parse_args([*map(str, words)]))


def read(folder, data):
    (folder / "models.toml").write_bytes(data.encode() if isinstance(data, str) else data)
    return settings_of("--config", folder / "models.toml")


@pytest.mark.parametrize(
    "saved",
    [CONFIG, "\ufeff" + CONFIG, CONFIG.replace("\n", "\r\n"), CONFIG.replace("= 4", '= "4"').strip()],
    ids=["clean", "bom", "crlf", "quoted"],
)
def test_a_file_gives_each_model_its_options_however_it_was_saved(tmp_path, saved):
    settings = read(tmp_path, saved)
    options = {
        "quantize": 4,
        "max_seq_len": 8192,
        "system": "Sé breve.\nVery.",
        "top_p": 0.9,
        "draft": str(tmp_path / "small"),
        "adapters": (("sql", tmp_path / "adapters/sql"),),
    }
    assert settings.models == (
        ModelChoice("owner/name", "chat", options),
        ModelChoice(str(tmp_path / "embedder"), "embed.v2", {"truncate": True}),
    )
    assert (settings.model, settings.serves_several) == ("owner/name", True)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ('[models.a]\nmodel = "x"\ntemprature = 1', "models.a.temprature: unknown key; did you mean temperature"),
        ('[models.a]\nmodel = "x"\nquantize = 7', "models.a.quantize: expected one of 3, 4, 5, 6, 8"),
        ('[models.a]\nmodel = "x"\ntop_p = [1]', "models.a.top_p: expected one value"),
        ('[models.a]\nmodel = "x"\ncontext = 9\nmax-seq-len = 9', "models.a.max-seq-len: this is set twice"),
        ('[models.a]\nmodel = "x"\nadapters = "y"', "models.a.adapters: expected a table"),
        ('[models.a]\nmodel = "x"\nport = 1', "models.a.port: unknown key"),
        ('[models.qwen3.5]\nmodel = "x"', r'needs quotes, as in \[models."qwen3.5"\]'),
        ("[models.a]\nquantize = 4", "models.a.model: this is missing"),
        ('[[models]]\nmodel = "x"', r"models: expected a table, written \[models.NAME\]"),
        ('[model.a]\nmodel = "x"', "model: unknown key"),
        ("", "no model is named"),
        ("[models.a]\nmodel = x", "not valid TOML.*line 2"),
        ("a = " + "[" * 5000, "not valid TOML"),
        (CONFIG.encode("utf-16"), "not UTF-8"),
        (CONFIG.encode("cp1252"), "not UTF-8"),
    ],
    ids=range(15),
)
def test_a_mistake_is_named_with_its_key(tmp_path, data, said):
    with pytest.raises(StartupError, match=said):
        read(tmp_path, data)


@given(st.integers(0, len(CONFIG)), st.integers(0, 12), st.text(max_size=4))
def test_any_edit_gives_models_or_a_message(tmp_path_factory, start, removed, added):
    try:
        models = read(tmp_path_factory.getbasetemp(), CONFIG[:start] + added + CONFIG[start + removed :]).models
    except StartupError as error:
        assert "models.toml" in str(error)
    else:
        assert models and all(choice.model and choice.alias for choice in models)


def test_models_and_adapters_on_the_command_line(tmp_path):
    one = settings_of("a", "--adapter", "all", "--adapter", "sql=x/y", "--adapter", "py=z")
    assert (one.model, one.serves_several, one.adapter) == ("a", False, Path("all"))
    assert one.adapters == (("sql", Path("x/y")), ("py", Path("z")))
    (tmp_path / "lr=3").mkdir()
    assert settings_of("--adapter", tmp_path / "lr=3").adapter == tmp_path / "lr=3"
    several = settings_of("a", "b", "a")
    assert ([choice.model for choice in several.models], several.serves_several) == (["a", "b"], True)
    assert settings_of("--library").models == ()


def test_the_flags_of_servers_that_warmlm_replaces_are_taken():
    settings = settings_of(
        "--device", "metal", "--buffer-float-type", "q80", "--weights-float-type", "q40", "--seed", -1
    )
    assert (settings.device, settings.sampling) == ("gpu", {})


SERVER = """
[server]
port = 11434
library = true
cache-disk = "1G"
allow_origin = ["https://a.example", "https://b.example"]
models_dir = "models"
quantize = 4

[models.chat]
model = "owner/name"
max_tokens = 50
stop = "END"
repeat_penalty = 1.1
"""


@pytest.fixture
def usual(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "warmlm").mkdir()
    (tmp_path / "warmlm/config.toml").write_text(SERVER)
    return tmp_path / "warmlm"


def test_the_usual_file_sets_flags_and_a_variable_or_a_flag_wins(usual, monkeypatch):
    settings = settings_of()
    assert (settings.port, settings.library, settings.cache_disk) == (11434, True, 2**30)
    assert (settings.allow_origin, settings.models_dir) == (
        ("https://a.example", "https://b.example"),
        usual / "models",
    )
    assert settings.models[0].options == {"max_tokens": 50, "stop": ("END",), "repetition_penalty": 1.1}
    monkeypatch.setenv("WARMLM_PORT", "1")
    assert (settings_of().port, settings_of("--port", 2).port) == (1, 2)


def test_a_name_picks_its_table_of_the_usual_file_and_serves_no_other(usual):
    assert settings_of("other/model").models == (ModelChoice("other/model"),)
    assert settings_of("Chat:latest").models == settings_of().models
    alone = choose_model(settings_of(), "chat")
    assert (alone.model, alone.model_name, alone.serves_several, alone.quantize) == ("owner/name", "chat", False, 4)


def test_every_flag_is_a_key_of_the_server_table(tmp_path):
    for flag in FLAGS:
        with pytest.raises(StartupError, match="unknown key" if flag.field == "config" else "expected one value"):
            read(tmp_path, f"[server]\n{flag.name[2:]} = ''")
