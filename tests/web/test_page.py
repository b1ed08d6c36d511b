"""The web page, in a real Chromium, against a real server with a scripted model."""

import json
import re
import socket

import pytest
from playwright.sync_api import expect
from support.page import (
    PICTURE,
    button,
    chat_requests,
    composer,
    converse,
    expect_shown,
    last_sent,
    reload_with_draft,
    save_settings,
    say,
    visit,
)
from support.servers import in_process, wait_until
from support.tiny import THINKING


@pytest.fixture(scope="module")
def client(tiny):
    with in_process(tiny(template=THINKING), temperature=0, draft="none") as client:
        yield client


def test_a_reply_is_rendered_as_markdown_and_its_markup_stays_text(page, client, script):
    markup = '<img src=x onerror="alert(1)"><script>alert(2)</script> [link](javascript:alert(3))'
    blocks = "\n\n|a|b|\n|-|-|\n|1|2|\n\n> quoted\n\n- ```html\n  <h1>Hi</h1>\n  ```\n\nDone."
    script.say(client.served, "Hmm <b>", "</think>", f"{markup} **bold**{blocks}")
    policy = visit(page, client).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    say(page, "<i>Hello</i>")
    reply = page.locator(".assistant")
    expect(reply.locator(".figures")).to_have_text(re.compile(r"[\d.]+ tokens/s .* 0 of \d+ prompt tokens from"))
    expect(reply.locator(".text > p")).to_have_text([f"{markup} bold", "Done."])
    expect(reply.locator("strong, td, blockquote, li pre")).to_have_text(["bold", "1", "2", "quoted", "<h1>Hi</h1>"])
    expect(reply.locator("pre .name")).to_have_text(["h1", "h1"])
    expect(page.locator("#messages, #conversations").locator("img, script, h1, i, b, .text a")).to_have_count(0)
    expect(reply.get_by_text("Hmm <b>")).to_be_hidden()
    reply.get_by_text("Reasoning").press("Enter")
    expect(reply.get_by_text("Hmm <b>")).to_be_visible()
    expect(page.locator("#memory strong")).to_have_text(re.compile(r"\d [MG]B"))
    assert all(request.url.startswith(client.url) for request in page.requests)


def test_regenerating_and_editing_make_warm_branches_with_a_way_back(page, client, script):
    script.say(client.served, "</think>", "First")
    visit(page, client)
    converse(page, "One", "Two")
    script.say(client.served, "</think>", "Other")
    button(page, "Regenerate").first.click()
    expect_shown(page, "One", "Other")
    expect(page.locator(".assistant .figures")).to_have_text(re.compile(r" [1-9]\d+ of"))
    button(page, "Previous version").click()
    expect_shown(page, "One", "First", "Two", "First")

    button(page, "Edit").last.click()
    page.get_by_label("Edit the message").fill("Left open")
    converse(page, "Three")
    expect_shown(page, "One", "First", "Two", "First", "Three", "Other")
    expect(page.locator(".user .text").nth(1)).to_be_visible()
    assert last_sent(page) == ["One", "First", "Two", "First", "Three"]

    button(page, "Edit").nth(1).click()
    page.keyboard.press("Enter")
    expect_shown(page, "One", "First", "Left open", "Other")
    expect(button(page, "Send")).to_be_visible()
    page.reload()
    expect(page.locator(".version")).to_have_text(["1 / 2", "2 / 2"])


