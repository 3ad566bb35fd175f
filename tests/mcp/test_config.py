"""Reading Claude's, Cursor's and VS Code's files of servers."""

import json
import os
import sys

import pytest

from counterfoil import InvalidInput, mcp_tools
from counterfoil.mcp.files import config
from tests.support.shops import SCRIPT, whoami

FILE = """{
  "mcpServers": {"shöp": {"command": "./run", "args": ["${SHOP_DIR:-here}", 1], "autoApprove": []}}
}
"""
GOOD = {"command": "./run"}


def server_of(entry):
    return config.read({"shop": entry}).servers["shop"]


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


@pytest.mark.parametrize(
    "content",
    [
        FILE.encode(),
        FILE.encode("utf-8-sig"),
        FILE.replace("\n", "\r\n").encode("utf-16"),
        FILE.replace("mcpServers", "servers").replace('"command"', '"type": "stdio", "command"').encode(),
        FILE.replace("{\n", '{ // "Mine"\n /* and\n yours */').replace("1]", "1,]").encode("utf-8-sig"),
        f'{{"editor.tabSize": 2, "mcp": {FILE.replace("mcpServers", "servers")}}}'.encode(),
        FILE.replace('"mcpServers"', '"mcpServers": {}, "servers"').encode(),
    ],
    ids=["plain", "bom", "utf-16", "vs code", "comments", "settings.json", "both keys"],
)
def test_a_file_as_people_save_it(tmp_path, content):
    (tmp_path / "mcp.json").write_bytes(content)

    address = config.read(tmp_path / "mcp.json").servers["shöp"].address

    assert (address.command, address.cwd) == (("./run", "here", "1"), str(tmp_path))


def test_a_vs_code_file_starts_its_server_as_it_would_there(make_shop, tmp_path, monkeypatch):
    shop = make_shop("stdio")
    monkeypatch.setenv("MCP_INPUT_SHOP_PIN", "one-two-three")
    saved(tmp_path / ".env", "# Ours\nexport REGION=eu\nTIER=free\nGONE=1\nAPI_KEY='k3y-${of}-file'\n")
    entry = {
        "type": "stdio",
        "command": sys.executable,
        "args": [SCRIPT],
        "envFile": "${workspaceFolder}/.env",
        "env": {"SHOP": "${workspaceFolder}", "TIER": "${input:tier}", "PIN": "${input:shop-pin}", "GONE": None},
        "disabledTools": ["refund"],
    }
    inputs = [{"id": "shop-pin", "type": "promptString", "password": True}, {"id": "tier", "default": "gold"}]
    servers = {"shop": entry, "off": {**entry, "enabled": False}, "odd": {"type": "ws", "url": "x"}}
    text = (
        f'{{\n  // See https://example.com\n  "inputs": {json.dumps(inputs)},\n  "servers": {json.dumps(servers)},\n}}'
    )
    file = saved(tmp_path / ".vscode/mcp.json", text)

    tools = shop.load(file, tools={"shop/*": {"read": True, "hide": False}})

    assert (list(tools.problems), "refund" in {it.name for it in tools}) == (["odd"], False)
    assert set(whoami(tools)["env"]) - {"LC_CTYPE"} == {"PATH", "HOME", "SHOP", "REGION", "TIER", "PIN", "API_KEY"}
    assert whoami(tools, said="one-two-three k3y-${of}-file")["said"] == "[secret] [secret]"
    env = config.read(file).servers["shop"].address.env
    assert [env[it] for it in ("REGION", "TIER", "PIN")] == ["eu", "gold", "one-two-three"]


@pytest.mark.parametrize("place", [".mcp.json", ".cursor/mcp.json", ".vscode/mcp.json"])
def test_variables(tmp_path, monkeypatch, place):
    project, home = tmp_path / "project", str(tmp_path / "home")
    monkeypatch.setattr(os, "environ", {"A": "${B}", "B": "b", "EMPTY": "", "HOME": home})
    meanings = {
        "${A} ${env:B}": "${B} b",
        "${NONE:-x} ${EMPTY:-y} ${B:-z} ${NONE:-} ${NONE:-${B}}": "x y b  b",
        "${workspaceFolder}${/}a${pathSeparator}${workspaceFolderBasename}": f"{project}/a/project",
        "${CLAUDE_PROJECT_DIR:-.}": str(project),
        "${userHome}": home,
        "~/notes": f"{home}/notes",
        "$B ${1%.txt} // https://example.com": "$B ${1%.txt} // https://example.com",
    }
    file = saved(project / place, {"mcpServers": {"shop": {**GOOD, "args": list(meanings), "env": {"ON": True}}}})

    address = config.read(file).servers["shop"].address

    assert (address.command[1:], address.cwd, address.env["ON"]) == (tuple(meanings.values()), str(project), "true")


