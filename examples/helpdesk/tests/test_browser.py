"""The whole desk in Chromium. All that changes on a page came by its WebSocket, unless the test reloads it."""

import os
import shutil
import signal

import pytest
from launch import HERE
from people import PATIENCE, REFUND, hang_up, notes, statuses
from playwright.sync_api import expect, sync_playwright

WIDE, PHONE = {"width": 1200, "height": 700}, {"width": 375, "height": 667}


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not (program and (HERE / "frontend/dist").is_dir()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("This needs Chromium, and Node to build the pages.")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser


@pytest.fixture
def visit(browser, desk):
    """Each is another person's browser. No page may throw, or ask anything of another address than Django's."""
    contexts, faults = [], []

    def visit(name):
        contexts.append(context := browser.new_context(base_url=desk.backend.url, viewport=WIDE))
        context.set_default_timeout(PATIENCE * 1000)
        context.on("weberror", lambda it: faults.append(it.error))
        context.on("request", lambda it: it.url.startswith(f"{desk.backend.url}/") or faults.append(it.url))
        page = context.new_page()
        page.goto("/")
        log_in(page, name, desk.password)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


def log_in(page, name, password):
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(password)
    page.keyboard.press("Enter")
    expect(page.get_by_text("Live", exact=True)).to_be_visible()


def two_tabs(page):
    other = page.context.new_page()
    other.goto(page.url)
    return page, other


def press_at_once(tabs, name):
    """Double-click a button in each tab, and let no request reach Django until both have sent theirs."""
    held = []

    def hold(route):
        route.continue_() if route.request.method == "GET" else held.append(route)

    for tab in tabs:
        tab.route("**/api/**", hold)
        with tab.expect_request(lambda it: it.method != "GET"):
            tab.get_by_role("button", name=name, exact=True).dblclick()
    while len(held) < len(tabs):
        tabs[0].wait_for_timeout(1)
    for route in held:
        route.continue_()
    for route in held:
        route.request.response()
    for tab in tabs:
        tab.unroute("**/api/**")
    assert len(held) == len(tabs)


def check_looks(page):
    """Have axe look at the page, dark on a phone and light on a wide screen."""
    if not page.evaluate("!!window.axe"):
        page.evaluate((HERE / "frontend/node_modules/axe-core/axe.min.js").read_text())
    for size, scheme in ((PHONE, "dark"), (WIDE, "light")):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        found = page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]
        assert [(it["id"], it["nodes"][0]["html"]) for it in found if it["impact"] in ("serious", "critical")] == []
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def press(page, name):
    page.get_by_role("button", name=name).click()


def expect_state(page, text):
    expect(page.get_by_role("main").get_by_role("status")).to_have_text(text)


def lose_the_answer(route):
    if route.request.method != "POST":
        return route.continue_()
    assert route.fetch().status == 201
    route.abort()
    return route.request.frame.page.unroute("**/api/tickets")


def test_the_agent_is_killed_just_after_the_mail_is_accepted(desk, visit, models, on_next_mail):
    alice, sam = visit("alice"), visit("sam")
    subject = "<b>Anvil</b> & rope"
    models.may_write.clear()
    alice.get_by_label("Subject").fill(subject)
    alice.get_by_label("Message").fill(REFUND)
    alice.route("**/api/tickets", lose_the_answer)
    press(alice, "Open ticket")
    expect(alice.get_by_role("alert")).to_contain_text("not answering")
    press(alice, "Open ticket")
    expect(alice.get_by_role("log")).to_contain_text("Found Refunds")  # From the subgraph, while the writer is held.
    expect_state(alice, "Working on it")
    models.may_write.set()
    sam.get_by_role("link", name=subject).click()
    press(sam, "Edit")
    sam.get_by_label("Your draft").fill("Your money is on its way.")
    alice.get_by_label("Add a message").fill("A full refund, please.")
    press(alice, "Send")
    expect(sam.get_by_role("log")).to_contain_text("A full refund, please.")
    press(sam, "Ask for approval")
    expect(sam.get_by_role("alert")).to_have_text("Alice has written again. Read that first.")
    sam.reload()  # What he typed is kept, and so is what he has yet to read.
    expect(sam.get_by_role("note")).to_contain_text("Yours would replace this draft")
    check_looks(sam)
    press(sam, "I have read it")
    press(sam, "Ask for approval")
    expect(sam.get_by_role("region", name="Draft to approve")).to_contain_text("Your money is on its way.")
    assert desk.catcher.mails() == []

    on_next_mail(lambda _: desk.agent.kill())
    press(sam, "Approve and send")
    assert desk.agent.process.wait(PATIENCE) == -signal.SIGKILL
    desk.revive()

    for page in (alice, sam):
        expect_state(page, "Mail not confirmed")
        expect(page.get_by_role("log")).not_to_contain_text("Sent by mail")
    assert len(desk.catcher.mails()) == 1
    check_looks(alice)
    check_looks(sam)
    press(sam, "It arrived")
    expect_state(alice, "Answered")
    expect(alice.get_by_role("article").filter(has_text="Sent by mail")).to_contain_text("Your money is on its way.")
    expect(sam.get_by_role("log")).to_contain_text("Sam confirmed that the mail arrived.")
    expect(alice.get_by_role("log")).not_to_contain_text("Sam")
    [mail] = desk.catcher.mails()
    assert (mail["To"], mail["Subject"]) == ("alice@acme.example", f"Re: {subject}")
    assert mail.get_content() == "Your money is on its way."


