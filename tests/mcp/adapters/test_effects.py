"""The tools of langchain-mcp-adapters under `effect`. `conformance/versions.py` makes the environment for these."""

import asyncio
import functools
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from langchain_core.tools import ToolException

from counterfoil import App, Applied, InvalidInput, current, effect
from tests.support import server
from tests.support.agents import HELLO, OPERATOR, agent, call, recovered, statuses, tool_messages, tool_node_agent
from tests.support.processes import killed
from tests.support.versions import needs

pytestmark = needs("langchain-mcp-adapters", "mcp<2")

SERVER = str(Path(__file__).with_name("shop_server.py"))
REFUND = call("refund", order="A1")
RECEIPT = {"structured_content": {"order": "A1", "cents": 100}}


@dataclass
class Shop:
    file: Path
    port: int

    @property
    def paid(self):
        return self.file.read_text().split()

    def http(self, fault=""):
        return {"transport": "http", "url": f"http://127.0.0.1:{self.port}/mcp", "headers": {"x-fault": fault}}

    def stdio(self):
        return {"transport": "stdio", "command": sys.executable, "args": [SERVER, str(self.file)]}


@pytest.fixture(scope="module")
def running_shop(tmp_path_factory):
    file = tmp_path_factory.mktemp("shop") / "paid"
    with subprocess.Popen([sys.executable, SERVER, file, "http"], stdout=subprocess.PIPE) as process:
        try:
            yield Shop(file, int(process.stdout.readline()))
        finally:
            process.kill()


@pytest.fixture
def shop(running_shop):
    running_shop.file.write_text("")
    return running_shop


async def loading(connection, name="refund", named="shop", **options):
    from langchain_mcp_adapters.client import MultiServerMCPClient

    tools = await MultiServerMCPClient({named: connection}, **options).get_tools()
    return next(tool for tool in tools if tool.name == name)


def load(*arguments, **options):
    return asyncio.run(loading(*arguments, **options))


def refund_of(connection, **options):
    return effect(key="{order}", **options)(load(connection))


@pytest.mark.parametrize("build", [agent, tool_node_agent])
def test_an_approved_call_is_sent_once_and_its_repeat_gets_the_receipt(shop, make_app, build):
    app = make_app(build([refund_of(shop.http(), approve=lambda cents: cents > 50)], REFUND))
    [approval] = app.start(HELLO).approvals
    assert (approval.arguments, shop.paid) == ({"order": "A1", "cents": 100}, [])

    first, repeat = app.approve(approval.id), app.start(HELLO)

    assert (statuses(first), shop.paid) == (["committed"], ["A1"])
    assert first.effects[0].result[1] == RECEIPT
    assert [tool_messages(run)[0].artifact for run in (first, repeat)] == [RECEIPT, RECEIPT]
    assert "already been done" in tool_messages(repeat)[0].text


def test_a_rejection_reaches_the_model(shop, app_of):
    app = app_of(agent([refund_of(shop.http(), approve=True)], REFUND))

    run = app.reject(app.start(HELLO).approvals[0].id, reason="Too late")

    assert (run.status, tool_messages(run)[0].status, shop.paid) == ("succeeded", "error", [])
    assert "Too late" in tool_messages(run)[0].text


@pytest.mark.parametrize(
    ("order", "status", "paid"), [("A1", "succeeded", ["A1", "A1"]), ("closed", "failed", ["closed"])]
)
def test_one_tool_undoes_another_from_outside_and_its_refusal_is_no_lost_reply(shop, app_of, order, status, paid):
    voucher = effect(key="{order}")(load(shop.http(), "voucher"))
    app = app_of(agent([voucher, refund_of(shop.http(), undoes=voucher)], call("voucher", order=order)))
    assert (app.undo(app.start(HELLO).id).status, shop.paid) == (status, paid)


def test_an_image_is_kept_with_the_receipt(shop, app_of):
    app = app_of(agent([effect(key="{order}")(load(shop.http(), "voucher"))], call("voucher", order="A1")))

    first, repeat = (tool_messages(app.start(HELLO))[0].content for _ in range(2))

    assert (first[1]["base64"], repeat[:2], shop.paid) == ("UE5H", first, ["A1"])


@pytest.mark.parametrize(("point", "status"), [("effect.sent", "unknown"), ("effect.recorded", "committed")])
def test_a_kill_repeats_nothing(shop, db, make_app, point, status):
    connection = shop.http()

    killed(lambda: App(agent([refund_of(connection)], REFUND), db, lease=1).start(HELLO), point)
    run = recovered(make_app(agent([refund_of(connection)], REFUND)))

    assert (statuses(run), shop.paid) == ([status], ["A1"])
    assert status == "unknown" or tool_messages(run)[0].artifact == RECEIPT


@pytest.mark.parametrize(
    ("order", "fault", "words"),
    [
        ("closed", "", "That order is closed."),
        ("A1", "tools/call 403", "HTTP 403"),
        ("A1", "tools/call -32602", "Not so."),
    ],
)
@pytest.mark.parametrize("handles_errors", [True, False])
def test_a_refusal_is_told_to_the_model(shop, app_of, order, fault, words, handles_errors):
    refund = effect(key="{order}")(load(shop.http(fault), handle_tool_errors=handles_errors))

    run = app_of(agent([refund], call("refund", order=order))).start(HELLO)

    assert (run.status, statuses(run), shop.paid) == ("succeeded", ["failed"], [])
    assert words in tool_messages(run)[0].text


