"""The page loses nothing: not to another tab, a reload, a stray key or an upgrade."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect
from support.page import (
    button,
    chat_requests,
    composer,
    converse,
    expect_shown,
    last_reply,
    last_sent,
    new_tab,
    pick,
    reload_with_draft,
    save_settings,
    say,
    stored,
    visit,
)
from support.servers import wait_until

# A tab that the browser has put to sleep hears nothing from the others.
DEAF = """
BroadcastChannel.prototype.addEventListener = () => {};
addEventListener("focus", (event) => event.stopImmediatePropagation());
"""
LONG = "x" * 400
FILL_STORES = """async (stores) => {
    const database = await import("./page/database.js");
    for (const [name, records] of Object.entries(stores)) {
        for (const record of records) {
            for (const file of (record.attachments ?? []).filter((each) => each.image)) {
                const bytes = Uint8Array.from(atob(file.image.split(",")[1]), (each) => each.charCodeAt(0));
                file.image = new Blob([bytes], { type: "image/png" });
            }
            await database.save(name, record);
        }
    }
}"""
HOLD_STORES = """() => new Promise((held) => {
    window.isHolding = true;
    indexedDB.open("warmlm").onsuccess = ({ target: { result: database } }) => {
        const store = database.transaction(database.objectStoreNames, "readwrite").objectStore("drafts");
        const stayOpen = () => window.isHolding && (store.count().onsuccess = stayOpen);
        store.count().onsuccess = () => held(Boolean(stayOpen()));
    };
})"""


@contextmanager
def slow_storage(page):
    """Keep every write from being committed until the block ends, as a slow disk does."""
    page.evaluate(HOLD_STORES)
    yield
    page.evaluate("window.isHolding = false")


def after_drawing(page, selector):
    """Count the elements that match, once the page has had time to draw."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.locator(selector).count()


def warns_before_closing(page):
    return not page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")


def begin_slow_reply(page, several, script):
    script.say(several.served, LONG)
    script.delay = 0.2
    say(page, "Go")
    expect(last_reply(page).locator(".text")).to_contain_text("x")
    wait_until(lambda: any("x" in record.get("content", "") for record in stored(page)))


def test_a_change_is_shown_as_done_only_once_it_is_stored(page, several, script):
    script.say(several.served, "Yes")
    visit(page, several)
    requests = []
    page.route("**/chat/completions", lambda route: requests.append(route), times=1)
    with slow_storage(page):
        say(page, "One")
        assert not after_drawing(page, ".user")
    wait_until(lambda: after_drawing(page, ".user") and requests)
    with slow_storage(page):
        requests[0].continue_()
        expect(page.locator("#announcer")).to_have_text("Yes")
        assert not after_drawing(page, ".assistant[aria-busy=false]")
    expect_shown(page, "One", "Yes")

    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief")
    with slow_storage(page):
        button(page, "Save").click()
        assert after_drawing(page, "dialog[open], #system-shown[hidden]") == 2
    expect(page.locator("#settings-dialog")).to_be_hidden()
    page.reload()
    expect(page.locator("#system-shown")).to_contain_text("Be brief")
    expect_shown(page, "One", "Yes")

    page.once("dialog", lambda dialog: dialog.accept())
    with slow_storage(page):
        button(page, "Delete One").click()
        assert after_drawing(page, ".user")
    expect_shown(page)
    page.reload()
    assert stored(page) == []


def test_the_browser_asks_before_it_drops_what_is_not_stored_yet(page, several):
    visit(page, several)
    for change in (lambda: composer(page).fill("Half"), lambda: pick(page, "strict")):
        with slow_storage(page):
            change()
            assert warns_before_closing(page)
        stored(page)
        assert not warns_before_closing(page)
    page.reload()
    expect(composer(page)).to_have_value("Half")
    expect(page.get_by_label("Model")).to_have_value("strict")


def test_a_second_tab_follows_a_reply_its_settings_and_its_deletion(page, several, script):
    visit(page, several)
    begin_slow_reply(page, several, script)
    other = new_tab(page.context, page.url)
    expect(last_reply(other)).to_have_attribute("aria-busy", "true")
    button(other, "Stop").click()
    expect(last_reply(page)).to_contain_text("Stopped")
    script.say(several.served, " End")
    script.delay = 0
    button(other, "Continue").click()
    expect_shown(page, "Go", re.compile("^x+ End$"))

    save_settings(other, {"System prompt": "Be brief"})
    expect(page.locator("#system-shown")).to_contain_text("Be brief")
    composer(page).fill("Mine")
    composer(other).fill("Yours")
    reload_with_draft(page)
    expect(composer(page)).to_have_value("Mine")

    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete Go").click()
    expect(other.locator("#notices")).to_contain_text("deleted in another tab")
    expect_shown(other)
    expect(composer(other)).to_have_value("Yours")
    assert [record["id"].split()[0] for record in stored(other)] == ["new"]