def test_each_button_acts_once_though_double_clicked_in_two_tabs(desk, visit, alice, sam, on_next_mail):
    customer, before = two_tabs(visit("alice")), alice.listed()
    for tab in customer:
        tab.get_by_label("Subject").fill("Twice")
        tab.get_by_label("Message").fill(REFUND)
    check_looks(customer[0])
    press_at_once(customer, "Open ticket")
    [id] = alice.listed().keys() - before
    page = visit("sam")
    animations = page.context.new_cdp_session(page)
    animations.send("Animation.setPlaybackRate", {"playbackRate": 0})  # So the next tap follows at once.
    page.get_by_role("link", name="Twice").click()
    page.get_by_role("button", name="Approve and send").click(force=True)
    animations.send("Animation.setPlaybackRate", {"playbackRate": 1})
    staff = two_tabs(page)

    def write_again(text):
        for tab in staff:
            expect_state(tab, "Needs a person")
            tab.get_by_role("button", name="Use this text").first.click()
            expect(tab.get_by_label("Your draft")).to_have_value(text)
            tab.get_by_label("Your draft").fill("In my words.")
        press_at_once(staff, "Ask for approval")
        for tab in staff:
            expect(tab.get_by_role("region", name="Draft to approve")).to_contain_text("In my words.")

    expect_state(page, "Needs approval")
    check_looks(page)
    press_at_once(staff, "Reject")
    write_again(sam.read(id)["replies"][0]["body"])
    on_next_mail(hang_up)
    on_next_mail(hang_up)
    press_at_once(staff, "Approve and send")
    press_at_once(staff, "It did not: send it again")
    for tab in staff:
        expect(tab.get_by_text("attempt 2 is not confirmed")).to_be_visible()
    press_at_once(staff, "It did not: leave it")
    expect_state(page, "Needs a person")
    expect(page.get_by_text("The mail to alice@acme.example was not sent.")).to_be_visible()
    check_looks(page)
    assert len(desk.catcher.mails()) == 2

    write_again("In my words.")
    on_next_mail(hang_up)
    press_at_once(staff, "Approve and send")
    press_at_once(staff, "It arrived")
    expect(page.get_by_text("The mail was sent to alice@acme.example.")).to_be_visible()
    for tab in customer:
        expect_state(tab, "Answered")
        tab.get_by_label("Add a message").fill("Thanks.")
    press_at_once(customer, "Send")
    press_at_once(staff, "Close without a mail")
    expect_state(page, "Closed")
    check_looks(page)

    ticket = sam.read(id)
    assert [it["text"] for it in ticket["entries"] if it["kind"] == "customer"] == [REFUND, "Thanks."]
    assert (statuses(ticket), len(desk.catcher.mails())) == (["rejected", "failed", "sent"], 3)
    acts = ["rejected", "wrote", "approved", "found", "found", "wrote", "approved", "confirmed", "closed"]
    assert [it.split()[1] for it in notes(ticket) if it.startswith("Sam ")] == acts

    press_at_once(staff, "Log out")
    for tab in staff:
        expect(tab.get_by_label("Password")).to_be_visible()
    check_looks(page)


def test_a_low_ticket_opens_in_view_and_a_second_tab_follows_the_first_out(desk, visit, alice, add_answered):
    alice.wait(alice.open("Where is my parcel?", subject="Far down"), "answered")
    add_answered(30)
    page = visit("sam")
    for size in (WIDE, PHONE):
        page.set_viewport_size(size)
        page.get_by_role("link", name="Far down").click()
        expect(page.get_by_role("heading", name="Far down")).to_be_in_viewport()
        page.go_back()
    check_looks(page)
    _, other = two_tabs(page)
    other.get_by_role("link", name="Far down").click()
    press(other, "Write a mail")
    other.get_by_label("Your draft").fill("For Sam's eyes only.")

    press(page, "Log out")
    expect(other.get_by_label("Password")).to_be_visible()
    log_in(other, "sue", desk.password)

    expect(other.get_by_role("button", name="Write a mail")).to_be_visible()
    expect(other.get_by_role("banner")).to_contain_text("Sue, staff")
