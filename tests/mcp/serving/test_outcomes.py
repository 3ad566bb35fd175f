"""What a governed server tells its client when a call goes wrong."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest
from fastmcp.dependencies import Depends

from counterfoil import (
    Applied,
    NeverApplied,
    NotSeen,
    effect,
)
from counterfoil.store.effects import ledger
from tests.mcp.serving.governed import Shop, code, one_database, raising, told, value
from tests.support.agents import OPERATOR
from tests.support.effects import make_refund
from tests.support.service import eventually


@pytest.mark.parametrize(("outcome", "sends"), [(Applied({"number": 1}), 1), (NeverApplied(), 2)])
async def test_an_unknown_call_waits_for_an_operator(db, app, service, outcome, sends):
    def lose_first_reply():
        if service.first_time("send"):
            raise ConnectionResetError("password=hunter2")

    shop = Shop(db, make_refund(service, then=lose_first_reply))

    first, again = await shop(), await shop()
    assert (code(first), told(first), service.count()) == ("unknown unknown", told(again), 1)
    assert "hunter2" not in first.model_dump_json()

    app.resolve(told(first)["effect_id"], outcome, by=OPERATOR)
    assert (value(await shop()), service.count()) == ({"number": sends}, sends)


@one_database
async def test_a_flawed_result_is_not_called_a_refusal(db, app, service):
    shop = Shop(db, make_refund(service, verify=lambda result: result["number"] == 7))

    flawed = await shop(key="k")
    assert code(flawed) == code(await shop(key="k")) == "unknown contract"

    app.resolve(told(flawed)["effect_id"], Applied({"number": 7}), by=OPERATOR)
    assert (value(await shop(key="k")), service.count()) == ({"number": 7}, 1)


@one_database
async def test_an_error_of_the_servers_own_is_logged_and_not_shown(db, service, caplog):
    shop = Shop(db, make_refund(service, authorize=lambda _: raising(KeyError("hunter2"))()))

    result = await shop()

    assert (code(result), service.count()) == ("declined effect_error", 0)
    assert ("hunter2" in result.model_dump_json(), "hunter2" in caplog.text) == (False, True)


async def test_without_its_ledger_a_server_sends_nothing_and_still_reads(tmp_path, service):
    (tmp_path / "broken.db").write_text("This is no database, and is long enough to show it. " * 9)
    shop = Shop(tmp_path / "broken.db", make_refund(service))
    shop.server.tool(lambda: 7, name="read")

    assert (code(await shop()), service.count()) == ("unknown unavailable", 0)
    assert (await shop("read", {})).content[0].text == "7"


@one_database
async def test_a_cancelled_request_keeps_its_send_its_record_and_what_it_was_lent(db, app, service):
    inside, go_on, order = asyncio.Event(), asyncio.Event(), []

    @asynccontextmanager
    async def connection():
        try:
            yield service
        finally:
            order.append("closed")

    @effect(key="{to}")
    async def mail(to: str, through=Depends(connection)) -> dict:  # noqa: B008
        inside.set()
        await go_on.wait()
        order.append("sent")
        return through.send("mail", to=to)

    shop = Shop(db, mail)
    calling = asyncio.create_task(shop.server.call_tool("mail", {"to": "ann"}))
    await inside.wait()
    calling.cancel()
    for _ in range(20):
        await asyncio.sleep(0)
    go_on.set()
    await asyncio.wait([calling])

    assert (calling.cancelled(), order) == (True, ["sent", "closed"])
    assert [(it.status, it.arguments) for it in app.effects(by=OPERATOR)] == [("committed", {"to": "ann"})]


@one_database
async def test_a_result_that_fastmcp_throws_away_is_unknown_and_comes_on_a_repeat(db, service):
    shop = Shop(db)
    tool = shop.server.add_tool(make_refund(service, then=lambda: threading.Event().wait(0.05)))
    tool.timeout = 0.04

    while not service.count():  # The time can also run out before the call has begun.
        late = await shop(key="k")
    tool.timeout = None

    assert code(late) == "unknown result_lost"
    assert (value(await shop(key="k")), service.count()) == ({"number": 1}, 1)


@one_database
async def test_the_server_looks_up_what_a_client_has_left_unknown(db, app, service, monkeypatch):
    def lookup():
        return NotSeen() if service.first_time("lookup") else Applied({"number": 1})

    monkeypatch.setattr(ledger, "lookup_delay", lambda _: 0)
    shop = Shop(db, make_refund(service, then=raising(TimeoutError()), lookup=lookup))

    assert code(await shop()) == "unknown unknown"
    eventually(lambda: app.effects(by=OPERATOR)[0].status == "committed")
    assert service.count("refund") == 1
