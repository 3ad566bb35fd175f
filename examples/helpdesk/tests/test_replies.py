"""What staff can do with a draft, and with a mail whose outcome is unknown."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from people import AFTER_MAIL, REFUND, hang_up, kinds, notes, statuses


def test_an_edit_asks_again_and_only_its_text_is_mailed(desk, alice, sam):
    id = alice.open(REFUND)
    first = sam.draft(id)

    sam.edit(id, "Grüße: it is on its way.")

    second = sam.draft(id)
    assert (statuses(sam.read(id)), desk.catcher.mails()) == (["void", "pending"], [])
    assert sam.say(f"/replies/{first}/approve").status_code == 409
    sam.do(f"/replies/{second}/approve")
    assert alice.wait(id, "answered")["entries"][-1]["text"] == "Grüße: it is on its way."
    assert sam.say(f"/replies/{second}/approve").status_code == 409
    assert sam.say(f"/tickets/{id}/drafts", seen=sam.read(id)["revision"], text="Another").status_code == 409
    assert [it.get_content() for it in desk.catcher.mails()] == ["Grüße: it is on its way."]


def test_a_rejected_draft_is_not_mailed_and_staff_can_write_their_own(desk, alice, sam):
    id = alice.open(REFUND)

    sam.do(f"/replies/{sam.draft(id)}/reject", reason="Too late for one")

    ticket = sam.wait(id, "with_staff", lambda it: len(notes(it)) == 2)
    assert (notes(ticket)[0], desk.catcher.mails()) == ("Sam rejected the draft: Too late for one", [])
    assert "Too late" not in str(alice.read(id))
    assert (ticket["unsent"], alice.read(id)["unsent"]) == ([ticket["replies"][0]["body"]], [])
    sam.edit(id, "Sorry, no.")
    sam.do(f"/replies/{sam.draft(id)}/approve")
    alice.wait(id, "answered")
    assert [it.get_content() for it in desk.catcher.mails()] == ["Sorry, no."]


def test_a_new_message_voids_the_draft_even_one_that_staff_wrote(desk, alice, sam):
    id = alice.open(REFUND)
    sam.draft(id)
    sam.edit(id, "Send it back.")
    draft, seen = sam.draft(id), sam.read(id)["revision"]

    alice.write(id, "Never mind. Where is my parcel?")

    assert sam.say(f"/replies/{draft}/approve").status_code == 409
    assert sam.say(f"/tickets/{id}/drafts", seen=seen, text="Late").status_code == 409
    ticket = sam.wait(id, "with_staff")  # The parcel has its answer, and the refund has none.
    assert (statuses(ticket), kinds(ticket)[-2:], desk.catcher.mails()) == (["void", "void"], ["answer", "note"], [])
    assert ticket["unsent"][0] == "Send it back."

    alice.write(id, "And the other parcel?")
    sam.wait(id, "with_staff", lambda it: kinds(it).count("answer") == 2)
    sam.edit(id, "About the refund: yes.")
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


@pytest.mark.parametrize(
    ("outcome", "note", "mails"),
    [
        ("arrived", "Sam confirmed that the mail arrived.", 1),
        ("send_again", "Sam found that the mail did not arrive, and asked for it to be sent again.", 2),
    ],
)
def test_a_message_waits_until_an_unknown_mail_is_settled(desk, alice, sam, on_next_mail, outcome, note, mails):
    id = alice.open(REFUND)
    draft = sam.draft(id)
    on_next_mail(hang_up)
    sam.do(f"/replies/{draft}/approve")
    alice.wait(id, "unknown")
    alice.write(id, "And where is my parcel?")
    alice.wait(alice.open("Where is it?"), "answered")  # A later message has had its turn.

    sam.do(f"/replies/{draft}/settle", outcome=outcome)

    ticket = sam.wait(id, "with_staff")
    assert (statuses(ticket), notes(ticket)[2:], len(desk.catcher.mails())) == (["sent"], [note, AFTER_MAIL], mails)


def test_an_editor_must_have_read_a_colleagues_draft_to_replace_it(alice, sam, log_in):
    id = alice.open(REFUND)
    seen = sam.wait(id, "review")["revision"]
    log_in("sue").edit(id, "Sue's words")

    refusal = sam.say(f"/tickets/{id}/drafts", seen=seen, text="Sam's words")

    assert (refusal.status_code, refusal.json()["detail"]) == (409, "Sue has written another draft. Read that first.")
    assert sam.wait(id, "review")["replies"][-1]["body"] == "Sue's words"
    sam.edit(id, "Sam's words")
    assert sam.wait(id, "review")["unsent"][0] == "Sue's words"


def test_a_reply_to_a_mail_needs_a_person_until_one_who_has_read_it_closes_the_ticket(alice, sam):
    id = alice.open(REFUND)
    sam.do(f"/replies/{sam.draft(id)}/approve")
    seen = alice.wait(id, "answered")["revision"]

    alice.write(id, "It is order 7.")

    ticket = sam.wait(id, "with_staff")
    assert (notes(ticket)[-1], "answer" in kinds(ticket)) == (AFTER_MAIL, False)
    assert sam.say(f"/tickets/{id}/close", seen=seen).status_code == 409
    sam.do(f"/tickets/{id}/close", seen=ticket["revision"])
    assert alice.read(id)["state"] == "closed"
    sam.edit(id, "One more thing.")
    sam.do(f"/replies/{sam.draft(id)}/reject")
    sam.wait(id, "with_staff")


def test_what_needs_staff_is_listed_first_however_many_are_answered(alice, sam, add_answered):
    ids = [alice.open("Break the model") for _ in range(2)]
    for id in ids:
        sam.wait(id, "with_staff")
    add_answered(201)

    listed = sam.listed()

    assert [it for it in listed if it in ids] == ids
    assert list(listed).index(ids[1]) < list(listed.values()).index("answered")
    assert sum(it in ("answered", "closed") for it in listed.values()) == 200


def test_two_approvals_racing_an_edit_send_one_mail_and_the_ticket_shows_it(desk, alice, sam):
    id = alice.open(REFUND)
    draft, seen = sam.draft(id), sam.read(id)["revision"]
    paths = [f"/replies/{draft}/approve", f"/replies/{draft}/approve", f"/tickets/{id}/drafts"]

    with ThreadPoolExecutor(3) as pool:
        codes = [it.status_code for it in pool.map(lambda path: sam.say(path, seen=seen, text="Edited"), paths)]

    assert sorted(codes) == [202, 409, 409]
    if codes[2] == 202:  # The edit came first.
        sam.do(f"/replies/{sam.draft(id)}/approve")
    [shown] = [it["text"] for it in sam.wait(id, "answered")["entries"] if it["kind"] == "mail"]
    assert [it.get_content() for it in desk.catcher.mails()] == [shown]
