"""A real Chromium, and a server with several tiny models."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.page import new_tab
from support.pictures import write_vision_model
from support.servers import in_process
from support.tiny import CHATML, THINKING

from warmlm.settings import ModelChoice

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + CHATML
)
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        faults = []
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda line: faults.append(line.text) if "Policy" in line.text else None)
        yield new_tab(context)
        assert not faults


@pytest.fixture(scope="module")
def several(tiny, tmp_path_factory):
    """Only `plain` is loaded at the start. A token is about one character, and each context has 512."""
    folders = {
        "plain": tiny(),
        "thinker": tiny(template=THINKING),
        "strict": tiny(template=ALTERNATING),
        "seer": write_vision_model(tmp_path_factory.mktemp("seer"), "idefics3"),
    }
    models = [ModelChoice(str(folder), name) for name, folder in folders.items()]
    models.append(ModelChoice(str(tiny()), "cutter", {"truncate": True}))
    with in_process(tiny(), models=tuple(models), max_seq_len=512, temperature=0, draft="none") as client:
        yield client
