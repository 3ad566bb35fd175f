"""`counterfoil mcp list`, `pin` and `check`."""

import json

import pytest

from tests.cli.command import Project


@pytest.mark.slow
def test_pin_check_and_list(shop, tmp_path):
    project = Project(tmp_path)
    ours = {"trusted": True, "tools": {"tag": {"approve": False}, "whoami": {"hide": True}}}
    project.write("mcp.json", json.dumps({"mcpServers": {"shop": shop.entry("${SHOP_KEY}", **ours)}}))
    project.write(".env", "SHOP_KEY=from-dotenv")

    assert "Pinned 5 tools" in project("mcp", "pin").exits(0).out
    assert project("mcp", "check", "--json").json()["changes"] == {}

    shop.change(tools={"refund": {"description": "Refund.\x1b[2J\u202e"}})
    checked = project("mcp", "check").exits(1).out
    assert '+  "description": "Refund.\\u001b[2J\\u202e"' in checked
    listed = project("mcp", "list", "--json").json()
    kinds = {tool["name"]: (tool["read"], tool["approve"]) for tool in listed["tools"]}
    assert kinds == {"shop/look": (True, False), "shop/quote": (False, True), "shop/tag": (False, False)}
    assert list(listed["problems"]) == ["shop/refund"]

    before = (tmp_path / "mcp.lock.json").read_bytes()
    (tmp_path / ".env").unlink()
    assert "'shop' needs $SHOP_KEY" in project("mcp", "pin").exits(6).out
    assert (tmp_path / "mcp.lock.json").read_bytes() == before
