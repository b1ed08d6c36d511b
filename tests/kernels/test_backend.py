"""An install that has only some variants of the kernels, on a CPU that could run more."""

import pytest
from support.engines import needs_kernels

from warmlm.errors import StartupError
from warmlm.kernels import backend
from warmlm.kernels.backend import choose_backend, native

pytestmark = needs_kernels


@pytest.fixture(autouse=True)
def as_at_a_start(monkeypatch):
    monkeypatch.delenv("WARMLM_KERNELS", raising=False)
    backend._warn_if_built_elsewhere.cache_clear()


@pytest.fixture
def moved(monkeypatch):
    variants = ["avx1024", *native().cpu_variants()]
    monkeypatch.setattr(native(), "cpu_variants", lambda: variants)


def test_a_build_has_this_cpus_fastest_variant_and_the_baseline(caplog):
    runnable = native().cpu_variants()
    assert choose_backend("cpu").tier.variant == runnable[0]
    assert native().variants()[-1].variant == runnable[-1]
    assert not caplog.records


def test_a_moved_install_runs_and_says_once_how_to_build_the_faster_variant(moved, caplog):
    assert choose_backend("cpu").tier is not None
    choose_backend("cpu")
    (message,) = caplog.messages
    assert "avx1024" in message and "WARMLM_VARIANTS=all" in message


def test_forcing_a_variant_that_was_left_out_says_how_to_build_it(moved, monkeypatch):
    monkeypatch.setenv("WARMLM_KERNELS", "avx1024")
    with pytest.raises(StartupError, match="WARMLM_VARIANTS=all"):
        choose_backend("cpu")
