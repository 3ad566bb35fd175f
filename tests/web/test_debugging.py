"""The pages of runs in Chromium: subgraphs, failures, forks, and the buttons that move a run."""

import re

from playwright.sync_api import expect

from tests.server.desks import desks
from tests.support import journeys, nested
from tests.support.agents import pipeline
from tests.support.effects import make_refund
from tests.support.journeys import read, start
from tests.support.service import eventually
from tests.support.trips import sent
from tests.web.pages import PHONE, WIDE, button, link, press_at_once


def build(service):
    refund = make_refund(service, approve=True, role="finance")
    refunding = pipeline(("pay", lambda _: refund("L1", 50) and None))
    return nested.graphs() | journeys.graphs(service) | {"refunding": refunding}


shared, desk = desks(build)


def visit(page, address):
    page.evaluate("it => location.hash = it", address)


def test_a_failure_is_found_and_followed_into_its_subgraph(desk, open_page, serious_faults):
    http = desk.server.http(desk.key)
    deep, fanned = start(http, "as_node", "fail"), start(http, "sent", *["fine"] * 22, "ask")
    asked = start(http, "subagent")
    page = open_page(desk.server, desk.key, "/runs", **WIDE)
    main, graph = page.get_by_role("main"), page.get_by_role("group", name="The graph")

    page.get_by_label("Search").fill("was refused")
    expect(page.locator("tbody tr")).to_have_text([re.compile('"fail".*billing/card/charge: ValueError')])
    assert serious_faults(page) == []
    visit(page, f"/runs/{deep['id'][:8]}/graph")
    expect(graph.locator(".failed > .title")).to_have_text(
        ["▾ billing✕ failed inside", "▾ card✕ failed inside", "charge✕ failed"]
    )
    assert deep["id"] in page.url
    assert serious_faults(page) == []
    button(page, "card ✕ failed inside").press("Enter")
    expect(graph.locator(".failed")).to_have_count(2)
    page.reload()
    expect(button(page, "card ✕ failed inside")).to_have_attribute("aria-expanded", "false")

    link(page, "billing/card/charge").click()
    failed = page.locator("details.failed").nth(2)
    expect(failed).to_contain_text(re.compile("Step 2charge.*✕ failed.*The card was refused"))
    expect(failed).to_contain_text(re.compile("fail.*greet.*quote.*check"))
    assert serious_faults(page) == []

    visit(page, f"/runs/{fanned['id']}/state")
    expect(page.locator("details.waiting").first).to_contain_text(re.compile("work 23 of 23.*waits inside.*given.*ask"))
    expect(button(page, "Show all 23")).to_be_visible()
    link(page, "Graph").click()
    expect(graph.locator(".waiting > .title").last).to_have_text("charge \N{MULTIPLICATION SIGN}23◷ waits (1 of 23)")
    visit(page, f"/runs/{asked['id']}/graph")
    expect(graph.locator(".failed .failed > .title")).to_have_text("tools✕ failed")
    expect(main).to_contain_text("shows only the nodes that ran")


