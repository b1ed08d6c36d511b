"""The web page, in a real Chromium."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.servers import in_process, wait_until
from support.tiny import THINKING

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="Chromium is not installed")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture(scope="module")
def client(tiny):
    with in_process(tiny(template=THINKING), temperature=0) as client:
        yield client


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page = context.new_page()
        page.requests, faults = [], []
        page.on("request", lambda request: page.requests.append(request))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: faults.append(line.text) if "Policy" in line.text else None)
        yield page
        assert not faults


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def last_sent(page):
    body = [request for request in page.requests if request.method == "POST"][-1].post_data_json
    return [(message["role"], message["content"]) for message in body["messages"]]


def test_a_reply_stays_text_with_folded_reasoning_code_and_figures(page, client, script):
    markup = '<img src=x onerror="alert(1)"><script>alert(2)</script> [link](javascript:alert(3))'
    script.say(client.served, "Hmm <b>", "</think>", f"{markup} **bold** `a<b`\n```html\n<h1>Hi</h1>\n```\nDone.")
    policy = page.goto(client.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    say(page, "<i>Hello</i>")
    reply = page.locator(".assistant")
    expect(reply.locator(".figures")).to_have_text(
        re.compile(r"[\d.]+ tokens/s .* 0 of \d+ prompt tokens from the cache")
    )
    expect(reply.locator(".text p").first).to_have_text(f"{markup} bold a<b")
    expect(reply.locator("pre")).to_have_text("<h1>Hi</h1>")
    expect(page.locator("#messages").locator("img, script, a, h1, i, b")).to_have_count(0)
    expect(reply.get_by_text("Hmm <b>")).to_be_hidden()
    reply.get_by_text("Reasoning").press("Enter")
    expect(reply.get_by_text("Hmm <b>")).to_be_visible()
    expect(page.locator("#memory strong")).to_have_text(re.compile(r"\d [MG]B"))
    expect(page.locator("#speed polyline")).to_have_attribute("points", re.compile(" "))
    assert all(request.url.startswith(client.url) for request in page.requests)


def test_system_prompt_regenerate_edit_stop_and_reload(page, client, script):
    script.say(client.served, "</think>", "First")
    page.goto(client.url)
    page.get_by_text("System prompt").click()
    page.get_by_label("System prompt").fill("Be brief")
    say(page, "One")
    page.get_by_role("button", name="Regenerate").click()
    expect(page.locator(".assistant .figures")).to_have_text(re.compile(r" [1-9]\d+ of"))
    assert last_sent(page) == [("system", "Be brief"), ("user", "One")]
    say(page, "Two")
    expect(page.get_by_role("button", name="Regenerate")).to_have_count(2)
    script.say(client.served, "</think>", "x" * 3000)
    script.delay = 0.05
    page.get_by_role("button", name="Edit").last.press("Enter")
    page.get_by_label("Edit the message").fill("Three")
    page.keyboard.press("Enter")
    expect(page.locator(".assistant .text").last).to_contain_text("xxx")
    assert last_sent(page)[1:] == [("user", "One"), ("assistant", "First"), ("user", "Three")]
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: not client.get("/metrics")["queue"]["running"], 5)
    expect(page.locator(".figures").last).to_have_text("Stopped")
    page.reload()
    expect(page.locator("#messages li")).to_have_count(4)
    page.get_by_role("button", name="New chat").click()
    say(page, "x" * 5000)
    expect(page.locator("#messages li")).to_have_count(2)
    expect(page.locator(".assistant .error")).to_contain_text("prompt is too long")


def test_it_fits_a_phone_and_follows_the_dark_setting(page, client, script):
    script.say(client.served, "</think>", "y" * 200 + "\n```\n" + "z" * 200 + "\n```")
    page.set_viewport_size({"width": 320, "height": 600})
    page.goto(client.url)
    say(page, "w" * 200)
    expect(page.get_by_role("button", name="Regenerate")).to_be_in_viewport()
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert page.locator("html, #scroller").evaluate_all("all => all.map(each => each.scrollWidth)") == [320, 320]
    for scheme, colour in (("dark", "rgb(25, 22, 20)"), ("light", "rgb(251, 249, 246)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


def test_it_asks_for_the_key_until_it_is_right(page, tiny, script):
    with in_process(tiny(), api_key="sesame") as client:
        script.say(client.served, "Open")
        page.goto(client.url)
        expect(page.get_by_role("dialog")).to_be_visible()
        for key in ("wrong", "sesame"):
            expect(page.locator("#key-error")).to_have_text("That key was refused." if key == "sesame" else "")
            page.locator("#key").fill(key)
            page.locator("#key").press("Enter")
        say(page, "Hi")
        expect(page.locator(".assistant .text")).to_have_text("Open")
