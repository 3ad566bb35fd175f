"""Each test ends by asking the shop what it really received."""

import pytest
from desk import agent, scripted, shop

from counterfoil import Applied, Forbidden, Principal
from counterfoil.testing import crash, trajectory, ungated

FINANCE = Principal("approver", roles={"finance"})
OPERATOR = Principal("on-call", roles={"operator"})
NOTHING = {"refunds": 0, "refunded_cents": 0, "mails": 0}


def ask(app, text):
    return app.start({"messages": [("user", text)]})


def reply(run):
    return run.output["messages"][-1].text


def lose_the_answer(monkeypatch, name):
    """The shop does the work, but its answer never arrives."""
    send = getattr(shop, name)

    def send_and_time_out(*args, **kwargs):
        send(*args, **kwargs)
        raise TimeoutError

    monkeypatch.setattr(shop, name, send_and_time_out)


def test_a_question_changes_nothing(app):
    assert reply(ask(app, "Where is order A2?")).startswith("[scripted model] Order A2 (two mugs) was shipped")
    assert "no order B9" in reply(ask(app, "Refund order B9"))
    assert "Give one amount" in reply(ask(app, "Refund 1,20 on order A1"))
    assert shop.counts() == NOTHING


def test_a_small_refund_needs_nobody(app):
    path = trajectory(app, ask(app, "Refund order A2"))
    path.ended("succeeded").called("look_up_order", "refund", "mail_customer").sent_once("refund")
    assert shop.counts() == {"refunds": 1, "refunded_cents": 2_400, "mails": 1}


def test_the_customer_is_told_the_amount_that_finance_approved(app):
    [approval] = ask(app, "Refund 120.00 on order A1").approvals
    run = app.approve(approval.id, arguments={"amount_cents": 9_000}, by=FINANCE)
    assert "I refunded 90.00" in reply(app.run(run.id))
    assert shop.counts() == {"refunds": 1, "refunded_cents": 9_000, "mails": 1}


def test_a_large_refund_waits_for_finance(app):
    [approval] = ask(app, "Refund 120.00 on order A1").approvals
    assert approval.arguments == {"order_id": "A1", "amount_cents": 12_000}
    with pytest.raises(Forbidden):
        app.approve(approval.id)
    assert shop.counts() == NOTHING

    assert app.approve(approval.id, by=FINANCE).status == "succeeded"
    assert shop.counts() == {"refunds": 1, "refunded_cents": 12_000, "mails": 1}


@pytest.mark.parametrize("mode", ["strict"])
def test_the_strict_policy_needs_two_people_for_a_large_refund(app):
    [approval] = ask(app, "Refund order A3").approvals
    assert app.approve(approval.id, by=FINANCE).status == "waiting"
    assert shop.counts() == NOTHING

    assert app.approve(approval.id, by=Principal("colleague", roles={"finance"})).status == "succeeded"
    assert shop.counts() == {"refunds": 1, "refunded_cents": 25_000, "mails": 1}


@pytest.mark.parametrize("mode", ["strict"])
def test_a_refund_over_the_budget_fails_the_run(app):
    assert ask(app, "Refund 600 on order A1").error.code == "budget_amount"
    assert shop.counts() == NOTHING


def test_the_policy_stops_a_mail_with_a_link(app, monkeypatch):
    monkeypatch.setattr(scripted, "CONFIRMATION", "Claim your {} at HTTPS://example.com")
    assert "the mail was not sent" in reply(ask(app, "Refund order A2"))
    assert shop.counts() == {"refunds": 1, "refunded_cents": 2_400, "mails": 0}


def test_the_customer_hears_why_a_refund_was_rejected(app):
    [approval] = ask(app, "Refund order A3").approvals
    app.reject(approval.id, by=FINANCE, reason="Bought a year ago")
    assert "Bought a year ago" in reply(app.run(approval.run_id))
    assert shop.counts() == NOTHING


def test_the_shop_can_refuse(app):
    assert "At most 2400 cents" in reply(ask(app, "Refund 50 on order A2"))
    assert shop.counts() == NOTHING


def test_asking_again_in_another_ticket_pays_once(app):
    ask(app, "Refund 10 on order A1")
    assert "already been refunded" in reply(ask(app, "Refund 10 on order A1"))
    assert "could not refund" in reply(ask(app, "Refund 20 on order A1"))
    assert shop.counts() == {"refunds": 1, "refunded_cents": 1_000, "mails": 1}


def test_a_refund_in_doubt_is_looked_up(app, monkeypatch):
    lose_the_answer(monkeypatch, "refund")
    assert ask(app, "Refund 10 on order A1").status == "succeeded"
    assert shop.counts() == {"refunds": 1, "refunded_cents": 1_000, "mails": 1}


def test_a_crash_just_after_paying_pays_once(app):
    crash(lambda: ask(app, "Refund 10 on order A1"), at="effect.sent")
    assert [run.status for run in app.recover()] == ["succeeded"]
    assert shop.counts() == {"refunds": 1, "refunded_cents": 1_000, "mails": 1}


def test_a_mail_in_doubt_waits_for_a_person(app, monkeypatch):
    lose_the_answer(monkeypatch, "mail")
    run = ask(app, "Refund order A2")
    mail = run.effects[-1]
    assert (run.status, mail.name, mail.status) == ("waiting", "mail_customer", "unknown")

    assert app.resolve(mail.id, Applied("sent"), attempt=mail.attempts, by=OPERATOR).status == "succeeded"
    assert shop.counts()["mails"] == 1


def test_an_effect_on_its_own():
    with ungated(idempotency_key="key-1"):
        receipt = agent.refund("A1", 500)
        assert agent.find_refund() == Applied(receipt)
    assert shop.counts()["refunded_cents"] == 500
