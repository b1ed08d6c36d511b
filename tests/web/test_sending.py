"""The page sends each message to the model that it names, or says why it can't."""

import re

from playwright.sync_api import expect
from support.page import (
    PICTURE,
    attach,
    button,
    chat_requests,
    composer,
    converse,
    expect_shown,
    last_reply,
    last_sent,
    pick,
    save_settings,
    say,
    visit,
)


def file(name, data, kind="text/plain"):
    return {"name": name, "mimeType": kind, "buffer": data}


def test_an_image_attaches_before_its_model_has_loaded_and_never_goes_to_a_text_model(page, several, script):
    script.say(several.served, "Red")
    listed = {model["id"]: model for model in several.get("/v1/models")["data"]}
    assert [name for name in listed if "vision" in listed[name]["capabilities"]] == ["seer"]
    assert not listed["seer"]["loaded"]
    visit(page, several, "seer")
    attach(page, PICTURE)
    expect(page.locator("#attached img")).to_be_visible()
    pick(page, "plain")
    say(page, "Look")
    expect(page.locator("#notices")).to_contain_text("red.png is an image, and this model reads only text")
    expect(composer(page)).to_have_value("Look")
    pick(page, "seer")
    converse(page, "Look")

    pick(page, "plain")
    converse(page, "More")
    expect(last_reply(page)).to_contain_text("This model could not see the image above")
    button(page, "Regenerate").first.click()
    expect(last_reply(page)).to_contain_text("red.png is an image, and this model reads only text")
    assert [request["model"] for request in chat_requests(page)] == ["seer", "plain"]


def test_a_bad_file_is_refused_by_name_and_cause_and_edit_removes_a_file(page, several, script):
    script.say(several.served, "Seen")
    visit(page, several, "seer")
    refused = {
        "broken.png is not a PNG": file("broken.png", b"text", "image/png"),
        "half.png is damaged": file("half.png", PICTURE["buffer"][:60], "image/png"),
        "paper.pdf is a PDF": file("paper.pdf", b"%PDF-1.7" + b"a" * 2**20, "application/pdf"),
        "big.zip is neither UTF-8 text": file("big.zip", b"\0" * (2**20 + 1), "application/zip"),
        "long.txt is too long for the model's context of 512 tokens": file("long.txt", b"x" * 600),
        "two.txt, with the other files, is too long": file("two.txt", b"x" * 300),
    }
    attach(page, file("one.txt", b"x" * 300), *refused.values(), file("note.txt", b"Hi"))
    for complaint in refused:
        expect(page.locator("#notices")).to_contain_text(complaint)
    expect(page.locator("#attached span")).to_have_text(["one.txt", "note.txt"])
    converse(page, "Read")
    button(page, "Edit").click()
    button(page, "Remove one.txt").click()
    button(page, "Save and send").click()
    expect(page.locator(".user .attachments span")).to_have_text(["note.txt"])
    expect_shown(page, "Read", "Seen")
    assert last_sent(page) == ["note.txt:\n```\nHi\n```\n\nRead"]


def test_a_chat_keeps_its_model_and_its_settings_to_itself(page, several, script):
    script.say(several.served, "Yes")
    visit(page, several)
    converse(page, "One")
    several.post("/api/generate", model="plain", keep_alive=0)
    several.chat(model="strict", max_tokens=1)
    page.reload()
    expect(page.locator("optgroup[label='Loads when asked'] [value=plain]")).to_be_attached()
    save_settings(page, {"System prompt": "Be brief"})
    converse(page, "Two")
    pick(page, "cutter")
    converse(page, "Three")
    expect(page.locator(".assistant .model")).to_have_text(["plain", "plain", "cutter"])
    with page.expect_download() as download:
        button(page, "Export One").click()
    assert re.findall(r"## Assistant \((\w+)\)", download.value.path().read_text()) == ["plain", "plain", "cutter"]

    button(page, "New chat").click()
    expect(page.locator("#system-shown")).to_be_hidden()
    expect(page.get_by_label("Model")).not_to_have_value("cutter")
    pick(page, "strict")
    save_settings(page, {"Most tokens a reply": "2"})
    converse(page, "Four")
    pick(page, "plain")
    button(page, "Continue").click()
    expect_shown(page, "Four", "YeYe")
    assert chat_requests(page)[-1]["model"] == "strict"
    button(page, "New chat").click()
    converse(page, "Five")
    assert (chat_requests(page)[-1]["model"], chat_requests(page)[-1]["max_tokens"]) == ("strict", 2)

    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "plain"}]}))
    expect(page.locator("optgroup[label='Not served'] option:checked")).to_have_text("strict")
    say(page, "Six")
    expect(page.locator("#notices")).to_contain_text("strict is not served here now")


