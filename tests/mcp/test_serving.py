"""Effects in a FastMCP server, called over the protocol by clients that have none of our code."""

import asyncio
import itertools
import sys
import threading
from contextlib import asynccontextmanager, closing
from typing import Annotated

import pytest
from fastmcp import Client, Context, FastMCP
from fastmcp.dependencies import Depends
from fastmcp.tools import ToolResult
from fastmcp.utilities.types import File, Image
from mcp.shared.exceptions import MCPError

from counterfoil import (
    Applied,
    CounterfoilError,
    Declined,
    Failed,
    Forbidden,
    InvalidInput,
    NeverApplied,
    NotSeen,
    Policy,
    Principal,
    current,
    effect,
    govern,
)
from counterfoil.core import limits
from counterfoil.gate.asking import Asking
from counterfoil.mcp import wire
from counterfoil.store import backlog, engines, ledger
from counterfoil.store.database import Database
from tests.support.agents import ALICE, FINANCE, OPERATOR
from tests.support.effects import make_mail, make_refund
from tests.support.processes import at
from tests.support.service import eventually

A1 = {"order": "A1", "cents": 500}
POLICY = "{mode: only, policies: {only: {effects: {refund: [%s]}}}}"


class Shop:
    """A server and a client of it. `by` is who the server takes the caller to be."""

    def __init__(self, db, *tools, **options):
        self.by, self.server = ALICE, FastMCP("shop", tools=tools)
        govern(self.server, db, **{"principal": lambda _: self.by, **options})

    async def __call__(self, tool="refund", arguments=A1, key=None):
        return await ask(self.server, tool, arguments, key)


async def ask(server, tool, arguments, key=None):
    async with Client(server) as client:
        return await client.call_tool_mcp(tool, arguments, meta=None if key is None else {wire.KEY: key})


def told(result):
    assert result.is_error
    return result.meta[wire.OUTCOME]


def code(result):
    return f"{told(result)['status']} {told(result)['code']}"


def value(result):
    assert not result.is_error, result.content
    return result.structured_content


def raising(error):
    def then():
        raise error

    return then


def as_async(refund, **options):
    @effect(key="{order}", name="refund", **options)
    async def arefund(order: str, cents: int) -> dict:
        return await asyncio.to_thread(refund.__wrapped__, order, cents)

    arefund.__name__ = "refund"
    return arefund


@pytest.fixture
def app(make_app):
    return make_app({})


one_database = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


@pytest.mark.parametrize(("kind", "key"), [("sync", None), ("async", "k")])
async def test_an_approved_call_goes_through_once_however_it_is_raced(db, app, service, kind, key):
    options = {"approve": True, "role": "finance"}
    shop = Shop(db, make_refund(service, **options) if kind == "sync" else as_async(make_refund(service), **options))

    asked = [told(result) for result in await asyncio.gather(*(shop(key=key) for _ in range(5)))]
    [approval] = app.approvals(by=OPERATOR)
    assert asked == [{"status": "pending", "code": "approval_required", "approval_id": approval.id}] * 5
    assert (approval.arguments, approval.requester) == (A1, "alice")
    with pytest.raises(Forbidden):
        app.approve(approval.id, by=ALICE)
    assert (app.approve(approval.id, by=FINANCE).status, service.count()) == ("waiting", 0)

    results = await asyncio.gather(*(shop(key=key) for _ in range(5)))
    assert ([value(result) for result in results], service.received()) == ([{"number": 1}] * 5, [A1])
    assert {run.status for run in app.runs(by=OPERATOR)} == {"succeeded"}
    assert [it.status for it in app.approvals(by=OPERATOR)] == ["used"]


async def test_an_approval_is_for_its_caller_and_its_arguments_alone(db, app, service):
    shop = Shop(db, make_refund(service, approve=True))
    id = told(await shop())["approval_id"]
    app.approve(id, by=OPERATOR)

    others = [await shop(arguments={**A1, "cents": 9000}), await shop(key=id)]
    for shop.by in (FINANCE, Principal("alice", "elsewhere")):
        others.append(await shop())
    shop.by = ALICE

    assert {code(result) for result in others} == {"pending approval_required"}
    assert len({id, *(told(result)["approval_id"] for result in others)}) == 5
    assert code(await shop(arguments={**A1, "cents": 9000, "approval_id": id})) == "declined invalid_arguments"
    assert service.count() == 0
    assert value(await shop()) == {"number": 1}
    assert code(await shop(arguments={**A1, "cents": 9000})) == "declined key_conflict"


@one_database
async def test_a_repeat_is_told_that_it_is_one(db, service):
    shop = Shop(db, make_refund(service))

    first, again = await shop(), await shop()

    assert (value(first), len(first.content), service.count()) == (value(again), 1, 1)
    assert "already been done" in again.content[-1].text


