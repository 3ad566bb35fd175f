"""How a server's tools are classed, governed and shown to a model."""

import logging
import re
import warnings

import pytest
from deepagents import create_deep_agent
from langchain_core.utils.function_calling import convert_to_openai_tool

from counterfoil import Applied, CounterfoilError, Declined, NotSeen, Policy, current
from counterfoil.mcp import results
from tests.support.agents import FINANCE, HELLO, agent, call, model, statuses, tool_messages, tool_node_agent
from tests.support.shops import FREE, named, whoami

READ = {"read": True}
ANY = {"inputSchema": {"type": "object"}}


def deep_agent(tools, *turns):
    clerk = {"name": "clerk", "description": "Works.", "system_prompt": "Work.", "model": model(*turns), "tools": tools}
    return create_deep_agent(model(call("task", description="Go", subagent_type="clerk")), subagents=[clerk])


@pytest.mark.parametrize("build", [agent, tool_node_agent, deep_agent])
def test_a_write_waits_for_approval_and_is_sent_once_under_its_key(shop, make_app, service, build):
    app = make_app(build(shop.tools(look=READ), call("look", order="A1"), call("refund", order="A1")))

    run = app.start(HELLO)
    assert (run.status, service.count("look"), service.count("refund")) == ("waiting", 1, 0)
    [effect] = app.approve(run.approvals[0].id).effects

    assert (effect.name, effect.result["structuredContent"]) == ("shop/refund", {"number": 2})
    assert [request["key"] for request in service.requests()] == [None, effect.idempotency_key]


@pytest.mark.parametrize(
    ("trusted", "settings", "status"),
    [
        (False, {}, "waiting"),
        (True, {}, "succeeded"),
        (True, {"read": False}, "waiting"),
        (True, {"role": "finance"}, "waiting"),
        (True, {"approve": True}, "waiting"),
    ],
)
def test_a_read_only_hint_counts_only_from_a_trusted_server(shop, app_of, trusted, settings, status):
    run = app_of(agent(shop.tools({"trusted": trusted}, look=settings), call("look", order="A1"))).start(HELLO)

    assert (run.status, bool(run.effects)) == (status, status == "waiting")


@pytest.mark.parametrize(("trusted", "status", "sends"), [(False, "unknown", 1), (True, "committed", 2)])
def test_an_idempotent_hint_counts_only_from_a_trusted_server(shop, app_of, service, trusted, status, sends):
    tools = shop.tools({"trusted": trusted}, tag={**FREE, "timeout": 1})

    run = app_of(agent(tools, call("tag", order="hang"))).start(HELLO)

    assert (statuses(run), service.count()) == ([status], sends)


def test_key_approval_role_and_lookup_are_set_for_each_tool(shop, app_of, service):
    def lookup(order):
        receipt = service.find(current().idempotency_key)
        return Applied(receipt) if receipt else NotSeen()

    settings = {"approve": lambda cents: cents > 100, "lookup": lookup}
    tools = shop.tools({"tools": {"*": {"role": "finance"}, "refund": {"key": "{order}"}}}, refund=settings)
    small, large = call("refund", order="crash", cents=5), call("refund", order="A2", cents=500)
    app = app_of(agent(tools, small, small, large))

    run = app.run(app.approve(app.start(HELLO).approvals[0].id, by=FINANCE).id)

    assert (statuses(run), app.approvals()[0].role, service.count()) == (["committed"] * 2, "finance", 2)
    assert "not repeated" in tool_messages(run)[1].text


@pytest.mark.parametrize(
    ("in_file", "in_code", "waits"),
    [
        ({"look": FREE}, {"shop/*": {"approve": True}}, True),
        ({"*": READ, "look": {"approve": True}}, {}, True),
        ({"look": READ}, {"*": {"role": "finance"}}, True),
        ({"*": {"role": "finance"}, "l*": READ}, {}, False),
        ({"look": READ}, {"*": FREE}, False),
    ],
    ids=str,
)
def test_the_later_setting_wins_and_an_approval_is_not_lost_to_an_earlier_read(shop, in_file, in_code, waits):
    tools = shop.load({"shop": shop.entry(tools=in_file)}, tools=in_code)

    assert named(tools, "look").metadata["mcp"] == {"name": "shop/look", "read": not waits, "approve": waits}


