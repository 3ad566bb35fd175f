"""A tool is offered whatever its schema, which is applied as far as it can be."""

import pytest
from fastmcp import Client
from fastmcp.client.transports import StreamableHttpTransport

from counterfoil.mcp.schemas import Schema
from tests.support.agents import HELLO, agent, call, statuses, tool_messages
from tests.support.shops import FREE
from tests.support.versions import needs

LETTERS = r"^\p{L}+$"
ENDLESS, BAIT = "^(a|a)+$", "a" * 200 + "!"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def taking(**properties):
    return {"type": "object", "properties": {"count": {"type": "integer"}, **properties}}


ODD = {
    "letters": taking(a={"pattern": LETTERS}),
    "unclosed": taking(a={"pattern": "(["}),
    "vast": taking(a={"pattern": "a{99999999999999999999}"}),
    "vast_when_nested": taking(a={"pattern": "(((a{999}){999}){999}){999}"}),
    "halves": taking(a={"pattern": r"^(?:[\uD800-\uDBFF][\uDC00-\uDFFF])$"}),
    "unknown_type": taking(a={"type": "lots"}),
    "draft_3": taking(a={"type": "string", "required": True}),
    "draft_4": taking(a={"minimum": 0, "exclusiveMinimum": True}),
    "tuple": taking(a={"items": [{"type": "string"}]}),
    "shorthand": taking(a="string") | {"additionalProperties": False},
    "twisted": taking() | {"$dynamicRef": "#/type"},
    "own_dialect": taking() | {"$schema": "urn:ours"},
    "neither": taking(a={"not": {"pattern": "(["}}),
    "either": taking(a={"oneOf": [{"type": "string"}, {"type": "lots"}]}),
}


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (LETTERS, "Þórður", "R2"),
        (r"^[\p{Script=Greek}\P{L}]{1,255}$", "Ωδή 1", "Ode"),
        (r"^(?<twice>\w)\k<twice>$", "aa", "ab"),
        (r"^[\u{1F600}-\u{1F64F}]\u{20000}?$", "😀", "u"),
        (r"^[^]\cJ$", "\n\n", "ab"),
        (r"^(?!\.)(?!.*\.\.)[a-z.]+(?<!\.|--)$", "a.b", "a..b"),
        (r"^\\u{2}$", r"\uu", "\x02"),
    ],
)
def test_ecmascripts_patterns_are_applied(pattern, good, bad):
    schema = Schema(taking(a={"pattern": pattern}), "schema")

    assert schema.flaw_in({"a": good}) is None
    assert "does not match" in schema.flaw_in({"a": bad})


def test_patterns_of_names_are_applied_too():
    given = {"patternProperties": {LETTERS: {"type": "integer"}}, "additionalProperties": False}
    schema = Schema({"$schema": DRAFT_7, "properties": {"_more": {"$ref": "#"}}, **given}, "schema")

    assert schema.flaw_in({"é": 1, "_more": {"é": 1}}) is None
    assert "not of type 'integer'" in schema.flaw_in({"_more": {"é": "1"}})
    assert "'1' was unexpected" in schema.flaw_in({"1": 1})


@pytest.mark.parametrize("name", ODD)
def test_what_cannot_be_applied_is_passed_over_and_the_rest_is_checked(name):
    schema = Schema(ODD[name], "schema")

    assert schema.flaw_in({"a": "é", "count": 1}) is None
    assert schema.flaw_in({"a": "é", "count": "1"}).startswith("$.count")


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ({"items": {"pattern": ENDLESS}}, [BAIT] * 2000),
        ({"$schema": DRAFT_7, "pattern": ENDLESS}, BAIT),
        ({"propertyNames": {"pattern": ENDLESS}}, {BAIT: 1}),
        ({"patternProperties": {ENDLESS: {}}, "additionalProperties": False}, {BAIT: 1}),
        ({"allOf": [{"patternProperties": {ENDLESS: {}}}], "unevaluatedProperties": False}, {BAIT: 1}),
    ],
)
def test_a_pattern_that_would_never_finish_is_given_up(part, value):
    schema = Schema(taking(a=part), "schema")

    assert schema.flaw_in({"a": value}) is None
    assert schema.flaw_in({"a": value, "count": "1"}).startswith("$.count")


@needs("langchain>=1.4.10")
async def test_every_tool_of_langchains_adapter_is_offered(shop, caplog):
    from langchain.mcp import MCPAdapter

    shop.change(tools={name: {"inputSchema": it} for name, it in ODD.items()})
    entry = shop.entry()
    async with MCPAdapter(Client(StreamableHttpTransport(entry["url"], headers=entry["headers"]))) as adapter:
        theirs = {tool.name for tool in await adapter.list_tools()}

    tools = shop.tools()

    assert ({tool.name for tool in tools}, tools.problems) == (theirs, {})
    assert theirs > set(ODD)
    assert "'shop/unknown_type' has a broken schema, so $.properties.a.type is not checked" in caplog.text


def test_such_a_tool_refuses_bad_arguments_and_takes_good_ones(shop, make_app, service):
    arguments = taking(order={"pattern": LETTERS}, note={"pattern": ENDLESS})
    result = {"type": "object", "propertyNames": {"pattern": LETTERS}}
    shop.change(tools={"refund": {"inputSchema": arguments, "outputSchema": result}})
    calls = call("refund", order="R2"), call("refund", order="Þórður", note=BAIT)

    run = make_app(agent(shop.tools(refund=FREE), *calls)).start(HELLO)

    assert (run.status, statuses(run)) == ("succeeded", ["committed"])
    assert "does not match" in tool_messages(run)[0].text
    assert [it["order"] for it in service.received()] == ["Þórður"]
