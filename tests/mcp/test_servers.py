"""Loading servers, and the life of their sessions and processes."""

import logging
import os
import re
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.metadata import requires
from pathlib import Path

import httpx2
import pytest
from langchain_core.utils.function_calling import convert_to_openai_tool
from packaging.requirements import Requirement

from counterfoil import InvalidInput, mcp_tools
from counterfoil.mcp import background
from tests.support.agents import HELLO, agent, call, statuses
from tests.support.processes import die, killed
from tests.support.service import eventually
from tests.support.shops import FREE, SCRIPT, whoami

READ = {"*/whoami": {"read": True}}


def python(code):
    return {"command": sys.executable, "args": ["-c", code]}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_without_the_extra_loading_names_the_versions_that_it_has(monkeypatch):
    [wanted] = [Requirement(it) for it in requires("counterfoil") if it.startswith("fastmcp")]
    for name in ("sessions", "survey"):
        monkeypatch.delattr(import_module("counterfoil.mcp"), name, raising=False)
        monkeypatch.delitem(sys.modules, f"counterfoil.mcp.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "counterfoil.mcp.sessions", None)

    with pytest.raises(InvalidInput) as caught:
        mcp_tools({})

    assert Requirement(caught.value.message.split("'")[1]).specifier == wanted.specifier


def test_a_lock_that_is_named_or_broken_is_not_passed_over(tmp_path):
    (tmp_path / "mcp.json").write_text("{}")
    with pytest.raises(InvalidInput, match="cannot be read"):
        mcp_tools({}, lock=tmp_path / "gone.json")
    (tmp_path / "mcp.lock.json").write_text('{"version": 2, "servers": {}}')
    with pytest.raises(InvalidInput, match=r"mcp\.lock\.json has a problem\. version"):
        mcp_tools(tmp_path / "mcp.json")


def test_each_bad_server_is_named_and_the_others_work(shop, app_of, caplog):
    schemas = {
        "far": {"$ref": shop.entry()["url"]},
        "dangling": {"properties": {"a": {"$ref": "#/$defs/gone"}}},
    }
    shop.change(tools={name: {"inputSchema": {"type": "object", **it}} for name, it in schemas.items()})
    brief = {"counterfoil": {"start_timeout": 2}}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        servers = {
            "missing": {"command": "no-such-program"},
            "failing": python("raise SystemExit('Needs a licence')"),
            "slow": python("import time; time.sleep(600)") | brief,
            "rubbish": python("import sys; print('Welcome!', flush=True); sys.stdin.read()") | brief,
            "closed": {"url": f"http://127.0.0.1:{closed.getsockname()[1]}/mcp"},
            "nonsense": {"url": "shop"},
            "foreign": {**shop.entry(), "auth": {"CLIENT_SECRET": "hunter22"}},
            "unset": {"command": "x", "env": {"A": "${NO_SUCH_VARIABLE}"}},
            "off": {"command": "no-such-program", "disabled": True},
            "shop": {**shop.entry(), "transport": "streamable_http"},
        }
        settings = {"shop/*": FREE, "shop/tag": {"key": "{id}"}, "shop/refnud": FREE, "slow/any": FREE}
        tools = shop.load(servers, tools=settings)

    expected = {
        "missing": "Cannot run no-such-program",
        "failing": "Needs a licence",
        "slow": "did not answer in time",
        "rubbish": "not JSON-RPC",
        "closed": "cannot be reached",
        "nonsense": "Invalid HTTP/S URL",
        "foreign": "`auth` must be a token",
        "unset": "$NO_SUCH_VARIABLE, which is not set",
        "shop/tag": "names 'id', which is not one of its arguments",
        "shop/far": "cannot be shown to a model",
        "shop/dangling": "cannot be shown to a model",
    }
    assert list(tools.problems) == list(expected)
    for name, cause in expected.items():
        assert repr(name) in tools.problems[name]
        assert cause in tools.problems[name]
    assert "Did you mean 'shop/refund'" in caplog.text
    assert "slow/any" not in caplog.text
    assert "hunter22" not in caplog.text
    assert all(map(convert_to_openai_tool, tools))
    run = app_of(agent(tools, call("refund", order="A1"))).start(HELLO)
    assert statuses(run) == ["committed"]


def test_a_write_to_a_server_that_has_gone_is_known_not_to_have_been_sent(make_shop, app_of):
    shop = make_shop("http", alone=True)
    app = app_of(agent(shop.tools(refund=FREE), call("refund", order="A1")))
    shop.http.kill()

    run = app.start(HELLO)
    assert (run.error.code, statuses(run), "shop/refund" in run.error.message) == ("not_sent", ["failed"], True)
    shop.http.start()
    assert statuses(app.retry(run.id)) == ["failed", "committed"]


def test_an_http_error_is_named_and_a_refused_credential_leaves_nothing_unknown(shop, app_of):
    app = app_of(agent(shop.tools(refund=FREE), call("refund", order="A1")))

    shop.change(statuses={"tools/call": 401})
    run = app.start(HELLO)
    assert (statuses(run), "HTTP 401" in run.effects[0].error.message) == (["failed"], True)
    assert run.error.code == "not_sent"
    for status, outcome in ((403, ("succeeded", ["failed"])), (502, ("waiting", ["unknown"]))):
        shop.change(statuses={"tools/call": status})
        run = app.start(HELLO)
        assert ((run.status, statuses(run)), f"HTTP {status}" in run.effects[0].error.message) == (outcome, True)
    shop.change(statuses={"*": 401})
    assert "HTTP 401" in shop.tools().problems["shop"]


def test_a_call_that_is_let_in_with_a_renewed_token_may_have_been_done(shop, app_of, service):
    class Renewing(httpx2.Auth):
        def auth_flow(self, request):
            if (yield request).status_code == 401:
                request.headers["Authorization"] = "Bearer renewed"
                yield request

    shop.change(statuses={"tools/call": 401})
    tools = shop.load({"shop": shop.entry(timeout=1) | {"auth": Renewing()}}, tools={"*": FREE})

    run = app_of(agent(tools, call("refund", order="hang"))).start(HELLO)

    assert (statuses(run), service.count()) == (["unknown"], 1)


def test_an_address_that_redirects_within_its_server_works(shop):
    assert whoami(shop.load({"shop": shop.entry() | {"url": shop.entry()["url"] + "/"}}, tools=READ))["pid"]


@pytest.mark.parametrize("more", [{"type": "sse"}, {}], ids=["stated", "by its address"])
def test_a_server_over_sse_gets_its_token(shop, app_of, service, more):
    entry = shop.entry() | {"url": shop.entry()["url"].replace("/mcp", "/sse"), "auth": "ann-123", **more}
    tools = shop.load({"shop": entry}, tools={**READ, "shop/refund": FREE})

    run = app_of(agent(tools, call("refund", order="echo"))).start(HELLO)

    assert (run.output["messages"][2].text, service.count()) == ("Done with Bearer [secret]", 1)
    assert whoami(tools)["token"][::-1] == "Bearer ann-123"


def test_a_secret_of_several_lines_is_not_in_a_failing_servers_last_words(caplog):
    caplog.set_level(logging.INFO)
    key = "-----BEGIN KEY-----\nMIIEvQIBADAN\nBgkqhkiG9w0B\n-----END KEY-----"
    failing = python("import os; raise SystemExit('Bad key: ' + os.environ['KEY'])") | {"env": {"KEY": key}}

    with mcp_tools({"failing": failing}) as tools:
        assert "It last said" in tools.problems["failing"]
    assert "BgkqhkiG9w0B" not in caplog.text


def test_a_process_that_refuses_the_handshake_is_ended():
    refusing = python(
        "import json, os, sys\n"
        "for line in sys.stdin:\n"
        "    error = {'code': -32603, 'message': f'pid={os.getpid()}'}\n"
        "    print(json.dumps({'jsonrpc': '2.0', 'id': json.loads(line).get('id'), 'error': error}), flush=True)"
    )

    with mcp_tools({"refusing": refusing}) as tools:
        pid = int(re.search(r"pid=(\d+)", tools.problems["refusing"])[1])

    assert eventually(lambda: not is_running(pid), 10)


def test_threads_that_load_at_once_share_one_event_loop(monkeypatch):
    both, new_loop = threading.Barrier(2), background.asyncio.new_event_loop
    monkeypatch.setattr(background.asyncio, "new_event_loop", lambda: (both.wait(30), new_loop())[1])

    monkeypatch.setattr(background, "_loops", {})

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: background._loop(), range(2))
    first.call_soon_threadsafe(first.stop)

    assert first is second


