import pytest
from support.registry import local_registry


@pytest.fixture
def root(hub, folder, tmp_path):
    """The cache folder, with a Hub that has one model."""
    hub.repos["owner/tiny"] = folder
    return tmp_path / "cache"


@pytest.fixture
def registry(hub, monkeypatch):
    with local_registry(monkeypatch) as served:
        yield served


@pytest.fixture
def warmlm(root, tmp_path, monkeypatch, capsys):
    """Runs a command with folders of its own, and gives what it printed. A failure's text starts with "failed"."""
    from warmlm.cli import main

    monkeypatch.setenv("WARMLM_CACHE_DIR", str(root))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr("warmlm.cli._log_to_stderr", lambda level: None)

    def run(*arguments):
        status = main(list(arguments))
        output, errors = capsys.readouterr()
        return f"failed: {errors}" if status else output

    return run
