"""Edits, waits and undos in the console, in Chromium."""

import re

from langgraph.func import entrypoint
from playwright.sync_api import expect

from counterfoil import Declined, sleep, undo, wait_for
from tests.server.desks import desks, paid
from tests.support.bank import make_charge
from tests.support.effects import make_refund
from tests.support.service import eventually
from tests.support.trips import Trips, live
from tests.web.pages import button, link

PHONE = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}


def graphs(service):
    def refuse_if_closed():
        if service.count("close") > service.count("open"):
            raise Declined("The airline's desk is closed.")

    refund = make_refund(service, approve=True, role="finance", editable=["cents"], summary="Refund {cents} cents")
    trips = Trips(service, book={"summary": "Book {flight} for {trip}"}, unbook={"then": refuse_if_closed})
    transfer = make_charge(service, name="transfer")

    @entrypoint()
    def refunding(_):
        return refund("A1", 120)

    @entrypoint()
    def booking(_):
        trips.book("T1")
        trips.charge("T1", "good")
        trips.book("T2")

    @entrypoint()
    def regretting(_):
        trips.book("T1")
        undo()

    @entrypoint()
    def waiting(_):
        wait_for("passport", timeout="3d")
        transfer("A1")
        sleep("14d")

    return {"refunding": refunding, "booking": booking, "regretting": regretting, "waiting": waiting}


shared, desk = desks(graphs)


def start(desk, graph):
    return desk.sdk.http.post("/v1/runs", json={"graph": graph, "input": {"go": True}, "wait": True})


def page_of(open_page, desk, name, role, at="", **options):
    return open_page(desk.server, desk.server.key(name, role, tenant=desk.tenant), at, **options)


def test_of_an_editor_and_an_approver_the_second_is_shown_the_change(desk, service, open_page, serious_faults):
    start(desk, "refunding")
    bob, dana, held = *(page_of(open_page, desk, name, "finance") for name in ("bob", "dana")), []
    expect(bob.get_by_role("article")).to_contain_text("Refund 120 cents")
    dana.route("**/approve", lambda route: held.append(route))
    button(dana, "Approve").click()
    eventually(lambda: dana.wait_for_timeout(1) or held)

    button(bob, "Change it").click()
    field, send = bob.get_by_role("textbox", name="cents"), button(bob, "Approve with this change")
    expect(send).to_be_disabled()
    field.fill("90.5")
    send.click()
    expect(field).to_have_accessible_description(re.compile("Write a whole number"))
    expect(field).to_have_value("90.5")
    field.fill(str(2**53 + 1))
    expect(bob.get_by_label("Your change")).to_contain_text(f"Before120After{2**53 + 1}")
    assert serious_faults(bob) == []
    send.click()
    expect(bob.get_by_text("Changed and approved by bob")).to_be_visible()
    held.pop().continue_()

    expect(dana.get_by_role("alert")).to_contain_text("Your decision was not recorded")
    expect(dana.get_by_label("What an approver changed")).to_contain_text(f"Before120After{2**53 + 1}")
    assert eventually(lambda: paid(service)) == [2**53 + 1]


def test_a_run_says_what_it_waits_for_and_until_when(desk, open_page, serious_faults):
    run, http = start(desk, "waiting"), desk.user("bank", "service").http
    page = open_page(desk.server, desk.key, f"/runs/{run['id']}", **PHONE)
    main = page.get_by_role("main")
    expect(main).to_contain_text(re.compile(r"Waiting for the signal passport, in \S+\. It times out at .*, in 3 days"))

    http.post(f"/v1/threads/{run['thread']}/signals/passport", json={})
    link(page, "the service to finish transfer").click()
    expect(page.get_by_role("article")).to_contain_text(re.compile("it becomes unknown.*reference.*t1"))
    assert serious_faults(page) == []
    page.go_back()

    http.post("/v1/completions", json={"reference": "t1", "outcome": "applied", "result": {"cents": 5}})
    expect(main).to_contain_text(re.compile("Waiting for a timer .* in 14 days"))
    told = "signal passport, until .*passport from bank.*service accepted.*Timer started.*until"
    expect(page.locator(".timeline")).to_contain_text(re.compile(told))
    assert serious_faults(page) == []
    link(page, "Runs").first.click()
    expect(page.locator("tbody tr")).to_contain_text("a timer in waiting, until")


def test_undo_shows_its_plan_and_does_only_that(desk, service, open_page, serious_faults):
    run = start(desk, "booking")
    page = open_page(desk.server, desk.key, f"/runs/{run['id']}")
    button(page, "Undo…").click()
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_label("What will be undone").get_by_role("listitem")).to_contain_text(["T2", "T1"])
    expect(dialog.get_by_label("What will still stand")).to_contain_text("charge")
    assert (live(service), serious_faults(page)) == (["T1", "T2"], [])

    other = desk.sdk.http.post(f"/v1/effects/{run['effects'][2]['id']}/undo", json={"wait": True})
    expect(page.get_by_label("Effects", exact=True)).to_contain_text("Undone by")
    button(page, "Undo these 2").click()
    expect(dialog.get_by_role("alert")).to_contain_text("nothing was undone")
    assert live(service) == ["T1"]

    button(page, "Look again").click()
    button(page, "Undo it").click()
    expect(page.get_by_role("main")).to_contain_text(re.compile("succeeded.*was begun to undo"))
    assert (live(service), other["id"] in page.url) == ([], False)
    page.goto(f"{desk.server.url}/console#/ledger/{run['effects'][0]['id']}")
    expect(page.get_by_role("article")).to_contain_text(re.compile("undone since.*Another action undid it"))
    expect(button(page, "Undo…")).to_have_count(0)


def test_a_stuck_undo_stays_in_the_inbox_until_it_is_undone_or_dismissed(desk, service, open_page, serious_faults):
    service.send("close")
    page = page_of(open_page, desk, "olga", "operator")
    empty = page.get_by_text("Nothing is waiting for you")
    expect(empty).to_be_visible()
    start(desk, "regretting")

    expect(page.get_by_role("article")).to_contain_text(re.compile("still stands.*desk is closed"))
    assert serious_faults(page) == []
    page.get_by_label("say why").fill("The customer flies after all")
    button(page, "Dismiss").click()
    expect(empty).to_be_visible()
    expect(page.locator(".timeline")).to_contain_text("Undo dismissed book by olga")
    expect(page.locator(".outcome > strong")).to_have_text("Done")

    service.send("open")
    button(page, "Undo…").click()
    button(page, "Undo it").click()
    eventually(lambda: ("book", "undone") in desk.listed("effects", "name", "status"))
