"""The decision `edit`, in the shapes that front ends send it."""

import asyncio

import pytest
from pydantic import BaseModel

from counterfoil import current, effect
from tests.server.desks import action, desks, on_both_databases, outcome, paid, race
from tests.support.agents import agent, call
from tests.support.effects import make_refund
from tests.support.server import APPROVE
from tests.support.service import eventually

A1, B2 = call("refund", order="A1", cents=120), call("refund", order="B2", cents=120)
PARCEL = {"to": {"city": "Bonn"}, "boxes": 2, "zip": "007", "insured": False, "note": None}


class Address(BaseModel):
    city: str


def graphs(service):
    refund = make_refund(service, approve=True, editable=["cents"], summary="Refund {cents} cents")
    both_are_checking = asyncio.Barrier(2)

    async def meet(principal, cents):
        if cents != 120 and not service.count("met"):
            await both_are_checking.wait()
            service.send("met")
        return True

    @effect(key=None, approve=True, editable=["to", "zip", "insured", "note"])
    def ship(to: Address, boxes: int, zip: str, insured: bool, note: str | None) -> dict:
        """Ship a parcel."""
        return service.send("ship", current().idempotency_key, to=to.city, zip=zip, insured=insured, note=note)

    raced = make_refund(service, name="raced", approve=True, editable=["cents"], authorize=meet)
    return {
        "one": agent([refund], A1),
        "in_turn": agent([refund], A1, B2),
        "at_once": agent([refund], [A1, B2]),
        "parcel": agent([ship], call("ship", **PARCEL)),
        "raced": agent([raced], A1),
    }


shared, desk = desks(graphs)


def edit(name="refund", **args):
    return {"decisions": [{"type": "edit", "edited_action": {"name": name, "args": args}}]}


def inbox_edit(**args):
    return [{"type": "edit", "args": {"action": "refund", "args": args}}]


@pytest.mark.parametrize("shape", [edit, inbox_edit])
def test_an_editable_approval_offers_edit_and_takes_it(desk, service, shape):
    chat = desk.chat("one")
    [shown] = chat.pause()
    assert shown["value"]["review_configs"][0]["allowed_decisions"] == ["approve", "edit", "reject"]
    assert action(shown)["description"].startswith("Refund 120 cents\n")

    output = chat.resume(shape(order="A1", cents="90"))

    assert ("from 120 to 90" in output["messages"][-2]["content"], paid(service)) == (True, [90])


def test_fields_that_come_back_as_text_are_read_by_what_they_showed(desk, service):
    chat = desk.chat("parcel")
    chat.pause()

    chat.resume(edit("ship", to='{"city": "Köln"}', boxes="2", zip="12", insured="true", note="12"))

    assert service.received() == [{"to": "Köln", "zip": "12", "insured": True, "note": "12"}]


def test_an_accept_whose_fields_were_reset_to_text_is_still_an_accept(desk, service):
    chat = desk.chat("one")
    chat.pause()

    chat.resume([{"type": "accept", "args": {"action": "refund", "args": {"order": "A1", "cents": "120"}}}])

    assert paid(service) == [120]


@pytest.mark.parametrize(
    ("value", "code"),
    [
        (edit(order="B2", cents=120), "not_editable"),
        (edit(order="A1", cents="ninety"), "edit_refused"),
        (edit("mail", order="A1", cents=90), "bad_decision"),
        ({"decisions": [{"type": "edit", "edited_action": {"name": "refund", "args": "90"}}]}, "bad_decision"),
    ],
)
def test_a_bad_edit_is_refused_and_the_approval_stands(desk, service, value, code):
    chat = desk.chat("one")
    [shown] = chat.pause()

    assert outcome(chat.refused(value)) == outcome(chat.refused({shown["id"]: value})) == (422, code)
    assert (chat.interrupts, paid(service)) == ([shown], [])


def test_a_stale_page_edits_nothing_else(desk, service):
    chat = desk.chat("in_turn")
    chat.pause()
    chat.resume(edit(order="A1", cents=90))

    for stale in (edit(order="A1", cents=70), edit(cents=70), APPROVE):
        assert outcome(chat.refused(stale)) == (409, "bare_resume")
    assert paid(service) == [90]

    chat.resume(edit(order="B2", cents=80))
    assert paid(service) == [90, 80]


def test_the_pause_after_an_edit_can_be_named_by_its_checkpoint(desk, service):
    chat = desk.chat("in_turn")
    chat.pause()
    chat.resume(edit(order="A1", cents=90))

    chat.resume(APPROVE, checkpoint=chat.head)

    assert paid(service) == [90, 120]


def test_several_decisions_count_together_or_not_at_all(desk, service):
    chat = desk.chat("at_once")
    shown = chat.pause()
    second = action(shown[1])["args"]["order"]

    def with_second(cents):
        return {"decisions": [*APPROVE["decisions"], *edit(order=second, cents=cents)["decisions"]]}

    assert (chat.refused(with_second("ninety"))["status"], chat.interrupts) == (422, shown)
    chat.resume(with_second(90))
    assert ({"order": second, "cents": 90} in service.received(), sorted(paid(service))) == (True, [90, 120])


def test_a_delayed_edit_keeps_its_values(desk, service):
    chat = desk.chat("one")
    [shown] = chat.pause()

    chat.start(command={"resume": {shown["id"]: edit(cents=90)}}, after_seconds=1)

    assert eventually(lambda: paid(service)) == [90]


@on_both_databases
def test_of_two_edits_at_once_one_is_sent_and_the_other_is_told(desk, service):
    chat = desk.chat("raced")
    id = chat.pause()[0]["id"]

    replies = race(*(lambda cents=cents: chat.resume({id: edit("raced", cents=cents)}) for cents in (90, 70)))

    won = ["messages" in reply for reply in replies]
    assert (sorted(won), paid(service)) == ([False, True], [90 if won[0] else 70])
    assert replies[won[0]]["status"] == 409
