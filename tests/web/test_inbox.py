"""Working through a full inbox in Chromium, by mouse, by touch and by keyboard."""

import re
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.server.desks import desks
from tests.support.inbox import ask, graphs
from tests.support.service import eventually
from tests.web.pages import PHONE, WIDE, button, link, press_at_once

shared, desk = desks(graphs)

ROWS = ".queue > ul > li"


def bobs_page(open_page, desk, at="", **options):
    return open_page(desk.server, desk.server.key("bob", "finance", tenant=desk.tenant), at, **options)


def row(page, order):
    return page.locator(ROWS).filter(has_text=re.compile(rf"\b{order}(?!\d)"))


def paid(service):
    return [it["order"] for it in service.received("refund")]


def centre(it):
    box = it.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def press(it, device):
    """Press what is wholly in view. Playwright's own click would scroll to it."""
    expect(it).to_be_enabled()
    expect(it).to_be_in_viewport(ratio=1)
    (it.page.touchscreen.tap if device is PHONE else it.page.mouse.click)(*centre(it))


def shows(page, order):
    expect(page.get_by_role("article")).to_contain_text(re.compile(rf"cents of {order}(?!\d)"))


def decisions_sent(page):
    sent = []
    page.on("request", lambda it: it.method == "POST" and sent.append(it.url.rpartition("/")[2]))
    return sent


@contextmanager
def time_stopped(page):
    """Stop the clock of the guard, which is that of animations, so that a slow machine cannot outlast a lock."""
    session = page.context.new_cdp_session(page)
    session.send("Animation.setPlaybackRate", {"playbackRate": 0})
    yield
    session.send("Animation.setPlaybackRate", {"playbackRate": 1})


def let_pass(page, milliseconds):
    page.evaluate("time => document.getAnimations().forEach(it => it.currentTime += time)", milliseconds)


def let_keys_act(page):
    """A deciding key acts by a timer, and the page's timers fire in order."""
    page.evaluate("new Promise(done => setTimeout(done, 350))")


def test_among_500_one_is_found_and_ten_are_worked_through_with_no_scrolling_back(desk, service, open_page):
    alice, expected = desk.server.http(desk.key), []
    for first in range(1000, 1500, 20):
        ask(alice, "refund", *(f"ORD-{number}" for number in range(first, first + 20)))

    for device in (WIDE, PHONE):
        page = bobs_page(open_page, desk, **device)
        queue = page.locator(".queue")
        expect(page.locator(".count")).to_have_text("500")
        expect(page).to_have_title("(500) Inbox · Counterfoil")
        page.get_by_label("Search").fill("ord-1377")
        expect(page.locator(ROWS)).to_have_text([re.compile("^Refund 1250 cents of ORD-1377")])
        press(row(page, "ORD-1377").get_by_role("link"), device)
        shows(page, "ORD-1377")
        assert page.url.endswith("?search=ord-1377")

        # She begins well down the list, and goes on past the end of its first page.
        page.locator(".count").click()
        expect(page.locator(ROWS)).to_have_count(25)
        ten = [it["arguments"]["order"] for it in alice.get("/v1/inbox?limit=31").json()["items"][20:]]
        page.locator(ROWS).nth(20).get_by_role("link").click()
        depths = []
        for order in ten[:10]:
            shows(page, order)
            press(button(page, "Approve"), device)
            expect(page.locator(".outcome")).to_contain_text("Done")
            expect(page.locator(".outcome")).to_be_in_viewport()
            expect(button(page, "Next")).to_be_focused()
            depths.append(queue.evaluate("it => it.scrollTop"))
            assert page.evaluate("scrollY") == 0
            press(button(page, "Next"), device)
        shows(page, ten[10])
        expected += ten[:10]
        assert (paid(service), depths) == (expected, sorted(depths))
        assert 0 < depths[0] < depths[-1]
        expect(page.locator(".count")).to_have_text("490")

        depth, count = queue.evaluate("it => it.scrollTop"), page.locator(ROWS).count()
        if device is WIDE:
            link(page, "Ledger").click()
            expect(queue).to_have_count(0)
        page.go_back()
        expect(row(page, ten[10])).to_be_in_viewport(ratio=0.9)
        expect(row(page, ten[10]).get_by_role("link")).to_be_focused()
        assert queue.evaluate("it => it.scrollTop") == depth
        assert page.locator(ROWS).count() >= count > 25
        expect(row(page, ten[9])).to_contain_text("Done")
        page.close()
        ask(alice, "refund", *(f"MORE-{len(expected) + number}" for number in range(10)))


