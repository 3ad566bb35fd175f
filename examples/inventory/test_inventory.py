"""The server runs in a real process. What happened is read from its audit table, not from its replies."""

import asyncio
import runpy
import socket
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from counterfoil import App, AsyncApp, Forbidden, Principal, mcp_tools

HERE = Path(__file__).parent
CLERK = runpy.run_path(str(HERE / "agent.py"))
MANAGER = Principal("maria", roles={"manager"})
OPERATOR = Principal("olga", roles={"operator"})

OVER_HTTP = """
import socket, sys, server, uvicorn
listener = socket.socket(fileno=int(sys.argv[1]))
uvicorn.Server(uvicorn.Config(server.mcp.http_app(), log_level="error")).run([listener])
"""
DYING_AFTER_ITS_FIRST_COMMIT = """
import os, pathlib, signal, server, stock

def adjust_and_die(*arguments, adjust=stock.adjust):
    adjust(*arguments)
    pathlib.Path("died").touch()
    os.kill(os.getpid(), signal.SIGKILL)

if not os.path.exists("died"):
    stock.adjust = adjust_and_die
server.mcp.run(show_banner=False)
"""
ENVIRONMENT = {"PYTHONPATH": str(HERE), "FASTMCP_CHECK_FOR_UPDATES": "off"}


class Inventory:
    """The folder in which a server keeps its two databases."""

    def __init__(self, folder):
        self.folder, self.ledger, self.url = folder, folder / "counterfoil.db", None

    def query(self, sql, *values):
        with closing(sqlite3.connect(self.folder / "inventory.db", timeout=30)) as db, db:
            return db.execute(sql, values).fetchall()

    def changes(self, item):
        """Each change, with the stock that it left. They must add up to the item's stock."""
        rows = self.query("SELECT change, quantity FROM audit WHERE item_id = ? ORDER BY id", item)
        assert self.query("SELECT quantity FROM items WHERE id = ?", item) == [(sum(change for change, _ in rows),)]
        return rows

    async def call(self, tool, **arguments):
        async with Client(self.url) as client:
            return await client.call_tool(tool, arguments)

    async def create(self, quantity, category="parts", **more):
        created = await self.call("create_item", name=uuid.uuid4().hex, category=category, quantity=quantity, **more)
        return created.structured_content["id"]

    async def adjust(self, item, change, reference="ORDER:1"):
        return await self.call("adjust_stock", item_id=item, change=change, reference=reference)