def test_a_users_own_cursor_file_serves_the_project_at_hand(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    file = saved(tmp_path / ".cursor/mcp.json", {"mcpServers": {"shop": GOOD}})

    assert config.read(file).servers["shop"].address.cwd == os.getcwd()


@pytest.mark.parametrize("order", [1, -1])
def test_a_default_in_one_place_does_not_excuse_an_unset_variable_in_another(order):
    arguments = ["--account=${NO_SUCH_VARIABLE}", "--label=${NO_SUCH_VARIABLE:-none}"][::order]

    assert server_of({**GOOD, "args": arguments}) == "The MCP server 'shop' needs $NO_SUCH_VARIABLE, which is not set."


@pytest.mark.parametrize("switch", [{"disabled": True}, {"enabled": False}, {"enabled": "false", "disabled": False}])
def test_an_entry_that_is_switched_off_is_not_read(switch):
    assert config.read({"a/b": {"type": "ws", "args": 5, **switch}}).servers == {}


@pytest.mark.parametrize(
    ("lists", "offered"),
    [
        ({"disabledTools": ["a"]}, "bc"),
        ({"tools": ["*"]}, "abc"),
        ({"tools": []}, ""),
        ({"includeTools": ["a", "b"], "excludeTools": ["b"]}, "a"),
    ],
)
def test_lists_of_tools(lists, offered):
    assert "".join(filter(server_of(GOOD | lists).offers, "abc")) == offered


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (None, "must be an object"),
        ("A note", "must be an object"),
        ({}, "needs a `command`"),
        ({"type": "websocket", "url": "x"}, "Use stdio, http or sse"),
        (GOOD | {"args": "y"}, "has a problem. args"),
        (GOOD | {"enabled": "perhaps"}, "has a problem. enabled"),
        (GOOD | {"disabledTools": "refund"}, "has a problem. disabledTools"),
        (GOOD | {"envFile": "no-such.env"}, "envFile no-such.env cannot be read"),
        (GOOD | {"sandboxEnabled": True}, "no sandbox"),
        (GOOD | {"args": ["${input:path}"]}, "Set $MCP_INPUT_PATH"),
        (GOOD | {"args": ["${config:python.path}"]}, "${config:python.path}, which only an editor"),
        ({"url": "x", "headers": {"X-Key": "${input:api-key}"}}, "Set $MCP_INPUT_API_KEY"),
        ({"url": "x", "headersHelper": "./token.sh"}, "`headersHelper` is not run"),
        ({"url": "x", "oauth": {"clientId": "me"}}, "Give it a token"),
        (GOOD | {"counterfoil": {"tools": {"b": {"read": True, "role": "c"}}}}, "b: A read cannot"),
        (GOOD | {"counterfoil": {"trustd": True}}, "Did you mean 'trusted'"),
        (GOOD | {"counterfoil": {"tools": {"b": {"aprove": False}}}}, "Did you mean 'approve'"),
    ],
)
def test_an_odd_entry_is_named_and_spoils_no_other(entry, words):
    servers = config.read({"mcpServers": {"odd": entry, "good": GOOD}}).servers

    assert servers["odd"].startswith("The MCP server 'odd'")
    assert words in servers["odd"]
    assert servers["good"].address.command == ("./run",)


def test_a_name_that_cannot_be_used_is_named():
    both = {"mcpServers": {"a/b": GOOD, "same": GOOD, "twice": GOOD}, "servers": {"same": GOOD, "twice": {"url": "x"}}}

    servers = config.read(both).servers

    assert "without a slash" in servers["a/b"]
    assert "Keep one" in servers["twice"]
    assert servers["same"].address.command == ("./run",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILE.encode("cp1252"), "not UTF-8"),
        (b'{"mcpServers": {}\n"servers": {}}', "not valid JSON: line 2"),
        (b"", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "each server by name"),
        (b'{"servers": []}', "each server by name"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_bad_file_says_why(tmp_path, content, message):
    (tmp_path / "mcp.json").write_bytes(content)

    with pytest.raises(InvalidInput, match=message):
        mcp_tools(tmp_path / "mcp.json")
