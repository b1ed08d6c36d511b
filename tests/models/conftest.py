import shutil

import pytest
from support.hub import local_hub


@pytest.fixture
def folder(tiny, tmp_path):
    """A tiny Llama that a test may change."""
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with local_hub(monkeypatch, tmp_path / "hub") as served:
        yield served