async def test_a_rejection_is_told_and_is_final_only_for_a_key(db, app, service):
    shop = Shop(db, make_refund(service, approve=True))
    for key in ("k", None):
        app.reject(told(await shop(key=key))["approval_id"], by=OPERATOR, reason="Too much")
        refused = await shop(key=key)
        assert (code(refused), "Too much" in refused.content[0].text) == ("declined rejected", True)
        assert told(await shop(key="k"))["code"] == "rejected"

    assert (code(await shop()), service.count()) == ("pending approval_required", 0)


@one_database
async def test_an_expiry_is_told(db, service):
    shop = Shop(db, make_refund(service, approve=True, expires=0.001))

    assert code(await shop()) == "pending approval_required"
    assert (code(await shop()), service.count()) == ("declined approval_expired", 0)


async def test_a_decided_call_is_never_queued_and_ends_if_its_client_stays_away(db, app, service, monkeypatch):
    shop = Shop(db, make_refund(service, approve=True), make_mail(service, then=raising(TimeoutError())))
    approved, rejected, _ = [told(await shop(key=key))["approval_id"] for key in "abc"]
    await shop("mail", {"to": "ann"}, "d")
    app.approve(approved, by=OPERATOR)
    app.reject(rejected, by=OPERATOR)
    app.recover()

    assert {run.status for run in app.runs(by=OPERATOR)} == {"waiting"}
    with closing(Database(engines.parse(db), 10)) as store:
        assert store.read(lambda tx: backlog.size(tx, "default")) == 0

    monkeypatch.setattr(limits, "UNCLAIMED_SECONDS", -60)  # The approvals still have their day.
    app.recover()
    assert {run.status for run in app.runs(by=OPERATOR)} == {"waiting"}

    monkeypatch.setattr(limits, "UNCLAIMED_SECONDS", -2 * 86400)
    app.recover()
    ends = {run.request_id: run.error.code if run.error else run.status for run in app.runs(by=OPERATOR)}
    assert ends == {"a": "approval_expired", "b": "rejected", "c": "approval_expired", "d": "waiting"}
    assert (code(await shop(key="a")), service.count("refund")) == ("declined approval_expired", 0)


@one_database
async def test_a_decision_that_comes_while_the_call_is_parking_is_acted_on(db, app, service, hooks):
    hooks.append(at("leg.stopping", lambda: app.approve(app.approvals(by=OPERATOR)[0].id, by=OPERATOR)))

    assert value(await Shop(db, make_refund(service, approve=True))()) == {"number": 1}


@one_database
async def test_a_cancelled_run_sends_nothing(db, app, service, hooks):
    shop = Shop(db, make_refund(service))
    hooks.append(at("effect.starting", lambda: app.cancel(app.runs(by=OPERATOR)[0].id, by=OPERATOR)))

    assert code(await shop(key="k")) == "unknown interrupted"
    assert (code(await shop(key="k")), service.count()) == ("declined cancelled", 0)


async def test_a_clients_key_is_for_one_caller_one_tool_and_one_set_of_arguments(db, service):
    mail, ann = make_mail(service), {"to": "ann"}
    shop = Shop(db, mail)
    shop.server.tool(mail, name="post")

    assert code(await shop("mail", ann)) == "declined key_required"
    assert [value(await shop("mail", ann, key))["number"] for key in "aab"] == [1, 1, 2]
    assert code(await shop("mail", {"to": "bob"}, "a")) == "declined key_conflict"
    assert value(await shop("post", ann, "a")) == {"number": 3}
    shop.by = FINANCE
    assert value(await shop("mail", ann, "a")) == {"number": 4}


@one_database
async def test_a_clients_key_holds_for_a_keyed_effect_too(db, service):
    counter = itertools.count()
    shop = Shop(db, make_refund(service, key=lambda: next(counter)), make_mail(service, key="{to}"))

    assert [value(await shop(key="k")) for _ in range(2)] == [{"number": 1}] * 2
    assert value(await shop("mail", {"to": "ann"}, "k")) == {"number": 2}
    assert code(await shop("mail", {"to": "bob"}, "k")) == "declined key_conflict"


@one_database
@pytest.mark.parametrize("key", ["", "k" * 201, "a\x00b", 7, {"a": 1}])
async def test_a_malformed_key_is_refused(db, service, key):
    assert (code(await Shop(db, make_refund(service))(key=key)), service.count()) == ("declined invalid_key", 0)


@one_database
@pytest.mark.parametrize("error", [Declined("No funds", code="funds"), Failed("No funds", code="funds")])
async def test_a_refusal_is_replayed_for_its_key(db, service, error):
    shop = Shop(db, make_refund(service, then=raising(error)))

    first, again = await shop(key="k"), await shop(key="k")

    assert (code(first), told(first), first.content) == ("declined funds", told(again), again.content)
    assert "No funds" in first.content[0].text
    assert service.count() == 1
    assert ([code(await shop()) for _ in range(2)], service.count()) == (["declined funds"] * 2, 3)