def test_a_full_context_costs_only_what_it_must_and_only_on_its_branch(page, several, script):
    script.say(several.served, "Yes")
    visit(page, several, "plain")
    converse(page, "One", "z" * 600)
    expect(last_reply(page)).to_contain_text("This message is too long for the model's context of 512 tokens. Edit it")
    expect(page.locator(".way-on")).to_have_count(0)
    converse(page, "a" * 200)
    assert last_sent(page) == ["One", "Yes", "a" * 200]
    expect(page.locator(".left-out")).to_have_count(2)

    converse(page, "b" * 300)
    button(page, "Leave out older turns").click()
    expect(last_reply(page)).to_contain_text(re.compile("Yes.*The first 6 messages were left out", re.DOTALL))
    assert last_sent(page) == ["b" * 300]
    button(page, "Edit").nth(1).click()
    page.get_by_label("Edit the message").fill("Two")
    page.keyboard.press("Enter")
    expect_shown(page, "One", "Yes", "Two", "Yes")
    converse(page, "Three", "Four", "Five")
    assert len(last_sent(page)) == 9
    button(page, "Previous version").click()
    expect(page.locator(".left-out")).to_have_count(6)
    button(page, "Send them again").click()
    expect(page.locator(".left-out")).to_have_count(2)


def test_a_reply_that_fills_the_context_gets_true_advice_and_the_servers_cut_shows(page, several, script):
    script.say(several.served, "Yes")
    visit(page, several, "cutter")
    converse(page, "a" * 300, "b" * 300)
    expect(page.locator(".divider")).to_have_text("The server cut the messages above, to fit the context.")
    expect(page.locator(".left-out")).to_have_count(2)
    expect(last_reply(page)).to_contain_text("The first 2 messages were cut by the server")

    pick(page, "plain")
    script.say(several.served, "y" * 600)
    converse(page, "Go")
    for _ in range(2):  # to make room for the question, and then for the rest of the reply
        button(page, "Leave out older turns").click()
        expect(last_reply(page)).to_contain_text("left out")
    expect(last_reply(page)).to_contain_text("This reply filled the model's context, so it can't go on")
    expect(page.locator(".way-on")).to_have_count(0)
    save_settings(page, {"System prompt": "s" * 600})
    converse(page, "Hi")
    expect(last_reply(page)).to_contain_text("The system prompt is too long")


def test_a_template_that_wants_roles_to_alternate_takes_a_question_after_an_early_stop(page, several, script):
    script.say(several.served, "Yes")
    visit(page, several, "strict")
    page.route("**/chat/completions", lambda route: None, times=1)  # no byte of the first reply comes
    with page.expect_request("**/chat/completions"):
        say(page, "One")
    composer(page).press("Escape")
    expect(last_reply(page)).to_contain_text("Stopped")
    converse(page, "Two")
    expect_shown(page, "One", "", "Two", "Yes")
    assert last_sent(page) == ["One", "Two"]


def test_the_servers_cut_shows_for_a_reply_that_is_stopped(page, several, script):
    script.say(several.served, "Yes")
    visit(page, several, "cutter")
    converse(page, "a" * 300)
    script.say(several.served, "y" * 150)
    script.delay = 0.2
    say(page, "b" * 300)
    expect(last_reply(page).locator(".text")).to_contain_text("yy")
    composer(page).press("Escape")
    expect(last_reply(page)).to_contain_text("Stopped · The first 2 messages were cut by the server")
