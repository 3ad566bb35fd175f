"""The card of an unknown effect, in Chromium."""

from playwright.sync_api import expect

from tests.support.agents import agent, call
from tests.support.effects import make_refund
from tests.support.service import eventually
from tests.web.pages import ASK, button

AGAIN = "It did not happen: send it again"


def test_two_operators_who_ask_for_a_resend_cause_one_and_both_cards_change(serve_on, sqlite_db, service, open_page):
    def time_out():
        raise TimeoutError

    server = serve_on(
        sqlite_db, lambda: agent([make_refund(service, then=time_out)], call("refund", order="A1", cents=5))
    )
    http, held = server.http(), []
    http.post("/v1/runs", json=ASK)
    quick, slow, idle = pages = [open_page(server) for _ in range(3)]
    for page in pages:
        page.get_by_label(AGAIN).check()
        page.get_by_label("How do you know?").fill("Not on the statement")
    slow.route("**/resolve", lambda route: held.append(route), times=1)
    button(slow, "Settle").click()
    eventually(lambda: slow.wait_for_timeout(1) or held)

    button(quick, "Settle").dblclick()
    eventually(
        lambda: [(it["status"], it["attempts"]) for it in http.get("/v1/effects").json()["items"]] == [("unknown", 2)]
    )
    held.pop().continue_()

    expect(slow.get_by_role("alert")).to_contain_text("tried again since you looked")
    for page in pages:
        expect(page.get_by_role("article")).to_contain_text("Attempt 2 got no answer either")
        expect(page.get_by_label(AGAIN)).not_to_be_checked()
    assert service.count() == 2
    idle.get_by_label(AGAIN).check()
    idle.get_by_label("How do you know?").fill("Still not there")
    button(idle, "Settle").click()
    expect(quick.get_by_role("article")).to_contain_text("Attempt 3 got no answer either")
    assert service.count() == 3
