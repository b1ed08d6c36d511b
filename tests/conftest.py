import os

import pytest
from hypothesis import HealthCheck, settings

from warmlm.models.mlx_import import import_mlx_lm

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
import_mlx_lm()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    os.environ["WARMLM_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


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
