"""What the page shows is whole and true now, and the focus and the direction of text follow it."""

from playwright.sync_api import expect
from support.page import button, composer, converse, expect_shown, last_reply, visit
from support.servers import in_process

# The part of the page's width that lies to the left of an element's text.
TEXT_START = """(each) => {
    const range = new Range();
    range.selectNodeContents(each);
    const frame = each.closest(".text").getBoundingClientRect();
    return (range.getBoundingClientRect().left - frame.left) / frame.width;
}"""


def test_all_that_the_model_wrote_shows_with_its_formulas_and_in_its_own_direction(page, several, script):
    lines = ["1048576.", "[1]: https://a.b/c", r"C:\Users\me\.ssh costs $5 and $10", "Python هي لغة برمجة"]
    blocks = ["|a|b|\n|-|-|\n|`x|y`|z|", "123456789. far", r"\( \frac{1}{x^2} \)", "- مرحبا", "$" + "a+" * 60 + "b$"]
    script.say(several.served, "\n\n".join(lines + blocks))
    visit(page, several)
    converse(page, "مرحبا")
    text = last_reply(page).locator(".text")
    expect(text.locator("> p")).to_contain_text(lines)
    expect(text.locator("td")).to_have_text(["x|y", "z"])
    above, below = (part.bounding_box() for part in text.locator("mfrac > *").all())
    assert above["y"] + above["height"] <= below["y"]
    assert text.locator("ol li").evaluate(TEXT_START) > 0.1  # its number has room
    assert text.locator("> p").nth(3).evaluate(TEXT_START) > 0.5 and text.locator("ul li").evaluate(TEXT_START) > 0.5
    assert page.locator("#scroller").evaluate("each => each.scrollWidth <= each.clientWidth")
    expect(page.locator("#conversations a")).to_have_css("direction", "rtl")
    composer(page).fill("مرحبا\n\n\n.")
    expect(composer(page)).to_have_css("direction", "rtl")
    assert composer(page).evaluate("each => each.scrollHeight <= each.clientHeight + 1")


def test_an_error_goes_when_its_cause_does_and_a_missing_key_is_not_ready(page, tiny, script):
    with in_process(tiny()) as client:
        visit(page, client)
    converse(page, "Hi")
    error = last_reply(page).locator(".error")
    expect(error).to_have_text("The server can't be reached.")
    with in_process(tiny(), port=client.address[1], api_key="sesame"):
        expect(page.get_by_role("dialog")).to_be_visible()
        page.keyboard.press("Escape")
        expect(error).to_be_hidden()
        expect(last_reply(page)).to_contain_text("The connection was lost")
        expect(page.locator("#status")).to_have_text("The server needs its key")
        button(page, "Enter the key").click()
        page.locator("#key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#status")).to_contain_text("Ready")


def test_an_arrow_opens_the_branch_last_read_and_the_focus_follows_each_action(page, several, script):
    script.say(several.served, "Old")
    visit(page, several)
    converse(page, "One", "Two")
    script.say(several.served, "New")
    button(page, "Regenerate").last.press("Enter")
    expect_shown(page, "One", "Old", "Two", "New")
    expect(composer(page)).to_be_focused()
    button(page, "Previous version").press("Enter")
    expect(button(page, "Next version")).to_be_focused()
    button(page, "Regenerate").first.click()
    expect_shown(page, "One", "New")
    page.reload()
    button(page, "Previous version").click()
    expect_shown(page, "One", "Old", "Two", "Old")

    button(page, "New chat").click()
    page.get_by_label("Search conversations").fill("two")
    converse(page, "Three")
    expect(page.locator("#conversations a")).to_have_text(["Three", "One"])
    page.get_by_role("link", name="One").press("Enter")
    expect_shown(page, "One", "Old", "Two", "Old")
    expect(composer(page)).to_be_focused()

    page.set_viewport_size({"width": 360, "height": 640})
    button(page, "Chats").press("Enter")
    expect(button(page, "New chat")).to_be_focused()
    composer(page).focus()
    expect(button(page, "New chat")).to_be_focused()  # what the drawer covers can't take the focus
    page.keyboard.press("Escape")
    expect(button(page, "Chats")).to_be_focused()


def test_the_drawer_stays_open_until_the_screen_is_wide_again(page, several):
    visit(page, several)
    # The browser reports a changed media query after this event, and so after a quick press.
    page.evaluate("addEventListener('resize', () => document.getElementById('menu').click(), { once: true })")
    with page.expect_console_message(lambda line: line.text == "narrow"):
        page.evaluate("void (matchMedia('(max-width: 400px)').onchange = () => console.log('narrow'))")
        page.set_viewport_size({"width": 360, "height": 640})
    expect(button(page, "New chat")).to_be_focused()
    page.set_viewport_size({"width": 1280, "height": 640})
    expect(page.locator("main")).to_have_js_property("inert", False)