def test_no_touch_that_opens_a_card_decides_it(desk, service, open_page, serious_faults):
    key = desk.server.key("bob", "finance", tenant=desk.tenant)
    http, orders = desk.server.http(key), [f"A{number}" for number in range(8)]
    ask(http, "question", *orders)
    for order in orders:  # A run each, since a rejection fails its run and withdraws the rest of its approvals.
        ask(http, "refund", order)
    page = open_page(desk.server, key, color_scheme="dark", **PHONE)
    sent, fingers = decisions_sent(page), page.context.new_cdp_session(page)

    for kind, yes, no in (("approval", "Approve", "Reject"), ("question", "Yes", "No")):
        page.goto(f"{desk.server.url}/console/#/inbox?kind={kind}")
        expect(page.locator(f".kind.{kind}")).to_have_count(8)
        assert serious_faults(page) == []
        held = []
        page.route(f"**/v1/{kind}s/*", held.append)
        page.locator(ROWS).first.get_by_role("link").tap()
        eventually(lambda: page.wait_for_timeout(1) or held)  # noqa: B023
        page.evaluate("document.body.animate([], 1100).finished.then(() => {})")  # Longer than a lock.
        with time_stopped(page):  # The card comes long after the tap that opened it, and under the finger.
            held[0].continue_()
            page.unroute(f"**/v1/{kind}s/*")
            expect(button(page, yes)).to_be_in_viewport()
            x, y = centre(button(page, yes))
            for pause in (0, 700, 700, 700):  # She taps on and on.
                let_pass(page, pause)
                page.touchscreen.tap(x, y)
            fingers.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [{"x": x, "y": y}]})
            let_pass(page, 1000)
        expect(button(page, yes)).to_be_enabled()
        fingers.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        button(page, no).tap()
        expect(button(page, "Next")).to_be_focused()

    assert (sent, service.count()) == (["reject", "answer"], 0)


def test_the_keys_work_through_it_and_cannot_run_through_it(desk, service, open_page, serious_faults):
    alice = desk.server.http(desk.key)
    for order in ("K1", "K2", "K3", "K4"):
        ask(alice, "refund", order)
    page = bobs_page(open_page, desk, **WIDE)
    keys, sent, approve = page.keyboard, decisions_sent(page), button(page, "Approve")
    shows(page, "K1")

    with time_stopped(page):
        keys.press("j")
        shows(page, "K2")
        keys.press("a")
        keys.press("Enter")
        approve.focus()
        keys.down("Enter")
        keys.down("a")
    expect(approve).to_be_enabled()
    keys.down("Enter")  # As a key repeats.
    keys.down("a")
    keys.up("Enter")
    keys.up("a")
    let_keys_act(page)
    for modified in ("Control+a", "Alt+a", "Meta+a", "Shift+A"):
        keys.press(modified)
        let_keys_act(page)
    # She takes the search to have the focus. In one go, since how soon one letter follows another is the point.
    down = "key => document.body.dispatchEvent(new KeyboardEvent('keydown', {key, code: key, bubbles: true}))"
    page.evaluate(f"[...'a1'].forEach({down})")
    let_keys_act(page)
    page.get_by_label("Reason").press_sequentially("jar/x?")
    expect(page.get_by_label("Reason")).to_have_value("jar/x?")
    page.get_by_label("Reason").blur()
    keys.press("x")
    expect(button(page, "Review 1")).to_be_visible()
    keys.press("?")
    assert serious_faults(page) == []
    page.get_by_label("Use these keys").uncheck()
    keys.press("Escape")
    page.reload()
    expect(approve).to_be_enabled()
    keys.press("k")
    button(page, "Shortcuts").click()
    page.get_by_label("Use these keys").check()
    button(page, "Close").click()
    shows(page, "K2")
    assert sent == []

    keys.press("r")
    expect(button(page, "Next")).to_be_focused()
    with time_stopped(page):
        keys.down("Enter")
        shows(page, "K3")
        keys.down("Enter")
        keys.up("Enter")
        keys.press("Enter")
    expect(approve).to_be_enabled()
    keys.press("a")
    keys.press("a")
    expect(page.locator(".outcome")).to_contain_text("Done")
    with time_stopped(page):
        button(page, "Next").dblclick()
        shows(page, "K4")
        page.mouse.click(*centre(approve))
    expect(button(page, "Change it")).to_be_enabled()
    keys.press("e")
    expect(page.get_by_label("Cents", exact=True)).to_be_visible()
    page.locator(".detail").focus()
    keys.press("/")
    expect(page.get_by_label("Search")).to_be_focused()
    assert (sent, paid(service)) == (["reject", "approve"], ["K3"])


