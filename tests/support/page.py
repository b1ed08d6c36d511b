"""What a user does on the web page, and what they see there."""

from playwright.sync_api import expect

from support.pictures import saved, sign

PICTURE = {"name": "red.png", "mimeType": "image/png", "buffer": saved(sign("red", "A", (32, 32)))}
_READ_STORES = """async () => {
    const database = await import("./page/database.js");
    return (await Promise.all(["conversations", "messages", "drafts"].map(database.loadAll))).flat();
}"""


def new_tab(context, address=None):
    tab = context.new_page()
    tab.requests = []
    tab.on("request", lambda request: tab.requests.append(request))
    if address:
        tab.goto(address)
    return tab


def visit(page, client, model=None, host="127.0.0.1"):
    response = page.goto(client.url.replace("127.0.0.1", host))
    expect(page.locator("#model option")).not_to_have_count(0)
    if model:
        pick(page, model)
    return response


def pick(page, model):
    page.get_by_label("Model").select_option(model)


def composer(page):
    return page.get_by_label("Message", exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def last_reply(page):
    return page.locator(".assistant").last


def say(page, text):
    expect(page.locator("#send")).to_be_visible()  # Enter does nothing while a reply grows
    composer(page).fill(text)
    composer(page).press("Enter")


def converse(page, *questions):
    for question in questions:
        before = page.locator(".assistant").count()
        say(page, question)
        expect(page.locator(".assistant[aria-busy=false]")).to_have_count(before + 1)
        expect_settled(page)


def expect_settled(page):
    """Wait until every reply has ended and been rendered. Until then, buttons move or are replaced under a click."""
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


def reload_with_draft(page):
    """Reload once what was typed has been stored. Any sooner, the browser would warn of losing it."""
    stored(page)  # a read waits for the writes before it
    page.reload()


def attach(page, *files):
    page.locator("#files").set_input_files(files)
    expect(page.locator("#reading")).to_be_hidden()


def save_settings(page, values):
    button(page, "Settings").click()
    for label, value in values.items():
        page.get_by_label(label).fill(value)
    button(page, "Save").click()
    expect(page.locator("#settings-dialog")).to_be_hidden()


def chat_requests(page):
    return [request.post_data_json for request in page.requests if request.url.endswith("/chat/completions")]


def last_sent(page):
    return [message["content"] for message in chat_requests(page)[-1]["messages"]]


def expect_shown(page, *texts):
    expect(page.locator("#messages .text")).to_have_text(list(texts))
    expect_settled(page)


def stored(page):
    """Return every record in the browser's storage."""
    return page.evaluate(_READ_STORES)
