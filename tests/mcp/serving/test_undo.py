"""Served effects that undo one another, and that are undone from outside."""

import asyncio

import pytest

from counterfoil import App
from counterfoil.mcp.serving import setup
from tests.engine.undoing.trips import booking, sent
from tests.mcp.serving.governed import Shop, code, value
from tests.support.agents import ALICE, OPERATOR
from tests.support.processes import Process
from tests.support.service import eventually

T1 = {"trip": "T1"}


@pytest.fixture
def shop(db, service):
    return Shop(db, *booking(service, "flight"))


async def test_a_client_undoes_and_does_again_however_often_it_retried(shop, service):
    for tool in ("flight", "flight", "unflight", "unflight", "flight"):
        value(await shop(tool, T1))
    assert sent(service) == ["flight", "unflight", "flight"]


async def test_a_late_retry_of_an_undo_leaves_the_new_booking_alone(shop, service):
    for tool, key in (("flight", "a"), ("unflight", "b"), ("flight", "c"), ("unflight", "b")):
        value(await shop(tool, T1, key))
    assert sent(service) == ["flight", "unflight", "flight"]


async def test_a_retry_of_what_was_undone_from_outside_is_told_so_and_sends_nothing(shop, app, service):
    value(await shop("flight", T1, "a"))
    [effect] = app.effects(by=ALICE)

    assert app.undo(effect.id, by=OPERATOR).status == "succeeded"
    assert service.received("unflight") == [{"number": 1, "who": "alice"}]
    assert code(await shop("flight", T1, "a")) == "declined undone"
    assert value(await shop("flight", T1, "b")) == {"number": 3}


async def test_the_server_carries_out_an_undo_that_a_process_without_the_code_queued(db, service, app, monkeypatch):
    monkeypatch.setattr(setup, "_SWEEP_SECONDS", 0)
    shop = Shop(db, *booking(service, "ferry"))
    value(await shop("ferry", T1))
    run_id = app.runs(by=ALICE)[0].id

    def ask():
        with App({}, db) as bare:
            return bare.undo(run_id, by=OPERATOR).status

    assert await asyncio.to_thread(Process(ask).result) == "queued"
    for number in range(100):  # A sweep follows a call, unless one is still going on.
        value(await shop("ferry", {"trip": f"other-{number}"}))
        if service.count("unferry"):
            break
    await asyncio.to_thread(eventually, lambda: app.run(run_id, by=ALICE).effects[0].status == "undone")
    assert service.received("unferry") == [{"number": 1, "who": "alice"}]