def test_rows_keep_their_places_and_she_hears_of_a_refusal_after_moving_on(desk, service, open_page, serious_faults):
    alice, dana = (desk.server.http(desk.server.key(it, "finance", tenant=desk.tenant)) for it in ("alice", "dana"))
    runs = {order: ask(alice, "refund", order) for order in ("R1", "R2", "slow-bad3")}
    ask(desk.server.http(desk.server.key("bob", tenant=desk.tenant)), "lost", "L4")  # Only an operator settles it.
    page = bobs_page(open_page, desk, "/inbox?order=newest", **WIDE)
    shows(page, "slow-bad3")
    expect(page.locator(".count")).to_have_text("3")
    expect(page.locator(ROWS).last).to_contain_text("Waits for someone else")
    places = [it.bounding_box() for it in page.locator(ROWS).all()]

    button(page, "Approve").click()
    dana.post(f"/v1/approvals/{runs['R2']['approvals'][0]['id']}/reject").raise_for_status()
    ask(alice, "refund", "R5")
    expect(row(page, "R2")).to_contain_text("No longer needs you")
    expect(button(page, "Show new")).to_be_visible()
    assert [it.bounding_box() for it in page.locator(ROWS).all()] == places

    button(page, "Next").click()
    shows(page, "R1")
    service.signal("answer")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("cents of slow-bad3.*refused", re.I))
    assert serious_faults(page) == []
    page.get_by_role("alert").get_by_role("link").click()
    expect(page.locator(".outcome")).to_contain_text("The card has been closed.")
    button(page, "Show new").click()
    expect(page.locator(ROWS)).to_contain_text(["R5", "R1", "L4"])
    row(page, "R5").get_by_role("link").click()
    shows(page, "R5")
    expect(page.get_by_role("alert")).to_have_count(0)

    page.get_by_text("Filter and sort").click()
    page.get_by_label("Only what I can decide").check()
    expect(page.locator(ROWS)).to_have_count(2)
    page.goto(f"{desk.server.url}/console/#/inbox?run={runs['R1']['id']}")
    expect(page.locator(ROWS)).to_have_text([re.compile("R1")])


