"""The cards of approvals and effects, in Chromium. Each button is double-clicked in two tabs at once."""

import re

from playwright.sync_api import expect

from tests.server.desks import desks
from tests.support.service import eventually
from tests.support.shop import POLICY, SECRET, ask, shop
from tests.web.pages import PHONE, WIDE, button, link, press_at_once

shared, desk = desks(shop, POLICY)


class Tabs:
    """One person's two tabs, one wide and one on a phone."""

    def __init__(self, open_page, desk, name, role):
        key = desk.server.key(name, role, tenant=desk.tenant)
        self.both = self.wide, self.phone = [
            open_page(desk.server, key, **it) for it in (WIDE, {**PHONE, "color_scheme": "dark"})
        ]
        for page in self.both:
            expect(button(page, "Sign out")).to_be_visible()

    def open(self, approval, kind="approval"):
        id = approval["id" if kind == "approval" else "effect_id"]
        for page in self.both:
            page.evaluate("to => location.hash = to", f"/inbox/{kind}/{id}")
            expect(card(page).get_by_role("heading", level=2)).to_have_text(approval["summary"])

    def fill(self, label, text):
        for page in self.both:
            card(page).get_by_label(label).fill(text)

    def press(self, name):
        """One of the presses counts, and the other tab is told."""
        statuses = press_at_once(*(button(card(page), name) for page in self.both))
        assert sorted(status < 300 for status in statuses) == [False] * (len(statuses) - 1) + [True]
        alerts = [card(page).get_by_role("alert") for page in self.both]
        eventually(lambda: any(it.count() for it in alerts))
        [alert] = [it for it in alerts if it.count()]
        expect(alert).to_contain_text("Your decision was not recorded.")

    def see(self, words):
        for page in self.both:
            expect(card(page).locator(".outcome")).to_contain_text(words)
            expect(card(page).locator(".notice.good, .status.good")).to_have_count(int(words == "Done"))


def card(page):
    return page.get_by_role("article")


def as_user(desk, name, role):
    return desk.user(name, role).http


def sent(service, order):
    return [it["cents"] for it in service.received("refund") if it["order"] == order]


def test_an_approver_sees_what_comes_of_each_decision(desk, service, open_page, serious_faults):
    bob, dana = Tabs(open_page, desk, "bob", "finance"), as_user(desk, "dana", "finance")

    bob.open(ask(desk, "refused", note="A long story.\n" * 80))
    for page in bob.both:
        expect(button(card(page), "Approve")).to_be_in_viewport(ratio=1)
        expect(card(page).get_by_role("heading", level=2)).to_be_in_viewport()
    bob.press("Approve")
    bob.see(re.compile("The service refused it.*The card has expired"))

    bob.open(ask(desk, "changed"))
    for page in bob.both:
        button(card(page), "Change it").click()
    bob.fill("Reason", "Only the lamp")
    bob.fill("Cents", "200000")
    button(bob.phone, "Approve with this change").click()
    expect(bob.phone.locator(".editing").get_by_role("alert")).to_contain_text("That is more than any order.")
    expect(card(bob.phone).get_by_label("Cents")).to_have_value("200000")
    assert serious_faults(bob.phone) == []
    bob.fill("Cents", "90")
    bob.press("Approve with this change")
    bob.see("Done")
    expect(card(bob.wide)).to_contain_text(re.compile("Refund 90 .*Before120After90.*approved by bob.*Only the lamp"))
    assert serious_faults(bob.wide) == []

    bob.open(it := ask(desk, "slow", 20_000))
    dana.post(f"/v1/approvals/{it['id']}/approve", json={"reason": "It came back broken"})
    bob.see("It has 1 of the 2 approvals")
    bob.see("which you can give")
    expect(bob.phone.get_by_label("Decisions")).to_contain_text(re.compile("Approved by dana.*It came back broken"))
    bob.press("Approve")
    bob.see("The service is working on it")
    as_user(desk, "bank", "service").post("/v1/completions", json={"reference": "r3", "outcome": "declined"})
    bob.see("The service declined it.")

    bob.open(ask(desk, "unwanted"))
    bob.press("Reject")
    bob.see("Rejected")

    for order, answer, outcome in (
        ("Changed", "It is the same", "a repeat"),
        ("CHANGED", "It is new: send it", "Done"),
    ):
        bob.open(ask(desk, order))
        bob.press(answer)
        bob.see(outcome)
    bob.open(ask(desk, "cHANGED"))
    bob.press("Reject")
    bob.see("Rejected")

    bob.open(it := ask(desk, "lost"))
    dana.post(f"/v1/approvals/{it['id']}/approve", json={})
    bob.see("It is not known whether it happened")
    link(bob.wide, "Its ledger entry").click()
    expect(card(bob.wide)).to_contain_text("An operator has to check with the service")
    link(bob.phone, "Its run").click()
    expect(bob.phone.get_by_role("main")).to_contain_text("Waiting for the outcome of refund")
    assert [SECRET in page.content() for page in bob.both] == [False, False]
    assert [(it["order"], it["cents"]) for it in service.received("refund")] == [
        *[("refused", 120), ("changed", 90), ("slow", 20_000), ("CHANGED", 120), ("lost", 120)]
    ]


def test_an_operator_settles_effects_and_stuck_undos(desk, service, open_page, serious_faults):
    olga, bob = Tabs(open_page, desk, "olga", "operator"), as_user(desk, "bob", "finance")

    def begin(order, kind="effect"):
        approval = ask(desk, order)
        bob.post(f"/v1/approvals/{approval['id']}/approve", json={"wait": True})
        olga.open(approval, kind)

    def find(what):
        for page in olga.both:
            if (opener := button(page, "Say how it went…")).is_visible():
                opener.click()
            page.get_by_label(what).check()
        olga.fill("How do you know?", "I rang them")

    for order, still_open in (("lost", "Attempt 2 got no answer either"), ("slow", "The service is working on it")):
        begin(f"{order} 1")
        find("send it again")
        olga.press("Settle")
        for page in olga.both:
            expect(card(page).locator(".stub")).to_contain_text("Attempts2")
        olga.see(still_open)
        find("It happened")
        olga.fill("Number", "7")
        assert serious_faults(olga.phone) == []
        olga.press("Settle")
        olga.see("Done")
        expect(olga.wide.get_by_label("The result")).to_have_text("number7")
        said = olga.wide.get_by_label("What operators have said").get_by_role("listitem")
        expect(said).to_have_text([re.compile("olga .*sent again.*I rang them"), re.compile("olga .*it happened")])

        begin(f"{order} 2")
        find("do not send it")
        olga.press("Settle")
        olga.see("It did not happen")
        assert [len(sent(service, f"{order} {number}")) for number in (1, 2)] == [2, 1]

    begin("regretted 1", "stuck")
    olga.see(re.compile("still stands.*The shop is closed"))
    assert serious_faults(olga.wide) == []
    olga.fill("say why", "They may keep it")
    olga.press("Dismiss")
    expect(card(olga.phone)).to_contain_text(re.compile("olga let it stand.*They may keep it"))

    begin("regretted 2", "stuck")
    service.send("reopen")
    for page in olga.both:
        button(page, "Try the undo again…").click()
    press_at_once(*(button(page, "Undo it") for page in olga.both))
    eventually(lambda: ("undone",) in desk.listed("effects", "status"))
    assert [it["order"] for it in service.received("take back")] == ["regretted 1", *["regretted 2"] * 2]
    assert len([undoes for (undoes,) in desk.listed("runs", "undoes") if undoes]) == 1
