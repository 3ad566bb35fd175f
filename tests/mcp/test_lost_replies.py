"""A tool's error that tells of a lost reply is no refusal."""

import sys
from contextlib import closing

import pytest

from counterfoil import mcp_tools
from tests.support.agents import HELLO, agent, call, statuses
from tests.support.flaky import Http, serving

SERVER = '''
import httpx
from fastmcp import FastMCP

server = FastMCP("payments", mask_error_details=%r)


@server.tool
async def refund(port: int, patience: float) -> str:
    """Refund an order."""
    async with httpx.AsyncClient(timeout=patience, trust_env=False) as client:
        return (await client.post(f"http://127.0.0.1:{port}")).raise_for_status().text


server.run(show_banner=False)
'''


@pytest.mark.parametrize(
    ("is_masked", "expected"),
    [(False, {"hang": "unknown", "drop": "unknown", 502: "unknown", 402: "failed"}), (True, {"drop": "unknown"})],
)
def test_a_tool_that_passes_on_its_providers_silence_is_unknown(app_of, is_masked, expected):
    entry = {"command": sys.executable, "args": ["-c", SERVER % is_masked], "env": {"FASTMCP_CHECK_FOR_UPDATES": "off"}}
    entry["counterfoil"] = {"start_timeout": 120, "tools": {"refund": {"approve": False}}}
    found = {}
    with closing(mcp_tools({"payments": entry})) as tools:
        for way in expected:
            with serving(Http, way) as provider:
                refund = call("refund", port=provider.port, patience=provider.patience)
                [found[way]] = statuses(app_of(agent(tools, refund)).start(HELLO))

    assert found == expected


def test_a_listing_that_times_out_has_sent_nothing(shop, app_of, service, monkeypatch):
    async def listing(_):
        raise TimeoutError

    app = app_of(agent(shop.tools(refund={"approve": False}), call("refund", order="A1")))
    monkeypatch.setattr("counterfoil.mcp.connection.Connection.listing", listing)
    monkeypatch.setattr("counterfoil.gate.call.delivery._FIRST_BACKOFF", 0.001)

    assert (app.start(HELLO).error.code, service.count()) == ("not_sent", 0)
