"""What can be an effect, and the mistakes that are refused when it is declared."""

import functools
from typing import Annotated, TypedDict

import pytest
from fastmcp import Client, FastMCP
from fastmcp.exceptions import ToolError
from langchain.tools import InjectedState, ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, tool
from langgraph.types import Command, StreamWriter
from pydantic import BaseModel, Field, SecretStr

from counterfoil import App, Applied, CounterfoilError, Declined, InvalidInput, NotSeen, Principal, current, effect
from counterfoil.graph.execution.refusal import refusal
from counterfoil.testing import ungated
from tests.support.agents import HELLO, agent, call, pipeline, tool_messages
from tests.support.service import eventually


def pay(order: str, cents: int = 5) -> str:
    """Pay for an order."""
    return f"paid {cents} for {order}"


async def pay_async(order: str, cents: int = 5) -> str:
    """Pay for an order."""
    return pay(order, cents)


def pay_through(client: object, order: str, cents: int = 5, *, region: object) -> str:
    """Pay for an order."""
    return pay(order, cents)


def logged(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


class Till:
    def pay(self, order: str, cents: int = 5) -> str:
        """Pay for an order."""
        return pay(order, cents)

    @effect(key="{order}", approve=True, name="pay")
    def declared(self, order: str, cents: int = 5) -> str:
        """Pay for an order."""
        return self.pay(order, cents)


class Payment(BaseModel):
    order: str
    cents: int = 5


class PayTool(BaseTool):
    name: str = "pay"
    description: str = "Pay for an order."
    args_schema: type[BaseModel] = Payment

    def _run(self, order: str, cents: int, run_manager=None) -> str:
        return pay(order, cents)


class AsyncPayTool(PayTool):
    async def _arun(self, order: str, cents: int) -> str:
        return pay(order, cents)


gate = effect(key="{order}", approve=True, name="pay")
FORMS = {
    "function": lambda: gate(pay),
    "async function": lambda: tool("pay")(gate(pay_async)),
    "under @tool": lambda: tool(gate(pay)),
    "over @tool": lambda: gate(tool(pay)),
    "bound method": lambda: gate(Till().pay),
    "method": lambda: tool("pay")(Till().declared),
    "tool with both forms": lambda: gate(StructuredTool.from_function(pay, pay_async)),
    "tool with a JSON schema": lambda: gate(
        StructuredTool(name="pay", args_schema=Payment.model_json_schema(), func=lambda cents=5, **rest: pay(**rest))
    ),
    "partial": lambda: tool("pay")(gate(functools.partial(pay_through, object(), region=object()))),
    "async behind a sync decorator": lambda: tool("pay")(gate(logged(pay_async))),
    "tool class": lambda: gate(PayTool()),
    "async tool class": lambda: gate(AsyncPayTool()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_gated_on_its_validated_arguments(sqlite_db, form):
    with App(agent([FORMS[form]()], call("pay", order="A1")), sqlite_db) as app:
        [approval] = app.start(HELLO).approvals
        assert (approval.effect, approval.arguments) == ("pay", {"order": "A1", "cents": 5})
        assert tool_messages(app.approve(approval.id))[0].content == "paid 5 for A1"


def test_wrapping_a_tool_leaves_the_original_alone():
    original = tool(pay)
    gate(original)

    assert original.invoke({"order": "A1"}) == "paid 5 for A1"


def test_injected_parameters_reach_the_body_and_nothing_else(sqlite_db):
    @effect(key="{order}", approve=lambda **arguments: set(arguments) == {"order"})
    def ship(
        order: str,
        runtime: ToolRuntime,
        config: RunnableConfig,
        state: Annotated[dict, InjectedState],
        call_id: Annotated[str, InjectedToolCallId],
    ) -> Command:
        """Ship an order."""
        seen = f"{runtime.tool_call_id} {config['configurable']['depot']} {len(state['messages'])}"
        return Command(update={"messages": [ToolMessage(seen, tool_call_id=call_id)]})

    with App(agent([ship], call("ship", order="A1"), call("ship", order="A1")), sqlite_db) as app:
        [approval] = app.start(HELLO, config={"configurable": {"depot": "north"}}).approvals
        first, repeat = tool_messages(app.approve(approval.id))

    assert (approval.arguments, first.content) == ({"order": "A1"}, "call-0-0 north 2")
    assert (repeat.tool_call_id, repeat.content.startswith(first.content)) == ("call-1-0", True)


def test_content_and_artifact_come_back_as_a_pair(sqlite_db):
    @effect(key="{order}")
    @tool(response_format="content_and_artifact")
    def label(order: str):
        """Print a label."""
        return "printed", {"pages": 1}

    with App(agent([label], call("label", order="A1")), sqlite_db) as app:
        [answer] = tool_messages(app.start(HELLO))

    assert (answer.content, answer.artifact) == ("printed", {"pages": 1})


async def test_an_effect_keeps_its_schema_under_fastmcp_and_a_refusal_is_a_tool_error_there():
    server = FastMCP("till", mask_error_details=True)
    server.tool(gate(pay))

    @server.tool
    def closed() -> str:
        raise refusal("The till is closed.", "closed")

    with ungated():
        async with Client(server) as client:
            assert (await client.call_tool("pay", {"order": "A1"})).data == "paid 5 for A1"
            with pytest.raises(ToolError, match="The till is closed"):
                await client.call_tool("closed")


class Login(BaseModel):
    password: SecretStr


def takes_secret(order: str, token: SecretStr | None): ...
def takes_nested_secret(order: str, logins: list[Login]): ...
def takes_many(*orders): ...
def yields(order: str):
    yield order


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (pay, {}, "needs a key"),
        (pay, {"key": "{order_id}"}, "names 'order_id', which is not an argument .* \\(order, cents\\)"),
        (pay, {"key": "{}"}, "names ''"),
        (pay, {"key": "{order"}, "malformed"),
        (pay, {"key": "order"}, 'key="{order}"'),
        (pay, {"key": 7}, "must be a function"),
        (pay, {"key": None, "approve": lambda amount: True}, "asks for 'amount'"),
        (pay, {"key": None, "approve": "yes"}, "must be a function"),
        (pay, {"key": None, "authorize": lambda **_: True}, "must take the principal first"),
        (pay, {"key": None, "expires": "soon"}, "positive duration"),
        (pay, {"key": None, "timeout": -1}, "positive duration"),
        (pay, {"key": None, "settle": "1h"}, "needs a `lookup`"),
        (pay, {"key": None, "declines": Exception}, "too wide"),
        (pay, {"key": None, "declines": [KeyError, OSError]}, "too wide"),
        (pay, {"key": None, "lookup": Till.pay}, "in __init__"),
        (staticmethod(pay), {"key": None}, "below @staticmethod"),
        (pay, {"key": None, "amount": "total"}, "names 'total'"),
        (takes_secret, {"key": None}, "'token' .* is a secret"),
        (takes_nested_secret, {"key": None}, "'logins' .* is a secret"),
        (takes_many, {"key": None}, "Name its parameters"),
        (yields, {"key": None}, "returns one result"),
        (lambda order: order, {"key": None}, "no name"),
        (gate(pay), {"key": None}, "already an effect"),
    ],
)
def test_a_mistake_is_refused_when_the_effect_is_declared(target, options, message):
    with pytest.raises(InvalidInput, match=message):
        effect(**options)(target)


def test_the_decorator_without_its_parentheses_says_so():
    with pytest.raises(InvalidInput, match="needs a key"):
        effect(pay)


def test_two_effects_of_an_app_cannot_share_a_name(sqlite_db):
    one, other = gate(pay), tool("pay_later")(gate(pay_async))

    with pytest.raises(InvalidInput, match="Two effects are named 'pay'"):
        App(agent([one, other]), sqlite_db)

    free, also_free = (effect(key="{order}", name="pay")(body) for body in (pay, Till().pay))
    with App(pipeline(("both", lambda _: {"log": [free("A"), also_free("A")]})), sqlite_db) as app:
        assert app.start({"log": []}).error.code == "duplicate_effect"


def test_effects_that_one_def_makes_cannot_share_a_name(sqlite_db):
    def sender(channel):
        @effect(key="{to}")
        def send(to: str) -> str:
            """Send a message."""
            return channel

        return tool(f"by_{channel}")(send)

    for tools in ([sender("sms"), sender("mail")], [tool(name)(gate(Till().pay)) for name in ("eu", "us")]):
        with pytest.raises(InvalidInput, match="Two effects are named"):
            App(agent(tools), sqlite_db)
    with App({name: agent([sender("sms")], call("by_sms", to="ann")) for name in "ab"}, sqlite_db) as app:
        assert app.start(HELLO, graph="b").effects[0].result == "sms"


def test_an_effect_that_a_node_makes_is_looked_up_with_its_own_closure(sqlite_db):
    landed = set()

    def write(state):
        [account] = state["log"]

        @effect(key=None, lookup=lambda: Applied(account) if account in landed else NotSeen())
        def send() -> str:
            raise TimeoutError

        send()

    with App(pipeline(write), sqlite_db) as app:
        first, second = (app.start({"log": [account]}) for account in ("eu", "us"))
        landed.add("eu")
        eventually(lambda: app.recover() and app.run(first.id).status == "succeeded")
        eventually(app.recover)

        assert app.run(second.id).effects[0].status == "unknown"


def test_signatures_that_work_without_the_gate_work_with_it(sqlite_db):
    class Line(TypedDict):
        sku: str

    @effect(key=None)
    def order(line: Line, writer: StreamWriter, note: str = None) -> "NotImportedHere":  # noqa: F821, RUF013
        return [line, note]

    @effect(key=None)
    @logged
    async def later() -> int:
        return 7

    async def place(_, writer: StreamWriter):
        return {"log": [order({"sku": "tea"}, writer, note=None), await later()]}

    with App(pipeline(place), sqlite_db) as app:
        assert app.start({"log": []}).output["log"] == [[{"sku": "tea"}, None], 7]


def test_a_role_without_an_approval_is_warned_of():
    with pytest.warns(UserWarning, match="approve=True"):
        effect(key=None, role="finance")


def test_outside_a_run_it_says_how_to_run_or_test_it():
    with pytest.raises(CounterfoilError, match=r"\.start.*counterfoil serve.*ungated"):
        agent([gate(pay)], call("pay", order="A1")).invoke(HELLO)
    with pytest.raises(CounterfoilError, match="outside a Counterfoil run"):
        current()


async def test_ungated_runs_the_body_alone():
    @effect(key=None, approve=True)
    async def who(cents: int = Field(default=3, gt=0)):
        return current().principal.id, current().idempotency_key, cents

    with ungated(by=Principal("ann"), idempotency_key="k"):
        assert await who() == ("ann", "k", 3)
        with pytest.raises(InvalidInput, match="cents: Input should be greater than 0"):
            await who(0)


def test_a_refusal_is_a_runtime_error_that_shows_only_its_message():
    error = refusal("No.", "closed")

    assert (isinstance(error, Declined), isinstance(error, RuntimeError), repr(error)) == (
        True,
        True,
        "Declined('No.')",
    )
