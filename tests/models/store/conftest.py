import pytest


@pytest.fixture
def root(hub, folder, tmp_path):
    """The cache folder, with a Hub that has one model."""
    hub.repos["owner/tiny"] = folder
    return tmp_path / "cache"
