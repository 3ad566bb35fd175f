"""A rule may name an effect as the model knows it."""

import asyncio

import pydantic_ai
import pytest
from fastmcp.tools import Tool
from langchain_core.tools import StructuredTool, tool
from pydantic_ai.models.test import TestModel as PydanticTestModel

from counterfoil import App, Policy, effect
from tests.mcp.serving.governed import Shop, code
from tests.support.agents import FINANCE, HELLO, agent, call, pipeline, statuses
from tests.support.effects import make_mail, make_refund

A1 = {"order": "A1", "cents": 500}
REFUND = call("refund_order", **A1)
ASKS = Policy({"effects": {"refund_order": {"when": "cents > 100", "role": "finance"}}})


def above(refund):
    return agent([tool("refund_order")(refund)], REFUND)


def below(refund):
    return agent([effect(key="{order}", name="refund")(tool("refund_order")(refund.__wrapped__))], REFUND)


def wrapping(refund):
    async def refund_order(order: str, cents: int) -> dict:
        """Refund an order."""
        return await tool(refund).ainvoke({"order": order, "cents": cents})

    return agent([refund_order], REFUND)


def from_function(refund):
    return agent([StructuredTool.from_function(refund, name="refund_order")], REFUND)


def thin(refund):
    def refund_order(order: str, cents: int) -> dict:
        """Refund an order."""
        return refund(order, cents)

    return agent([refund_order], REFUND)


def without_callbacks(refund):
    named = tool("refund_order")(refund)
    return pipeline(("pay", lambda _: {"log": [named.run(A1)]}))


def by_hand(refund):
    named = tool("refund_order")(refund)
    return pipeline(("pay", lambda _: {"log": [named.invoke(A1)]}))


def in_pydantic_ai(refund):
    class Model(PydanticTestModel):
        def gen_tool_args(self, _):
            return A1

    inner = pydantic_ai.Agent(Model(), tools=[pydantic_ai.Tool(refund, name="refund_order")])

    async def pay(_):
        return {"log": [(await inner.run("Refund A1")).output]}

    return pipeline(pay)


@pytest.mark.parametrize(
    "build", [above, below, from_function, thin, wrapping, by_hand, without_callbacks, in_pydantic_ai]
)
def test_a_rule_matches_the_name_of_the_tool(make_app, service, caplog, build):
    app = make_app(build(make_refund(service)), policy=ASKS)

    run = app.start({**HELLO, "log": []})
    assert ([approval.role for approval in run.approvals], service.count()) == (["finance"], 0)

    run = app.approve(run.approvals[0].id, by=FINANCE)
    assert (run.status, run.effects[0].name, service.count()) == ("succeeded", "refund", 1)
    assert "has a rule" not in caplog.text


async def test_and_of_a_tool_that_an_mcp_server_offers(sqlite_db, service, caplog):
    shop = Shop(sqlite_db, Tool.from_function(make_refund(service), name="refund_order"), policy=ASKS)

    assert (code(await shop("refund_order")), service.count()) == ("pending approval_required", 0)
    assert "has a rule" not in caplog.text


def test_rules_under_both_names_count(make_app, service):
    policy = Policy({"effects": {"refund": {"role": "audit"}, "*_order": {"role": "finance"}}})

    [approval] = make_app(above(make_refund(service)), policy=policy).start(HELLO).approvals

    assert set(approval.roles) == {"audit", "finance"}


def test_a_tools_rule_ends_with_its_call(make_app, service):
    refund, mail = tool("refund_order")(make_refund(service)), make_mail(service)
    graph = pipeline(("pay", lambda _: {"log": [refund.invoke({"order": "A1", "cents": 5}), mail("ann")]}))

    assert statuses(make_app(graph, policy=ASKS).start({"log": []})) == ["committed", "committed"]


def test_a_tools_rule_does_not_reach_a_tool_that_runs_beside_it(make_app, service):
    mailed, mail = asyncio.Event(), make_mail(service)

    @tool
    async def refund_order() -> None:
        """Run until the mail has gone."""
        await mailed.wait()

    async def notify():
        try:
            await tool(mail).ainvoke({"to": "ann"})
        finally:
            mailed.set()

    async def both(_):
        await asyncio.gather(refund_order.ainvoke({}), notify())

    app = make_app(pipeline(both), policy=Policy({"effects": {"refund_order": {"deny": True}}}))

    assert statuses(app.start({"log": []})) == ["committed"]


def test_the_off_switch_knows_the_tools_name(db, make_app, service):
    graph = above(make_refund(service, approve=True))
    [approval] = make_app(graph).start(HELLO).approvals

    with App(graph, db, policy=Policy({"effects": {"refund_order": {"deny": True}}})) as app:
        assert (app.approve(approval.id).effects[0].error.code, service.count()) == ("denied", 0)


def test_start_up_warns_of_a_rule_that_matches_nothing(make_app, service, caplog):
    @tool
    def wipe_account(account: str) -> str:
        """This one lacks @effect."""
        return "Wiped."

    @effect(key=None)
    def close_ticket() -> None:
        """Only a node would call this, so no graph lists it."""

    graph = agent([tool("refund_order")(make_refund(service)), wipe_account])
    names = ("refund", "refund_order", "close_*", "refund_ordre", "wipe_account")

    make_app(graph, policy=Policy({"effects": {name: {"deny": True} for name in names}})).start(HELLO)

    misspelt, plain = [record.getMessage() for record in caplog.records if record.name == "counterfoil"]
    assert ("'refund_ordre'" in misspelt, "Did you mean 'refund_order'?" in misspelt) == (True, True)
    assert "'wipe_account', which is not an effect" in plain