def test_each_button_that_moves_a_run_acts_once_in_two_tabs(desk, service, open_page, serious_faults):
    http = desk.server.http(desk.key)
    tabs = [open_page(desk.server, desk.key, "/runs", **size) for size in (WIDE, PHONE | {"color_scheme": "dark"})]

    def ask(run, name, tab=""):
        for page in tabs:
            visit(page, f"/runs/{run['id']}{tab}")
            expect(page.get_by_role("heading", level=1)).to_contain_text(run["id"][:8])
            name and button(page, name).click()

    def press(name):
        return sorted(press_at_once(*(button(page, name) for page in tabs)))

    def tab_that_lost():
        return eventually(lambda: next((page for page in tabs if page.get_by_role("alert").count()), None))

    # The second tab's press is held until the retried run has failed again.
    failing, held = start(http, "stumbling"), []
    ask(failing, None)
    tabs[1].route("**/retry", lambda route: held.append(route))
    for page in reversed(tabs):
        button(page, "Retry").dblclick()
    expect(tabs[0].locator(".failure")).to_contain_text("It failed in stumble, at attempt 2.")
    eventually(lambda: tabs[1].wait_for_timeout(1) or held)
    held.pop().continue_()
    expect(tabs[1].get_by_role("alert")).to_contain_text("had just been retried")
    tabs[1].unroute("**/retry")
    assert (service.count("try"), held) == (2, [])
    expect(tabs[1].locator(".failure")).to_contain_text("at attempt 2")
    assert press("Retry") == [200, 409]
    expect(tabs[0].locator(".failure")).to_contain_text("at attempt 3")
    assert service.count("try") == 3

    ask(start(http, "hesitant", "Kyiv"), "Cancel the run")
    assert press("Cancel it") == [200, 409]
    button(tab_that_lost(), "Close").click()
    ask(hesitant := start(http, "hesitant", "Lima"), "Cancel the run")
    for page in tabs:
        page.get_by_label("Also undo what it has done").check()
        expect(page.get_by_role("dialog")).to_contain_text(re.compile("What will be undone.*Lima.*unbook"))
    assert serious_faults(tabs[1]) == []
    assert press("Cancel and undo") == [200, 409]
    button(tab_that_lost(), "Close").click()
    expect(tabs[0].get_by_label("Effects", exact=True)).to_contain_text("undone")
    assert (sent(service)[3:], len(read(http, hesitant, "/family")["runs"])) == (["book", "book", "unbook"], 2)

    first, second = (start(http, "journey", city, thread="t") for city in ("Rome", "Oslo"))
    before_pay = read(http, first, "/steps")["steps"][2]["checkpoint"]
    ask(first, "Fork from before this step", f"/state?at={before_pay}")
    expect(tabs[1].get_by_role("dialog")).to_contain_text(re.compile("this other run.*Oslo.*Nothing is deleted"))
    assert serious_faults(tabs[1]) == []
    assert press("Fork") == [200, 409]
    button(tab_that_lost(), "Not now").click()
    *_, forked = family = read(http, first, "/family")["runs"]
    assert len(family) == 3
    ask(forked, None)
    page = tabs[0]
    expect(page.get_by_label("Answered from the ledger")).to_contain_text("charge")
    expect(page.get_by_label("Inherited")).to_contain_text("book")
    expect(page.get_by_label("Effects", exact=True)).to_have_count(0)
    expect(page.locator(".budget")).to_contain_text("0 by this run, 130 by its relatives")
    expect(page.locator(".tree ol ol")).to_contain_text("Fork from before step 2")
    assert serious_faults(tabs[1]) == []
    page.locator(".descent").get_by_role("link", name="before step 2").click()
    expect(page.locator("details[open]")).to_contain_text(f"Run {forked['id'][:8]} was forked from before this step")

    eventually(lambda: read(http, forked)["status"] == "succeeded")
    ask(second, "Undo…")
    expect(page.locator(".descent")).to_contain_text("off the conversation's current line")
    assert press("Undo it") == [200, 200]
    for page in tabs:
        expect(page.locator(".timeline")).to_contain_text(re.compile("Undo requested.*Run succeeded"))
    assert (sent(service)[6:], tabs[0].url) == (["book", "charge", "book", "charge", "unbook"], tabs[1].url)


def test_an_approver_and_an_auditor_are_offered_nothing_that_would_refuse_them(desk, open_page, serious_faults):
    run = start(desk.server.http(desk.key), "refunding", "a private word")
    bob, ada = (desk.server.key(*it, tenant=desk.tenant) for it in (("bob", "finance"), ("ada", "auditor")))
    pages, refused = [open_page(desk.server, key, "/ledger", **PHONE) for key in (bob, ada)], []
    for page, shows in zip(pages, ("Waiting for an approval of refund", "As an auditor"), strict=True):
        expect(page.get_by_role("heading", name="Ledger")).to_be_visible()
        page.on(
            "response",
            lambda it: it.status >= 400 and refused.append(it.url),
        )
        visit(page, f"/runs/{run['id'][:8]}")
        main = page.get_by_role("main")
        expect(main.get_by_label("Effects")).to_contain_text("L1")
        expect(main).to_contain_text(shows)
        expect(main).not_to_contain_text(re.compile("private word|Timeline"))
        assert (main.get_by_role("button").count(), serious_faults(page)) == (0, [])

    desk.server.http(bob).post(f"/v1/approvals/{run['approvals'][0]['id']}/approve").raise_for_status()
    expect(pages[0].get_by_role("heading", level=1)).to_contain_text("succeeded")
    visit(pages[1], f"/ledger/{run['effects'][0]['id'][:8]}")
    expect(pages[1].get_by_role("article")).to_contain_text("L1")
    assert refused == []