def test_a_stream_keeps_the_selection_and_the_scroll_and_goes_on_after_a_reload(page, client, script):
    script.say(client.served, "</think>", "Begin" + "\n\nx" * 900)
    script.delay = 0.02
    page.set_viewport_size({"width": 800, "height": 400})
    visit(page, client)
    composer(page).fill("Go")
    button(page, "Send").dblclick(delay=60)
    paragraphs = page.locator(".assistant .text p")
    scroller = page.locator("#scroller")

    def wait_for_more():
        expect(paragraphs.nth(paragraphs.count() + 3)).to_be_attached()

    expect(paragraphs.nth(14)).to_be_attached()
    wait_until(lambda: scroller.evaluate("each => each.scrollTop") > 0)
    assert len(chat_requests(page)) == 1
    scroller.evaluate("each => { each.scrollTop = 0 }")
    wait_for_more()
    assert scroller.evaluate("each => each.scrollTop") == 0
    paragraphs.first.dblclick(position={"x": 9, "y": 9})
    wait_for_more()
    assert page.evaluate("getSelection().toString()").strip() == "Begin"

    composer(page).fill("A draft")
    reload_with_draft(page)
    expect(composer(page)).to_have_value("A draft")
    expect(paragraphs.nth(14)).to_be_attached()
    wait_for_more()
    assert chat_requests(page)[-1]["continue_final_message"] and last_sent(page)[-1].startswith("Begin\n\nx")
    button(page, "Stop").click()
    expect(page.locator(".assistant .figures")).to_have_text("Stopped")
    wait_until(lambda: not client.get("/metrics")["queue"]["running"])


def test_conversations_are_listed_searched_exported_and_deleted(page, client, script):
    script.say(client.served, "</think>", "Noted")
    visit(page, client)
    converse(page, "Apples", "With a Quince")
    button(page, "New chat").click()
    expect_shown(page)
    converse(page, "Pears")
    titles = page.locator("#conversations a")
    expect(titles).to_have_text(["Pears", "Apples"])
    page.get_by_label("Search conversations").fill("quince")
    expect(titles).to_have_text(["Apples"])
    titles.click()
    expect_shown(page, "Apples", "Noted", "With a Quince", "Noted")
    with page.expect_download() as download:
        button(page, "Export Apples").click()
    opening = f"# Apples\n\n## User\n\nApples\n\n## Assistant ({client.served.name})\n\nNoted\n"
    assert download.value.path().read_text().startswith(opening)
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete Apples").click()
    expect_shown(page)
    page.reload()
    expect(titles).to_have_text(["Pears"])
    with page.expect_download() as download:
        button(page, "Export all").click()
    [kept] = json.loads(download.value.path().read_text())["conversations"]
    assert [message["content"] for message in kept["messages"]] == ["Pears", "Noted"]