@one_database
async def test_authorize_sees_the_callers_present_roles(db, app, service):
    clerk = Principal("alice", roles={"clerk"})
    shop = Shop(db, make_refund(service, approve=True, authorize=lambda principal: "clerk" in principal.roles))
    assert code(await shop()) == "declined denied"

    shop.by = clerk
    for key in "ab":
        app.approve(told(await shop(key=key))["approval_id"], by=OPERATOR)
    shop.by = ALICE
    assert (code(await shop(key="a")), service.count()) == ("declined denied", 0)

    shop.by = clerk
    assert value(await shop(key="b")) == {"number": 1}
    shop.by = ALICE
    assert code(await shop(key="b")) == "unknown denied"  # "Declined" would say that it was not done.


@one_database
async def test_the_policy_file_applies_and_can_stop_an_approved_call(db, app, service, tmp_path, monkeypatch):
    file = tmp_path / "policy.yaml"
    file.write_text(POLICY % "{when: args.cents > 100, approve: true}")
    monkeypatch.setenv("COUNTERFOIL_POLICY", str(file))
    shop = Shop(db, make_refund(service))

    assert value(await shop(arguments={"order": "B2", "cents": 5})) == {"number": 1}
    app.approve(told(await shop())["approval_id"], by=OPERATOR)
    file.write_text(POLICY % "{deny: true}")
    assert (code(await shop()), service.count()) == ("declined denied", 1)


@one_database
async def test_a_tenants_budget_refuses_or_asks(db, app, service):
    def shop(when_spent):
        policy = Policy({"budget": {"tenant_per_day": {"amount": 600}, "when_spent": when_spent}})
        return Shop(db, make_refund(service, amount="cents"), policy=policy)

    asking, second = shop("ask"), {**A1, "order": "B2"}
    assert value(await asking()) == {"number": 1}
    assert code(await shop("fail")(arguments=second)) == "declined budget_tenant_amount"

    id = told(await asking(arguments=second))["approval_id"]
    assert (told(await asking(arguments=second))["approval_id"], service.count()) == (id, 1)
    app.approve(id, by=OPERATOR)
    assert value(await asking(arguments=second)) == {"number": 2}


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


@one_database
async def test_a_caller_who_cannot_be_identified_does_nothing(db, service):
    for principal in (lambda _: None, lambda _: {}["hunter2"]):
        result = await Shop(db, make_refund(service), principal=principal)()
        assert result.content[0].text.startswith("The server could not tell who is calling")
    assert service.count() == 0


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
async def test_injected_parameters_are_not_stored(db, app):
    @effect(key="{to}")
    async def mail(ctx: Context, to: str, one: Annotated[str, Depends(lambda: "s1")], two: str = Depends(lambda: "s2")):
        return {"got": len(one + two), "server": ctx.fastmcp.name, "request": current().request_id}

    assert value(await Shop(db, mail)("mail", {"to": "ann"}, "k")) == {"got": 4, "server": "shop", "request": "k"}
    assert app.effects(by=OPERATOR)[0].arguments == {"to": "ann"}


@one_database
async def test_fastmcps_own_kinds_of_result_reach_the_client_unchanged(db, app):
    def whole() -> ToolResult:
        return ToolResult("Sent", {"number": 1}, {"trace": "t"})

    def mixed() -> list:
        return ["Sent", Image(data=b"\x89", format="png"), File(data=b"\xff", format="pdf", name="receipt")]

    shop = Shop(db, *(effect(key=None)(tool) for tool in (whole, mixed)))
    plain = FastMCP("shop", tools=[whole, mixed])

    for tool in ("whole", "mixed") * 2:
        assert await shop(tool, {}, "k") == await ask(plain, tool, {})
    assert [it.status for it in app.effects(by=OPERATOR)] == ["committed"] * 2


@one_database
async def test_a_plain_tool_cannot_carry_on_past_a_pause(db, app, service):
    mail, refund = make_mail(service), make_refund(service, approve=True)

    def settle() -> str:
        mail("ann"), mail("ann")
        for step in (lambda: refund(**A1), lambda: mail("bob")):
            try:
                step()
            except Declined:
                return "Declined"
            except Exception:
                continue
        return "Settled"

    shop = Shop(db, settle)
    pending = await shop("settle", {}, "k")
    assert (code(pending), service.received()) == ("pending approval_required", [{"to": "ann"}] * 2)

    app.approve(told(pending)["approval_id"], by=OPERATOR)
    assert value(await shop("settle", {}, "k")) == {"result": "Settled"}
    assert service.received() == [{"to": "ann"}, {"to": "ann"}, A1, {"to": "bob"}]


