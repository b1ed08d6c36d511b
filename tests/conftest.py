"""Fixtures and rules for all the tests."""

import gc
import os
import random
import secrets

import pytest
from huggingface_hub import constants
from hypothesis import HealthCheck, settings

from warmlm.upstream import import_mlx_lm, import_mlx_lm_utils

TEMPLATES = "WARMLM_TEST_TEMPLATES"

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ["MLX_ENABLE_TF32"] = "0"  # or a GPU rounds the inputs of f32 products to 10 bits
import_mlx_lm()
import_mlx_lm_utils()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Each load of a model collects garbage, which is far quicker if it skips all that has been imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Keeps the tests, and the processes that they start, away from the user's own cache and settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("WARMLM_") and not name.startswith(("WARMLM_TEST_", "WARMLM_KERNELS")):
                patch.delenv(name)
        patch.setenv("HF_HOME", constants.HF_HOME)  # downloads stay where they are, though the next line moves
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("xdg-cache")))  # for the Python API
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("xdg-config")))
        patch.setenv("WARMLM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))  # for the commands
        patch.setenv("WARMLM_OLLAMA_REGISTRY", "off")  # a test that pulls from it brings a stand-in
        yield


@pytest.fixture(autouse=True)
def repeatable_seeds(monkeypatch):
    """A request with no seed gets a random one. In the tests' own process, those are the same in every run."""
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Once the real chat templates have been asked for, a test of them that is skipped has failed."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get(TEMPLATES):
        reason = report.longrepr[-1]
        if item.path.parent.name == "chat" or TEMPLATES in reason:
            report.outcome = "failed"
            report.longrepr = f"{TEMPLATES} is set, so this test must run. {reason}"
    return report


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model with random weights, made once."""
    from support.tiny import write_model

    made = {}

    def folder(name="llama", **options):
        key = repr((name, options))
        if key not in made:
            made[key] = write_model(tmp_path_factory.mktemp(name), name, **options)
        return made[key]

    return folder


@pytest.fixture
def script(monkeypatch):
    from support.scripted import Script

    return Script(monkeypatch)
