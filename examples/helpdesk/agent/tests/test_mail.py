import pytest
from desk import ALICE, SAM, TOM, sorts, writes

from counterfoil import Applied, Conflict, Forbidden, NotFound, Principal
from counterfoil.testing import crash

DRAFT = "Dear Zoë,\n.\nWe will look into it."


@pytest.fixture(autouse=True)
def _draft(provider):
    provider.script(sorts("draft", query="refund"), writes(DRAFT), sorts("answer", text="You are welcome."))


def test_the_mail_goes_once_staff_approve_and_not_before(desk, smtp, provider):
    run = desk.tell("Refund me")
    for outsider, refusal in [
        (ALICE, Forbidden),
        (Principal("django", "acme", {"operator"}), Forbidden),
        (TOM, NotFound),
    ]:
        with pytest.raises(refusal):
            desk.approve(run, by=outsider)
    assert smtp.mails == []

    done = desk.approve(run)
    desk.path(done).ended("succeeded").sent_once("send_reply").never("hand_over")
    assert (smtp.recipients, smtp.bodies) == (["alice@acme.example"], [DRAFT])
    assert (smtp.mails[0]["Subject"], smtp.mails[0]["Message-ID"]) == ("Re: Help", done.effects[0].result)
    assert len(provider.requests) == 2  # Approval did not have it written again.
    run = desk.tell("Thanks")
    desk.path(run).routed("triage", "hand_over").never("say")
    assert desk.news(run, "HandedOver")[0]["reason"] == "The customer has written after our mail."


def test_editing_asks_again(desk, smtp):
    first = desk.tell("Refund me")
    second = desk.edit("In my own words.")
    assert (second.status, second.approvals[0].arguments["body"]) == ("waiting", "In my own words.")
    with pytest.raises(Conflict):
        desk.approve(first)
    assert smtp.mails == []
    desk.approve(second)
    assert smtp.bodies == ["In my own words."]


def test_a_customer_cannot_edit(desk):
    desk.tell("Refund me")
    run = desk.edit("We owe you a million.", by=ALICE)
    assert (run.status, run.approvals) == ("failed", [])
    assert "Only staff" in run.error.message


@pytest.mark.parametrize("text", [DRAFT, "On second thoughts."])
def test_an_edit_after_the_mail_sends_no_second_one(desk, smtp, text):
    desk.approve(desk.tell("Refund me"))
    run = desk.edit(text)
    desk.path(run).ended("succeeded").never("hand_over")
    assert smtp.bodies == [it.text for it in run.output["turns"] if it.kind == "mail"] == [DRAFT]


def test_a_rejected_draft_goes_to_a_person_who_can_write_another(desk, smtp):
    [approval] = desk.tell("Refund me").approvals
    run = desk.app.reject(approval.id, by=SAM, reason="Too vague.")
    assert "The draft was rejected" in desk.news(run, "HandedOver")[0]["reason"]
    desk.approve(desk.edit("Exactly this."))
    assert smtp.bodies == ["Exactly this."]


def test_a_draft_expires_as_the_policy_says(desk, smtp, clock):
    desk.tell("Refund me")
    clock.advance("73h")
    [run] = desk.app.recover()
    desk.path(run).routed("send", "hand_over")
    assert smtp.mails == []


def test_thanks_while_a_draft_waits_does_not_lose_the_request(desk):
    desk.tell("Refund me")
    run = desk.tell("Thanks")
    assert desk.news(run, "Said")
    assert "withdrew a draft" in desk.news(run, "HandedOver")[0]["reason"]
    desk.path(desk.tell("Thanks")).never("hand_over")


def test_thanks_does_not_lose_a_draft_that_staff_wrote_unasked(desk, provider):
    provider.script(sorts("answer", text="Hello."))
    desk.tell("Hello")
    desk.edit("We have news for you.")
    assert "withdrew a draft" in desk.news(desk.tell("Thanks"), "HandedOver")[0]["reason"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_just_after_the_mail_is_accepted_sends_no_second_one(desk, smtp):
    run = desk.tell("Refund me")
    crash(lambda: desk.approve(run), at="effect.sent")
    [run] = desk.app.recover()
    assert (run.status, run.effects[0].status, len(smtp.mails)) == ("waiting", "unknown", 1)
    run = desk.app.resolve(run.effects[0].id, Applied(str(smtp.mails[0]["Message-ID"])), by=SAM, reason="It arrived.")
    assert (run.status, len(smtp.mails)) == ("succeeded", 1)


def test_a_server_that_hangs_up_on_the_mail_leaves_it_unknown(desk, smtp):
    smtp.hangs_up = True
    run = desk.approve(desk.tell("Refund me"))
    assert (run.status, run.effects[0].status, len(smtp.mails)) == ("waiting", "unknown", 1)


def test_a_busy_server_is_tried_again(desk, smtp):
    smtp.refusals = ["451 Later"]
    run = desk.approve(desk.tell("Refund me"))
    assert (run.status, run.effects[0].attempts, smtp.bodies) == ("succeeded", 2, [DRAFT])


def test_an_address_that_is_refused_goes_to_a_person(desk, smtp):
    smtp.refusals = ["550 No such user"]
    run = desk.approve(desk.tell("Refund me"))
    assert "550: No such user" in desk.news(run, "HandedOver")[0]["reason"]
    assert smtp.mails == []


@pytest.mark.parametrize("subject", ["Hi\r\nBcc: eve@else.example", "=?utf-8?q?=0ABcc:_eve@else.example?=", "Grüße"])
def test_a_subject_stays_text(desk, smtp, subject):
    desk.approve(desk.tell("Refund me", subject=subject))
    [mail] = smtp.mails
    assert (mail["Subject"], mail["Bcc"]) == (f"Re: {' '.join(subject.split())}", None)


def test_nobody_is_asked_to_approve_two_addresses_in_one(desk):
    run = desk.tell("Refund me", email="alice@acme.example, eve@else.example")
    desk.path(run).ended("succeeded").routed("send", "hand_over").never("send_reply")
    assert desk.news(run, "HandedOver")[0]["reason"] == "The customer's address cannot be mailed."