@one_database
async def test_a_tool_that_was_partly_done_is_not_called_declined(db, service):
    mail, refund = make_mail(service, key="{to}"), make_refund(service, authorize=lambda _: False)

    async def settle() -> None:
        mail("ann"), refund(**A1)

    result = await Shop(db, settle)("settle", {})

    assert (result.is_error, wire.OUTCOME in result.meta) == (True, False)
    assert result.content[0].text.endswith("Other parts of this call were done: mail.")


@one_database
async def test_a_tool_that_calls_tools_shares_their_key_and_their_pause(db, service):
    shop = Shop(db, make_mail(service), make_refund(service, approve=True))

    @shop.server.tool
    async def settle() -> None:
        for name, arguments in [("mail", {"to": "ann"})] * 2 + [("refund", A1)]:
            await shop.server.call_tool(name, arguments)

    assert [code(await shop("settle", {}, "k")) for _ in range(2)] == ["pending approval_required"] * 2
    assert service.count() == 2


@one_database
async def test_a_further_servers_approval_is_passed_on_and_its_question_is_declined(db, service):
    questions = [{"approval_id": "theirs"}, None, {"message": "Sure?"}]

    @effect(key=None)
    def relay() -> int:
        if question := questions.pop(0):
            raise Asking("id", question)
        return 7

    shop = Shop(db, relay)

    assert told(await shop("relay", {}, "a"))["approval_id"] == "theirs"
    assert value(await shop("relay", {}, "a")) == {"result": 7}
    assert code(await shop("relay", {}, "b")) == "declined question"


@one_database
async def test_only_tools_that_are_effects_are_marked_also_when_mounted(db, service):
    shop, front = Shop(db, make_refund(service, approve=True)), FastMCP("front")
    shop.server.tool(lambda: 7, name="read")
    front.mount(shop.server, "shop")
    govern(front, db)

    async with Client(front) as client:
        marks = {tool.name: tool.meta.get(wire.EFFECT) for tool in await client.list_tools()}

    assert marks == {"shop_refund": True, "shop_read": None}
    assert code(await ask(front, "shop_refund", A1)) == "pending approval_required"


@one_database
async def test_with_no_setup_an_effect_is_enforced_all_the_same(db, app, service, monkeypatch):
    monkeypatch.setenv("COUNTERFOIL_DB", db)
    mail, refund = make_mail(service), as_async(make_refund(service), approve=True)

    async def settle() -> None:
        mail("ann"), mail("ann"), await refund(**A1), mail("bob")

    server = FastMCP("bare", tools=[refund, mail, settle])

    assert code(await ask(server, "mail", {"to": "ann"})) == "declined key_required"
    assert (await ask(server, "settle", {}, "k")).content[0].text.startswith("Pending")
    assert service.received() == [{"to": "ann"}] * 2
    app.approve(told(await ask(server, "refund", A1))["approval_id"])
    assert value(await ask(server, "refund", A1)) == {"number": 3}


@one_database
async def test_outside_a_tool_call_an_effect_raises(db, service):
    refund = make_refund(service)
    shop = Shop(db, refund)
    shop.server.resource("shop://refund", name="refund")(lambda: refund(**A1))

    async with Client(shop.server) as client:
        with pytest.raises(MCPError, match="only by a tool"):
            await client.read_resource("shop://refund")
        with pytest.raises(CounterfoilError, match="outside a Counterfoil run"):
            refund(**A1)
    assert service.count() == 0


@one_database
async def test_the_server_looks_up_what_a_client_has_left_unknown(db, app, service, monkeypatch):
    def lookup():
        return NotSeen() if service.first_time("lookup") else Applied({"number": 1})

    monkeypatch.setattr(ledger, "lookup_delay", lambda _: 0)
    shop = Shop(db, make_refund(service, then=raising(TimeoutError()), lookup=lookup))

    assert code(await shop()) == "unknown unknown"
    eventually(lambda: app.effects(by=OPERATOR)[0].status == "committed")
    assert service.count("refund") == 1


def test_govern_refuses_what_it_cannot_use(sqlite_db, tmp_path, monkeypatch):
    for server, options, words in [
        (object(), {}, "takes a fastmcp.FastMCP"),
        (Shop(sqlite_db).server, {}, "already governed"),
        (FastMCP(), {"db": "shop"}, "must be a URL"),
        (FastMCP(), {"policy": tmp_path / "absent.yaml"}, "absent.yaml"),
        (FastMCP(), {"principal": ALICE}, "function of the access token"),
    ]:
        with pytest.raises(InvalidInput, match=words):
            govern(server, **options)
    monkeypatch.setitem(sys.modules, "fastmcp", None)
    with pytest.raises(InvalidInput, match=r"pip install 'fastmcp"):
        govern(None)