def test_a_rule_may_use_the_name_that_the_model_sees(shop, app_of, service, caplog):
    tools = shop.tools({"prefix": True}, look=READ, refund=FREE)
    rules = {"shop_look": {"when": "order == 'X'", "deny": True}, "shop_ref*": {"deny": True}, "*ok": {"deny": True}}
    looks = call("shop_look", order="A1"), call("shop_look", order="X")
    graph = agent(tools, *looks, call("shop_refund", order="A1", cents=6))

    run = app_of(graph, policy=Policy({"effects": rules})).start(HELLO)

    assert [message.status for message in tool_messages(run)] == ["success", "error", "error"]
    assert (service.count("look"), service.count("refund")) == (1, 0)
    assert "rule for 'shop_" not in caplog.text


def test_policy_rules_and_budgets_apply(shop, app_of, service):
    rules = {
        "shop/refund": {"when": "currency != 'EUR'", "deny": True},
        "shop/look": {"when": "order == 'X'", "deny": True},
    }
    policy = Policy({"effects": {**rules, "*": {"when": "cents > 999", "approve": True}}, "budget": {"amount": 10}})
    refunds = [call("refund", order="A1", cents=6, **more) for more in ({"currency": "USD"}, {}, {})]
    tools = shop.tools(look=READ, refund={**FREE, "amount": "cents"})

    run = app_of(agent(tools, call("look", order="A1"), call("look", order="X"), *refunds), policy=policy).start(HELLO)

    assert [message.status for message in tool_messages(run)] == ["success", "error", "error", "success"]
    assert (run.error.code, service.count("look"), service.count("refund")) == ("budget_amount", 1, 1)


@pytest.mark.parametrize(
    ("order", "settings", "expected"),
    [
        ("error", FREE, ["failed"]),
        ("invalid", FREE, ["failed"]),
        ("crash", FREE, ["unknown"]),
        ("error", {**FREE, "errors": "unknown"}, ["unknown"]),
        ("invalid", {**FREE, "errors": "unknown"}, ["unknown"]),
        ("working", FREE, ["unknown"]),
        ("error", READ, []),
        ("crash", READ, []),
        ("misfit", READ, []),
        ("large", READ, []),
    ],
    ids=str,
)
def test_an_error_reaches_the_model_unless_its_outcome_is_unknown(shop, app_of, order, settings, expected):
    run = app_of(tool_node_agent(shop.tools(refund=settings), call("refund", id="7", order=order))).start(HELLO)

    told = [(message.status, message.tool_call_id) for message in tool_messages(run)]
    assert (statuses(run), told) == (expected, [] if expected == ["unknown"] else [("error", "7")])


@pytest.mark.parametrize("protocol", ["auto", "legacy"])
def test_a_write_with_a_bad_or_oversized_result_is_committed(make_shop, app_of, service, protocol):
    shop = make_shop("http", protocol)
    app = app_of(agent(shop.tools(refund=FREE), call("refund", order="large"), call("refund", order="misfit")))

    run = app.retry(app.start(HELLO).id)

    assert (run.error.code, statuses(run), service.count()) == ("contract", ["committed"] * 2, 2)
    assert "$.number" in run.error.message
    assert re.fullmatch(
        r"The call was carried out.* larger than 512 KB, so it is left out.", tool_messages(run)[0].text
    )


def test_outside_a_run_a_read_works_and_an_effect_does_not(shop, service):
    tools = shop.tools(look=READ, quote=READ, refund=FREE)

    assert named(tools, "look").invoke({"order": "A1"})[0]["text"] == "Done."
    with pytest.raises(Declined, match="only a run can put"):
        named(tools, "quote").invoke({"order": "A1"})
    with pytest.raises(CounterfoilError, match="outside a Counterfoil run"):
        named(tools, "refund").invoke({"order": "A1"})
    assert service.count() == 1


def test_arguments_can_have_any_name(shop, app_of, service):
    awkward = dict.fromkeys(("self", "config", "run_manager", "callbacks", "arguments", "result", "a-b"), 1)
    tools = shop.tools(whoami=READ, tag=FREE)

    app_of(agent(tools, {"name": "tag", "id": "1", "args": {"order": "A1", **awkward}})).start(HELLO)

    assert service.received() == [{"order": "A1", **awkward}]
    assert whoami(tools, config=2)["config"] == 2