def test_a_tab_that_missed_the_changes_overwrites_none_and_revives_nothing(page, several, script):
    visit(page, several)
    begin_slow_reply(page, several, script)
    stale = new_tab(page.context)
    stale.add_init_script(DEAF)
    stale.goto(page.url)
    expect(button(stale, "Continue")).to_be_visible()
    script.delay = 0
    expect(button(page, "Regenerate")).to_be_visible()
    save_settings(page, {"System prompt": "Be brief"})
    pick(stale, "strict")
    button(stale, "Continue").click()
    expect_shown(stale, "Go", LONG)
    expect(stale.locator("#system-shown")).to_contain_text("Be brief")
    expect(page.get_by_label("Model")).to_have_value("strict")
    assert not chat_requests(stale)

    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete Go").click()
    expect(page.locator("#conversations a")).to_have_count(0)
    button(stale, "Regenerate").click()
    expect(stale.locator("#notices")).to_contain_text("deleted in another tab")
    assert stored(stale) == []


def test_a_closed_tab_leaves_its_reply_and_its_draft_to_the_next(page, several, script):
    visit(page, several)
    begin_slow_reply(page, several, script)
    composer(page).fill("Half")
    wait_until(lambda: any(record.get("text") == "Half" for record in stored(page)))
    address = page.url
    page.close()
    later = new_tab(page.context, address)
    expect(last_reply(later)).to_contain_text("Interrupted")
    expect(button(later, "Continue")).to_be_visible()
    expect(composer(later)).to_have_value("Half")
    assert not chat_requests(later)


def test_no_stray_click_key_or_reload_loses_what_is_being_typed(page, several, script):
    visit(page, several)
    begin_slow_reply(page, several, script)
    button(page, "Edit").click()
    editor = page.get_by_label("Edit the message")
    editor.fill("Go\non")
    composer(page).fill("Half")
    reload_with_draft(page)
    expect(editor).to_have_value("Go\non")
    page.get_by_label("Search conversations").press("Escape")
    editor.press("Escape")
    composer(page).dispatch_event("keydown", {"key": "Escape", "isComposing": True})
    length = len(last_reply(page).locator(".text").inner_text())
    expect(last_reply(page).locator(".text")).to_contain_text("x" * (length + 3))

    button(page, "Stop").click()
    expect(page.locator("#send")).to_be_visible()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    composer(page).dispatch_event("keydown", {"key": "Enter", "keyCode": 229})  # as Safari ends a composition
    composer(page).dispatch_event("keydown", {"key": "Enter", "repeat": True})
    button(page, "Edit").dblclick()
    expect(editor).to_have_value("Go\non")
    expect(composer(page)).to_have_value("Half")
    expect(page.locator(".user")).to_have_count(1)


def test_reasoning_outlasts_a_reload_and_a_stop(page, several, script):
    script.say(several.served, LONG, "</think>", "Done")
    script.delay = 0.1
    visit(page, several, "thinker")
    say(page, "Think")
    reasoning = last_reply(page).locator(".reasoning div")
    page.get_by_text("Reasoning…").click()
    expect(reasoning).to_be_visible()
    wait_until(lambda: any("xx" in record.get("reasoning", "") for record in stored(page)))
    page.reload()
    expect(page.locator(".version")).to_have_text("2 / 2")
    expect(reasoning).to_contain_text("x")
    button(page, "Stop").click()
    script.delay = 0
    button(page, "Try again").click()
    expect_shown(page, "Think", "Done")
    assert last_sent(page) == ["Think"]
    for version in ("2 / 3", "1 / 3"):
        button(page, "Previous version").click()
        expect(page.locator(".version")).to_have_text(version)
        expect(last_reply(page)).to_contain_text("Stopped")
        expect(reasoning).to_contain_text("x")


def test_what_version_0_2_stored_opens_unchanged(page, several, script):
    """The file is a dump of the three stores, after that version's page was used in Chromium."""
    script.say(several.served, "</think>", "New")
    visit(page, several)
    page.evaluate(FILL_STORES, json.loads((Path(__file__).parent / "stored-0.2.json").read_text()))
    before = [record for record in stored(page) if "text" not in record]
    page.reload()
    expect(composer(page)).to_have_value("Unsent")
    expect(page.locator("#system-shown")).to_contain_text("Be brief")
    page.get_by_role("link", name="One").click()
    expect_shown(page, "One", "Yes", "Two", "Yes")
    expect(page.locator(".assistant .model")).to_have_text(["thinker"] * 2)
    expect(page.locator(".version")).to_have_text("1 / 2")
    expect(composer(page)).to_have_value("A draft")
    page.get_by_role("link", name="Look").click()
    expect(page.locator(".user img").first).to_have_js_property("naturalWidth", 8)
    page.get_by_role("link", name="aaa").click()
    expect(page.locator(".left-out")).to_have_count(2)
    assert [record for record in stored(page) if "text" not in record] == before

    converse(page, "On")
    assert last_sent(page) == ["b" * 250, "**Yes**", "On"]
    page.reload()
    expect(page.locator(".left-out")).to_have_count(2)
    page.get_by_role("link", name="Look").click()
    button(page, "Try again").click()
    expect(last_reply(page)).to_contain_text("broken.png is not a PNG, JPEG, WebP or GIF file. Edit its message")