@pytest.mark.parametrize(
    ("name", "order", "fault"),
    [
        ("refund", "slow-bank", ""),
        ("refund", "silent", ""),
        ("voucher", "mute", ""),
        ("refund", "A1", "tools/call 502"),
        ("refund", "A1", "tools/list -32601"),
        ("refund", "A1", "tools/list 401"),
    ],
)
def test_an_error_after_which_it_may_have_acted_is_unknown(shop, app_of, name, order, fault):
    tool = effect(key=None, declines=ToolException)(load(shop.http(fault), name))

    run = app_of(agent([tool], call(name, order=order))).start(HELLO)

    assert (statuses(run), shop.paid) == (["unknown"], [order])


def test_a_stream_that_is_cut_does_not_hang_the_run(shop, app_of, monkeypatch):
    monkeypatch.setattr("counterfoil.mcp.adapters.effect._TIMEOUT", 3)

    run = app_of(agent([refund_of(shop.http("tools/call cut"))], REFUND)).start(HELLO)

    assert (statuses(run), shop.paid) == (["unknown"], ["A1"])


@pytest.mark.parametrize(
    ("given", "text", "artifact"),
    [("Paid.", "Paid.", None), ({"id": 7}, '{"id": 7}', {"structured_content": {"id": 7}})],
)
def test_a_server_that_dies_leaves_it_for_a_person_to_give_any_result(shop, app_of, given, text, artifact):
    app = app_of(agent([refund_of(shop.stdio())], call("refund", order="crash")))
    [unknown] = app.start(HELLO).effects

    [answer] = tool_messages(app.resolve(unknown.id, Applied(given), by=OPERATOR))

    assert (unknown.status, shop.paid, answer.text, answer.artifact) == ("unknown", ["crash"], text, artifact)


@pytest.mark.parametrize(
    "way", ["closed port", "closed SSE port", "no command", "exits", "initialize 503", "tools/call 401"]
)
def test_a_call_that_never_reached_the_tool_was_not_sent(shop, app_of, monkeypatch, way):
    monkeypatch.setattr("counterfoil.gate.call.delivery._FIRST_BACKOFF", 0.001)
    connection = shop.http()
    tool = load(connection)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/secret"
        connection.clear()
        connection |= {
            "closed port": {"transport": "http", "url": url},
            "closed SSE port": {"transport": "sse", "url": url},
            "no command": {"transport": "stdio", "command": str(shop.file.with_name("absent")), "args": []},
            "exits": {"transport": "stdio", "command": "sh", "args": ["-c", "read request"]},
        }.get(way, shop.http(way))

        run = app_of(agent([effect(key="{order}")(tool)], REFUND)).start(HELLO)

    assert (run.error.code, shop.paid) == ("not_sent", [])
    assert "secret" not in run.error.message


def test_arguments_are_checked_against_the_tools_schema_before_anyone_is_asked(shop, app_of):
    run = app_of(agent([refund_of(shop.http(), approve=True)], call("refund", cents=5))).start(HELLO)

    assert (run.status, list(run.effects)) == ("succeeded", [])
    assert "'order' is a required property" in tool_messages(run)[0].text
    with pytest.raises(InvalidInput, match=r"'order_id', which is not an argument .*\(order, cents\)"):
        effect(key="{order_id}")(load(shop.http()))


def test_a_factory_may_load_the_tool_for_each_leg(shop, serve_on, sqlite_db):
    async def graph(config):
        return agent([effect(key="{order}", approve=True)(await loading(shop.http()))], REFUND)

    client = serve_on(sqlite_db, lambda: graph).sdk()
    thread = client.threads.create()["thread_id"]
    [asked] = client.runs.wait(thread, "agent", input=server.HELLO)["__interrupt__"]

    state = client.runs.wait(thread, "agent", command={"resume": {asked["id"]: server.APPROVE}})

    assert (state["messages"][2]["artifact"], shop.paid) == (RECEIPT, ["A1"])


def test_two_servers_tools_cannot_share_a_name(shop, app_of):
    graphs = {name: agent([effect(key="{order}")(load(shop.http(), named=name))]) for name in ("north", "south")}

    with pytest.raises(InvalidInput, match="Two effects are named 'refund'"):
        app_of(graphs)


def test_interceptors_get_the_runtime_and_the_key_through_a_projects_own_wrapper(shop, app_of):
    seen = []

    async def note(request, handler):
        seen.append((request.runtime.tool_call_id, current().idempotency_key))
        return await handler(request)

    tool = load(shop.http(), tool_interceptors=[note])
    inner = tool.coroutine

    @functools.wraps(inner)
    async def logged(**arguments):
        return await inner(**arguments)

    tool.coroutine = logged
    run = app_of(agent([effect(key="{order}")(tool)], call("refund", id="c", order="closed"))).start(HELLO)

    assert (statuses(run), seen) == (["failed"], [("c", run.effects[0].idempotency_key)])
