"""What staff can do with a draft, and with a mail whose outcome is unknown."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from people import PATIENCE, REFUND, kinds, notes, statuses


def hang_up(smtp):
    smtp.transport.abort()


def test_an_edit_asks_again_and_only_its_text_is_mailed(desk, alice, sam):
    id = alice.open(REFUND)
    first, message = sam.draft(id), sam.read(id)["last_message"]

    sam.do(f"/tickets/{id}/drafts", message=message, text="Grüße: it is on its way.")

    second = sam.draft(id)
    assert (statuses(sam.read(id)), desk.catcher.mails()) == (["void", "pending"], [])
    assert sam.say(f"/replies/{first}/approve").status_code == 409
    sam.do(f"/replies/{second}/approve")
    assert alice.wait(id, "answered")["entries"][-1]["text"] == "Grüße: it is on its way."
    assert sam.say(f"/replies/{second}/approve").status_code == 409
    assert sam.say(f"/tickets/{id}/drafts", message=message, text="Another").status_code == 409
    assert [it.get_content() for it in desk.catcher.mails()] == ["Grüße: it is on its way."]


def test_a_rejected_draft_is_not_mailed_and_staff_can_write_their_own(desk, alice, sam):
    id = alice.open(REFUND)

    sam.do(f"/replies/{sam.draft(id)}/reject", reason="Too late for one")

    ticket = sam.wait(id, "with_staff", lambda it: len(notes(it)) == 2)
    assert (notes(ticket)[0], desk.catcher.mails()) == ("Sam rejected the draft: Too late for one", [])
    assert "Too late" not in str(alice.read(id))
    sam.do(f"/tickets/{id}/drafts", message=ticket["last_message"], text="Sorry, no.")
    sam.do(f"/replies/{sam.draft(id)}/approve")
    alice.wait(id, "answered")
    assert [it.get_content() for it in desk.catcher.mails()] == ["Sorry, no."]


def test_a_new_message_voids_the_draft_even_one_that_staff_wrote(desk, alice, sam):
    id = alice.open(REFUND)
    message = sam.wait(id, "review")["last_message"]
    sam.do(f"/tickets/{id}/drafts", message=message, text="Send it back.")
    draft = sam.draft(id)

    alice.do(f"/tickets/{id}/messages", text="Never mind. Where is my parcel?")

    assert sam.say(f"/replies/{draft}/approve").status_code == 409
    assert sam.say(f"/tickets/{id}/drafts", message=message, text="Late").status_code == 409
    ticket = sam.wait(id, "with_staff")  # The parcel has its answer, and the refund has none.
    assert (statuses(ticket), kinds(ticket)[-2:], desk.catcher.mails()) == (["void", "void"], ["answer", "note"], [])

    alice.do(f"/tickets/{id}/messages", text="And the other parcel?")
    ticket = sam.wait(id, "with_staff", lambda it: kinds(it).count("answer") == 2)
    sam.do(f"/tickets/{id}/drafts", message=ticket["last_message"], text="About the refund: yes.")
    sam.do(f"/replies/{sam.draft(id)}/approve")
    alice.wait(id, "answered")


@pytest.mark.parametrize(
    ("outcome", "state", "status", "mails"),
    [("send_again", "answered", "sent", 2), ("give_up", "with_staff", "failed", 1)],
)
def test_staff_settle_an_unknown_mail(desk, alice, sam, on_next_mail, outcome, state, status, mails):
    id = alice.open(REFUND)
    draft = sam.draft(id)
    on_next_mail(hang_up)
    sam.do(f"/replies/{draft}/approve")
    assert "mail" not in kinds(alice.wait(id, "unknown"))

    sam.do(f"/replies/{draft}/settle", outcome=outcome)

    ticket = sam.wait(id, state)
    assert (statuses(ticket), len(desk.catcher.mails())) == ([status], mails)
    assert ("mail" in kinds(ticket)) == (status == "sent")
    assert sam.say(f"/replies/{draft}/settle", outcome="send_again").status_code == 409


def test_a_second_click_on_send_again_mails_nothing_more(desk, alice, sam, on_next_mail):
    id = alice.open(REFUND)
    draft = sam.draft(id)
    on_next_mail(hang_up)
    on_next_mail(hang_up)
    sam.do(f"/replies/{draft}/approve")
    click = {"outcome": "send_again", "attempt": sam.wait(id, "unknown")["replies"][0]["attempt"]}
    sam.do(f"/replies/{draft}/settle", **click)
    sam.wait(id, "unknown", lambda it: it["replies"][0]["attempt"] == 2)

    assert (sam.say(f"/replies/{draft}/settle", **click).status_code, len(desk.catcher.mails())) == (409, 2)

    sam.do(f"/replies/{draft}/settle", outcome="send_again", attempt=2)
    assert (statuses(sam.wait(id, "answered")), len(desk.catcher.mails())) == (["sent"], 3)


def test_a_mail_stays_unknown_and_can_be_settled_after_the_customer_writes_again(desk, alice, sam, on_next_mail):
    id = alice.open(REFUND)
    draft = sam.draft(id)
    on_next_mail(hang_up)
    sam.do(f"/replies/{draft}/approve")
    alice.wait(id, "unknown")

    alice.do(f"/tickets/{id}/messages", text="And where is my parcel?")

    alice.wait(id, "unknown", lambda it: "answer" in kinds(it))
    sam.do(f"/replies/{draft}/settle", outcome="arrived")
    assert (statuses(sam.wait(id, "with_staff")), len(desk.catcher.mails())) == (["sent"], 1)


def test_two_approvals_racing_an_edit_send_one_mail_and_the_ticket_shows_it(desk, alice, sam):
    id = alice.open(REFUND)
    draft, message = sam.draft(id), sam.read(id)["last_message"]
    paths = [f"/replies/{draft}/approve", f"/replies/{draft}/approve", f"/tickets/{id}/drafts"]

    with ThreadPoolExecutor(3) as pool:
        codes = {it.status_code for it in pool.map(lambda path: sam.say(path, message=message, text="Edited"), paths)}

    assert codes <= {202, 409}
    deadline = time.monotonic() + PATIENCE
    while (ticket := sam.read(id))["state"] != "answered":  # Whichever won, staff do what the ticket asks.
        assert time.monotonic() < deadline, ticket
        for reply in ticket["replies"]:
            if reply["status"] == "pending":
                sam.say(f"/replies/{reply['id']}/approve")
            elif reply["status"] == "unknown":
                time.sleep(1)  # A mail that was under way reaches the catcher.
                outcome = "arrived" if desk.catcher.mails() else "send_again"
                sam.say(f"/replies/{reply['id']}/settle", outcome=outcome)
        time.sleep(0.05)
    shown = [it["text"] for it in ticket["entries"] if it["kind"] == "mail"]
    assert [it.get_content() for it in desk.catcher.mails()] == shown
    assert len(shown) == 1