def test_the_picked_model_the_settings_and_the_attachments_are_sent(page, client, script):
    script.say(client.served, "</think>", "Seen")
    entries = [
        {"id": "org/sees", "loaded": False, "capabilities": ["chat", "vision"]},
        {"id": "reads", "loaded": True, "capabilities": ["chat"]},
        {"id": "embeds", "loaded": True, "capabilities": ["embeddings"]},
    ]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": entries}))
    visit(page, client)
    expect(page.locator("#model option")).to_have_text(["reads", "sees"])
    expect(page.locator("optgroup[label=Loaded] option")).to_have_text(["reads"])
    save_settings(page, {"System prompt": "Be brief", "Temperature": "0", "Top-k": "7"})

    notes = {"name": "notes.txt", "mimeType": "text/plain", "buffer": "Zoë\r\n```\r\n".encode("utf-16")}
    binary = {"name": "a.zip", "mimeType": "application/zip", "buffer": b"PK\0\0"}
    page.locator("#files").set_input_files([PICTURE, notes, binary])
    expect(page.locator("#notices")).to_contain_text(
        re.compile("red.png is an image, and this model reads only text.* a.zip is")
    )
    page.get_by_label("Model").select_option("org/sees")
    page.locator("#files").set_input_files(PICTURE)
    expect(page.locator("#attached li")).to_have_count(2)
    for event, kind, field in (("drop", "DragEvent", "dataTransfer"), ("paste", "ClipboardEvent", "clipboardData")):
        composer(page).evaluate(f"""input => {{
            const data = new DataTransfer();
            data.items.add(new File(["{event}"], "{event}.md"));
            input.dispatchEvent(new {kind}("{event}", {{ {field}: data, bubbles: true }}));
        }}""")
        expect(page.locator("#attached")).to_contain_text(f"{event}.md")
    button(page, "Remove drop.md").click()
    reload_with_draft(page)
    expect(page.locator("#attached li")).to_have_count(3)
    converse(page, "Look")

    sent = chat_requests(page)[-1]
    assert (sent["model"], sent["temperature"], sent["top_k"], "seed" in sent) == ("org/sees", 0, 7, False)
    system, (image, text) = last_sent(page)
    assert system == "Be brief" and image["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert text["text"] == "notes.txt:\n````\nZoë\n```\n````\n\npaste.md:\n```\npaste\n```\n\nLook"
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 32)


def test_a_full_context_and_a_full_storage_each_give_a_message_and_a_way_on(page, client, script):
    script.say(client.served, "</think>", "Yes")
    visit(page, client)
    converse(page, "a" * 2500, "b" * 2500)
    expect(page.locator(".assistant .error").last).to_contain_text("does not fit the model's context")
    button(page, "Leave out older turns").click()
    expect(page.locator(".assistant .text").last).to_have_text("Yes")
    assert last_sent(page) == ["b" * 2500]
    expect(page.locator(".left-out")).to_have_count(2)

    # The browser remembers for a while that a database had room, so the quota is set before a new one opens.
    other = client.url.replace("127.0.0.1", "localhost")
    devtools = page.context.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": other, "quotaSize": 1})
    visit(page, client, host="localhost")
    converse(page, "Unsaved")
    expect(page.locator("#notices")).to_contain_text("The browser's storage is full")
    with page.expect_download() as download:
        page.locator("#notices").get_by_text("Export all").click()
    assert "Unsaved" in download.value.path().read_text()
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": other})
    button(page, "Save again").click()
    expect(page.locator("#notices")).to_be_empty()
    page.reload()
    expect_shown(page, "Unsaved", "Yes")


def test_it_fits_a_phone_and_follows_the_dark_setting(page, client, script):
    script.say(client.served, "</think>", "y" * 200 + "\n```\n" + "z" * 200 + "\n```")
    page.set_viewport_size({"width": 320, "height": 600})
    visit(page, client)
    converse(page, "w" * 200)
    expect(page.locator("pre")).to_have_text("z" * 200)
    expect(button(page, "Regenerate")).to_be_in_viewport()
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    boxes = page.locator("html, #scroller, header, #status, figure")
    assert not any(boxes.evaluate_all("all => all.map(each => each.scrollWidth > each.clientWidth)"))
    button(page, "Chats").click()
    expect(page.locator("#conversations a")).to_be_in_viewport(ratio=1)
    for scheme, colour in (("dark", "rgb(25, 22, 20)"), ("light", "rgb(251, 249, 246)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


def test_it_shows_a_stopped_or_frozen_server_as_down_and_recovers_with_its_key(page, tiny, script):
    status = page.locator("#status")
    with in_process(tiny()) as client:
        visit(page, client)
        expect(status).to_contain_text("Ready")
    expect(status).to_have_text("The server can't be reached")
    converse(page, "Hi")
    expect(page.locator(".assistant .error")).to_have_text("The server can't be reached.")
    with socket.create_server(client.address):  # it takes connections and answers none, as a frozen server does
        expect(status).to_have_text("The server is not answering")
    with in_process(tiny(), port=client.address[1], api_key="sesame") as client:
        script.say(client.served, "**Open**")
        expect(page.get_by_role("dialog")).to_be_visible()
        for key, complaint in (("wrong", ""), ("sesame", "That key was refused.")):
            expect(page.locator("#key-error")).to_have_text(complaint)
            page.locator("#key").fill(key)
            page.locator("#key").press("Enter")
        button(page, "Try again").click()
        expect(page.locator(".assistant strong")).to_have_text("Open")
        expect(status).to_contain_text("Ready")