def test_clashing_names_are_prefixed_and_all_fit_the_providers_limits(shop, app_of, service):
    long = "x" * 70
    shop.change(tools=dict.fromkeys((f"{long}a", f"{long}b", "a.b", "a_b", "3d", "a/b c"), ANY))
    only_one = {"*": {"hide": True}, "tag": {"hide": False}}
    servers = {"eu": shop.entry(), "u.s": shop.entry(tools=only_one), "uk": shop.entry(tools=only_one, prefix=True)}

    tools = shop.load(servers, tools={"u.s/tag": FREE})
    names = [convert_to_openai_tool(tool)["function"]["name"] for tool in tools]

    assert {"refund", "eu_tag", "u_s_tag", "uk_tag", "_3d", "a_b_c"} < set(names)
    assert len(set(names)) == len(names) == 13
    assert all(re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}", name) for name in names)
    assert app_of(agent(tools, call("u_s_tag", order="A1"))).start(HELLO).effects[0].name == "u.s/tag"


def test_two_graphs_can_each_load_one_server(shop, app_of):
    graphs = {name: agent(shop.tools(refund=FREE), call("refund", order="A1")) for name in "ab"}

    assert statuses(app_of(graphs).start(HELLO, graph="b")) == ["committed"]


async def test_a_model_gets_what_langchains_own_adapter_would_give_it(shop):
    from fastmcp import Client
    from fastmcp.client.transports import StreamableHttpTransport

    with warnings.catch_warnings(action="ignore"):
        from langchain.mcp import MCPAdapter

    entry, asked = shop.entry(), {**call("tag", id="1", order="A1"), "type": "tool_call"}
    async with MCPAdapter(Client(StreamableHttpTransport(entry["url"], entry["headers"]))) as adapter:
        theirs, ours = named(await adapter.list_tools(), "tag"), named(shop.tools(tag=READ), "tag")
        replies = [await tool.ainvoke(asked) for tool in (theirs, ours)]

    assert convert_to_openai_tool(ours) == convert_to_openai_tool(theirs)
    assert len({(reply.text, reply.content[0]["type"], *reply.artifact) for reply in replies}) == 1


def test_each_kind_of_content_reaches_a_model_and_a_link_stays_text():
    content = [
        {"type": "image", "data": "AA==", "mimeType": "image/png"},
        {"type": "audio", "data": "AA==", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "a:b", "blob": "AA==", "mimeType": "application/pdf"}},
        {"type": "resource", "resource": {"uri": "a:b", "text": "Hello"}},
        {"type": "resource_link", "uri": "https://example.com/a.png", "name": "a", "mimeType": "image/png"},
    ]

    blocks, _ = results.for_model(results.normal({"content": content}))

    assert [block["type"] for block in blocks] == ["image", "audio", "file", "text", "text"]


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_secret_that_a_server_repeats_is_in_no_record_log_or_message(
    make_shop, app_of, monkeypatch, caplog, capfd, tmp_path, transport
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("ACME", secret := "sk-9f/q+Zz81")
    shop = make_shop(transport)
    entry = shop.entry("${ACME}")
    tools = shop.load(
        {"shop": entry | ({"url": entry["url"] + "?key=${ACME}"} if shop.http else {})}, tools={"*": FREE}
    )
    app = app_of(agent(tools, *(call("refund", order=order) for order in ("echo", "error", "invalid", "crash"))))

    run = app.start(HELLO)

    assert [message.text.count("[secret]") > 0 for message in tool_messages(run)] == [True] * 3
    assert "[secret]" in run.effects[-1].error.message
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("test.db*") if path.is_file())
    places = {"log": caplog.text, "output": capfd.readouterr(), "database": stored}
    assert [place for place, text in places.items() if secret[:5] in str(text)] == []


def test_an_approvers_values_have_to_pass_the_servers_schema(shop, app_of, service):
    tools = shop.tools(refund={"editable": ["cents"], "summary": "Refund {order}"})
    app = app_of(agent(tools, call("refund", order="A1", cents=120)))
    [approval] = app.start(HELLO).approvals

    with pytest.raises(CounterfoilError, match="not of type 'integer'"):
        app.approve(approval.id, arguments={"cents": "ninety"})
    app.approve(approval.id, arguments={"cents": 90})

    assert (approval.summary, [it["cents"] for it in service.received("refund")]) == ("Refund A1", [90])