@pytest.fixture(scope="module")
def inventory(tmp_path_factory):
    inventory = Inventory(tmp_path_factory.mktemp("inventory"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        inventory.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        command = [sys.executable, "-c", OVER_HTTP, str(listener.fileno())]
        process = subprocess.Popen(command, cwd=inventory.folder, env=ENVIRONMENT, pass_fds=[listener.fileno()])
    with process:
        yield inventory
        process.kill()


@pytest.fixture
def clerk(inventory):
    with mcp_tools({"inventory": {"url": inventory.url}}, tools=CLERK["TOOLS"]) as tools:
        yield CLERK["build"](tools)


def say(text):
    return {"messages": [("user", text)]}


def reply(run):
    assert run.status == "succeeded", run.error
    return run.output["messages"][-1].text.removeprefix("[scripted model] ")


def outcome(result):
    assert result.is_error
    return result.meta["counterfoil/outcome"]


@pytest.mark.asyncio
async def test_items_are_listed_by_id_category_or_low_stock(inventory):
    low = await inventory.create(5, "paint", reorder_level=5)
    plenty = await inventory.create(6, "paint", reorder_level=5)
    glue = await inventory.create(0, "glue")

    async def listed(**filters):
        return [item["id"] for item in (await inventory.call("list_items", **filters)).structured_content["result"]]

    assert await listed(category="paint") == [low, plenty]
    assert await listed(category="paint", low_stock=True) == [low]
    assert await listed(item_id=glue) == [glue]
    assert await listed(category="paint' OR '1'='1") == []
    assert {low, plenty, glue} <= set(await listed())
    assert inventory.query("PRAGMA journal_mode") == [("wal",)]


@pytest.mark.asyncio
async def test_what_breaks_a_rule_is_declined_and_changes_nothing(inventory):
    item = await inventory.create(10)

    for arguments, words in [
        ((item, 0), "zero"),
        ((item, -1, "DELIVERY:7"), "must cite an order"),
        ((item, -150, "DELIVERY:7"), "must cite an order"),
        ((item, -1, "ORDER:"), "not valid"),
        ((item, -11), "Not enough stock"),
        ((item, 2**70), "not valid"),
        ((10**9, 1), "no item"),
    ]:
        result = await inventory.adjust(*arguments)
        assert (outcome(result)["status"], words in result.content[0].text) == ("declined", True), arguments
    assert inventory.changes(item) == [(10, 10)]


@pytest.mark.asyncio
async def test_a_client_with_no_key_can_repeat_itself(inventory):
    [created, again] = [await inventory.call("create_item", name="nails", category="parts", quantity=200) for _ in "12"]
    item = created.structured_content["id"]
    assert again.structured_content == created.structured_content

    for change in (-100, -100, 100):
        assert not (await inventory.adjust(item, change)).is_error
    assert outcome(await inventory.adjust(item, -50))["code"] == "key_conflict"
    assert inventory.changes(item) == [(200, 200), (-100, 100), (100, 200)]


@pytest.mark.asyncio
async def test_a_change_that_cannot_be_audited_is_not_made(inventory):
    item = await inventory.create(10)
    inventory.query(
        f"CREATE TRIGGER full BEFORE INSERT ON audit WHEN new.item_id = {item} BEGIN SELECT RAISE(ABORT, 'full'); END"
    )

    assert outcome(await inventory.adjust(item, -1))["code"] == "never_applied"
    assert inventory.changes(item) == [(10, 10)]


@pytest.mark.asyncio
async def test_twenty_agents_at_once_take_from_a_stock_of_ten(inventory, clerk, tmp_path):
    item = await inventory.create(10)

    async with AsyncApp(clerk, tmp_path / "agents.db") as app:
        runs = await asyncio.gather(*(app.start(say(f"Take 1 of item {item} for ORDER:{n}")) for n in range(20)))

    served = {f"ORDER:{n}" for n, run in enumerate(runs) if reply(run).startswith("Done")}
    declined = [run for run in runs if reply(run).startswith("Not done: Not enough stock")]
    assert (len(served), len(declined)) == (10, 10)
    assert sorted(effect.status for run in runs for effect in run.effects) == ["committed"] * 10 + ["failed"] * 10
    assert inventory.changes(item) == [(10, 10), *((-1, left) for left in reversed(range(10)))]
    audited = inventory.query("SELECT reference FROM audit WHERE item_id = ? AND change < 0", item)
    assert {reference for (reference,) in audited} == served


@pytest.mark.asyncio
async def test_an_agent_waits_for_the_servers_manager(inventory, clerk, tmp_path):
    item = await inventory.create(500)

    async with AsyncApp(clerk, tmp_path / "agents.db") as app, AsyncApp({}, inventory.ledger) as office:
        run = await app.start(say(f"Take 101 of item {item} for ORDER:1"))
        run = await app.answer(run.questions[0].id, True)  # Saying so approves nothing.
        assert (run.status, inventory.changes(item)) == ("waiting", [(500, 500)])

        await office.approve(run.questions[0].value["approval_id"], by=MANAGER)
        assert reply(await app.answer(run.questions[0].id, True)).startswith("Done")
    assert inventory.changes(item) == [(500, 500), (-101, 399)]


def test_a_server_killed_between_its_commit_and_its_reply_adjusts_once_and_nobody_is_asked(tmp_path):
    inventory = Inventory(tmp_path)
    server = {"command": sys.executable, "args": ["-c", DYING_AFTER_ITS_FIRST_COMMIT], "cwd": tmp_path}

    with (
        mcp_tools({"inventory": {**server, "env": ENVIRONMENT}}, tools=CLERK["TOOLS"]) as tools,
        App(CLERK["build"](tools), tmp_path / "agents.db") as app,
        App({}, inventory.ledger) as office,
    ):
        app.start(say("Create 10 bolts in hardware"))
        run = app.start(say("Take 3 of item 1 for ORDER:1"))

        assert (tmp_path / "died").exists()
        assert (reply(run).startswith("Done"), '"quantity":7' in reply(run)) == (True, True)
        assert inventory.changes(1) == [(10, 10), (-3, 7)]
        assert (run.effects[0].attempts, office.effects(by=OPERATOR)[0].attempts) == (2, 1)
        assert app.approvals(by=OPERATOR) == office.approvals(by=OPERATOR) == []


@pytest.mark.asyncio
async def test_the_official_client_cannot_take_150_units_unapproved(tmp_path):
    inventory, take = Inventory(tmp_path), {"item_id": 1, "change": -150, "reference": "ORDER:9"}
    server = StdioServerParameters(
        command=sys.executable, args=[str(HERE / "server.py")], cwd=tmp_path, env=ENVIRONMENT
    )

    async with Client(server) as client, AsyncApp({}, inventory.ledger) as office:
        assert {it.name for it in (await client.list_tools()).tools} == {"create_item", "adjust_stock", "list_items"}
        await client.call_tool("create_item", {"name": "bolts", "category": "hardware", "quantity": 500})
        pending = outcome(await client.call_tool("adjust_stock", take))
        id = pending["approval_id"]

        assert outcome(await client.call_tool("adjust_stock", take)) == pending
        assert outcome(await client.call_tool("adjust_stock", {**take, "approval_id": id}))["status"] == "declined"
        meta = {"counterfoil/idempotency-key": id, "counterfoil/outcome": {**pending, "status": "approved"}}
        assert outcome(await client.call_tool("adjust_stock", take, meta=meta))["status"] == "pending"
        with pytest.raises(Forbidden):
            await office.approve(id)  # As whoever asked.
        assert inventory.changes(1) == [(500, 500)]

        await office.approve(id, by=MANAGER)
        assert outcome(await client.call_tool("adjust_stock", {**take, "change": -400}))["status"] == "pending"
        results = [await client.call_tool("adjust_stock", take) for _ in range(2)]

    assert [result.structured_content["quantity"] for result in results] == [350, 350]
    assert inventory.changes(1) == [(500, 500), (-150, 350)]