def test_a_process_is_shared_only_by_equal_credentials_and_gets_only_its_environment(make_shop, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-other")
    shop = make_shop("stdio")
    first, again, other = (shop.load({"shop": shop.entry(it)}, tools=READ) for it in ("ann-123", "ann-123", "bob-123"))

    with ThreadPoolExecutor(6) as pool:
        seen = list(pool.map(whoami, [first, again, first, again, other]))

    assert len({it["pid"] for it in seen[:4]}) == 1
    assert (seen[4]["pid"] != seen[0]["pid"], seen[4]["token"][::-1]) == (True, "bob-123")
    assert sorted(seen[0]["env"]) == ["HOME", "PATH", "SHOP", "SHOP_TOKEN"]
    first.close()
    assert whoami(again)["pid"] == seen[0]["pid"]
    again.close()
    assert not is_running(seen[0]["pid"])


def test_http_sessions_with_different_credentials_are_apart(make_shop):
    shop = make_shop("http", "legacy")
    loaded = [shop.load({"shop": shop.entry(token)}, tools=READ) for token in ("ann-123", "bob-123")]

    assert [whoami(tools)["token"][::-1] for tools in loaded] == ["Bearer ann-123", "Bearer bob-123"]


def test_a_stubborn_server_and_its_children_end_when_we_are_killed(make_shop, tmp_path):
    script = f"trap '' TERM; sleep 600 & echo $$ $! > {tmp_path}/pids; {sys.executable} {SCRIPT}; sleep 600"
    servers = {"shop": make_shop("stdio").entry() | {"command": "sh", "args": ["-c", script]}}

    killed(lambda: (whoami(mcp_tools(servers, tools=READ)), die()))

    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    try:
        assert eventually(lambda: not any(map(is_running, pids)), 15)
    finally:
        for pid in filter(is_running, pids):
            os.kill(pid, signal.SIGKILL)