def test_several_are_reviewed_and_decided_at_once_and_each_has_its_result(desk, service, open_page, serious_faults):
    key = desk.server.key("bob", "finance", "operator", tenant=desk.tenant)
    alice, dana = (desk.server.http(desk.server.key(it, "finance", tenant=desk.tenant)) for it in ("alice", "dana"))
    ids = {order: ask(alice, "refund", order)["approvals"][0]["id"] for order in ("B1", "bad2", "B3", "B4")}
    ask(alice, "plain", "D1")
    ask(alice, "plain", "d1 ")
    ask(alice, "question", "Q1")
    wide, phone = pages = [open_page(desk.server, key, **device) for device in (WIDE, PHONE)]
    sent = decisions_sent(phone)
    for page in pages:
        expect(page.locator(ROWS)).to_have_count(6)
        page.get_by_label("Select all shown").check()
        with time_stopped(page):
            button(page, "Review 4").click()
            page.locator(".review li").last.get_by_role("button", name="Leave out").click()
            button(page, "Approve these 3").click(force=True)
        expect(page.locator(".review .arguments")).to_have_text([f"order{it}cents1250" for it in ("B1", "bad2", "B3")])
    assert (sent, serious_faults(phone)) == ([], [])

    ask(alice, "refund", "B5")
    dana.post(f"/v1/approvals/{ids['B3']}/reject").raise_for_status()
    statuses = press_at_once(*(button(page, "Approve these 3") for page in pages), each=3)

    assert sorted(statuses) == [200, 200, 409, 409, 409, 409]
    for page in pages:
        results = ["Done", re.compile("refused.*The card has been closed", re.I), "dana decided it first"]
        expect(page.locator(".review .notice")).to_contain_text(results)
    assert serious_faults(wide) == []
    assert paid(service) == ["D1", "B1"]

    for page in pages:
        button(page, "Close").click()
        page.get_by_label("Select Refund 1250 cents of B4").check()
        button(page, "Review 1").click()
    assert sorted(press_at_once(*(button(page, "Reject this one") for page in pages))) == [200, 409]
    expect(wide.locator(".count")).to_have_text("3")


def test_what_she_typed_on_a_card_counts_in_a_review_and_in_the_list(desk, service, open_page):
    alice = desk.server.http(desk.key)
    ids = {order: ask(alice, "refund", order)["approvals"][0]["id"] for order in ("T1", "T2")}
    page = open_page(desk.server, desk.server.key("bob", "finance", "operator", tenant=desk.tenant), **WIDE)
    shows(page, "T1")
    page.get_by_label("Reason").fill("It came back.")
    row(page, "T2").get_by_role("link").click()
    shows(page, "T2")
    button(page, "Change it").click()
    page.get_by_label("Cents", exact=True).fill("9,5")
    expect(page.get_by_label("Your change")).to_have_text("That cannot be used as it is written.")
    page.get_by_label("Cents", exact=True).fill("900")

    page.get_by_label("Select all shown").check()
    button(page, "Review 2").click()
    expect(button(page, "Approve these 2")).to_have_attribute("disabled", "")
    page.locator(".review > li").filter(has_text="You began to change").get_by_role("button").click()
    page.get_by_label("Reason, for all").fill("Checked.")
    page.route("**/approve", lambda it: it.abort(), times=1)
    button(page, "Approve this one").click()
    button(page, "Try 1 again").click()
    expect(page.get_by_label("Reason, for all")).to_have_value("Checked.")
    button(page, "Approve this one").click()
    expect(page.locator(".review .notice")).to_contain_text("Done")
    assert alice.get(f"/v1/approvals/{ids['T1']}").json()["decisions"][0]["reason"] == "It came back."

    button(page, "Close").click()
    button(page, "Approve with this change").click()
    expect(row(page, "T2")).to_contain_text("Done")
    expect(row(page, "T2")).to_contain_text(re.compile("Refund 900 cents.*cents: 900"))
    assert [it["cents"] for it in service.received("refund")] == [1250, 900]

    ask(alice, "plain", "D1")
    doubtful = ask(alice, "plain", "d1 ")["approvals"][0]["id"]
    page.evaluate("to => location.hash = to", f"/inbox/approval/{doubtful}")
    expect(button(page, "It is new: send it")).to_be_enabled()
    sent = decisions_sent(page)
    page.locator(".detail").press("a")
    let_keys_act(page)
    page.get_by_label("Reason").fill("Ask the shop.")
    olga = desk.server.http(desk.server.key("olga", "operator", tenant=desk.tenant))
    olga.post(f"/v1/approvals/{doubtful}/reject").raise_for_status()
    expect(page.get_by_role("article")).to_contain_text("what you typed was not used: “Ask the shop.”")
    assert sent == []

    page.set_viewport_size(PHONE["viewport"])
    expect(link(page, "Reliability")).to_be_in_viewport(ratio=1)
