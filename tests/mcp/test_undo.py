"""One server's tool as the undo of another. Here `tag` undoes `refund`."""

import json

import pytest

from counterfoil import Policy, current, effect, undo
from counterfoil.mcp import pins, survey
from tests.support.agents import HELLO, OPERATOR, agent, call, pipeline, statuses, tool_messages
from tests.support.shops import FREE, named

KEYED, UNDOES = {**FREE, "key": "{order}"}, {**FREE, "undoes": "refund"}
REFUND = call("refund", order="A1", cents=5)


def sent(service):
    return [request["what"] for request in service.requests()]


def test_a_model_undoes_and_does_again_as_a_file_declares(shop, app_of, service, tmp_path):
    file = tmp_path / "mcp.json"
    file.write_text(json.dumps({"mcpServers": {"shop": shop.entry(tools={"refund": KEYED, "tag": UNDOES})}}))
    run = app_of(agent(shop.load(file), REFUND, call("tag", order="A1"), REFUND)).start(HELLO)

    assert (statuses(run), sent(service)) == (["undone", "committed", "committed"], ["refund", "tag", "refund"])
    assert len({request["key"] for request in service.requests()}) == 3


@pytest.mark.parametrize("transport", ["http", "stdio"])
def test_from_outside_a_hidden_undo_is_sent_only_its_own_arguments(make_shop, app_of, service, transport):
    tools = make_shop(transport).tools(refund=KEYED, tag={"undoes": "shop/refund", "hide": True})
    app = app_of(agent(tools, REFUND))
    run = app.start(HELLO)
    [step] = app.undo_plan(run.id).steps
    waiting = app.undo(run.id)

    assert ("tag" not in [tool.name for tool in tools], step.undo) == (True, "shop/tag")
    assert (waiting.approvals[0].arguments, sent(service)) == ({"order": "A1"}, ["refund"])
    assert app.approve(waiting.approvals[0].id).status == "succeeded"
    assert service.received("tag") == [{"order": "A1"}]


def test_a_nodes_undo_reverses_it(shop, app_of, service):
    refund = named(shop.tools(refund=KEYED, tag=UNDOES), "refund")

    def regret(state):
        refund.invoke({"order": "A1"})
        undo(refund)

    assert app_of(pipeline(regret)).start({"log": []}).status == "succeeded"
    assert sent(service) == ["refund", "tag"]


def test_a_function_can_undo_a_tool_by_its_result(shop, app_of, service):
    tools = shop.tools(refund=KEYED)

    @effect(key="{order}", undoes=named(tools, "refund"))
    def take_back(order: str):
        return service.send("take_back", **current().undoing.result["structuredContent"])

    app = app_of(agent(tools, REFUND))
    app.undo(app.start(HELLO).id)
    assert service.received("take_back") == [{"number": 1}]


def test_the_undo_may_ask_a_question(shop, app_of, service):
    app = app_of(agent(shop.tools(refund=KEYED, quote=UNDOES), REFUND))
    [question] = app.undo(app.start(HELLO).id).questions

    yes = {"responses": {"1": {"action": "accept", "content": {"sure": True}}}}
    assert app.answer(question.id, yes).status == "succeeded"
    assert sent(service) == ["refund", "quote"]


def test_a_rule_for_the_name_that_the_model_sees_holds_from_outside(shop, app_of, service):
    policy = Policy({"effects": {"tag": {"deny": True}}})
    app = app_of(agent(shop.tools(refund=KEYED, tag=UNDOES), REFUND), policy=policy)
    assert (app.undo(app.start(HELLO).id).error.code, sent(service)) == ("denied", ["refund"])


def test_a_partial_undo_is_refused(shop, app_of, service):
    shop.change(tools={"tag": {"inputSchema": {"type": "object", "properties": {"order": {}, "cents": {}}}}})
    run = app_of(agent(shop.tools(refund=KEYED, tag=UNDOES), REFUND, call("tag", order="A1", cents=2))).start(HELLO)
    assert ("'cents' must be" in tool_messages(run)[1].text, sent(service)) == (True, ["refund"])


def test_an_undo_that_has_changed_since_its_pin_goes_to_the_inbox(shop, app_of, service, tmp_path):
    taken = survey.take({"shop": shop.entry()}, None)
    pins.write(lock := tmp_path / "mcp.lock.json", taken.found)
    taken.release()
    shop.change(tools={"tag": {"description": "Something else."}})
    tools = shop.load({"shop": shop.entry(tools={"refund": KEYED, "tag": UNDOES})}, lock=lock)
    app = app_of(agent(tools, REFUND))
    failed = app.undo(app.start(HELLO).id, by=OPERATOR)

    assert (list(tools.problems), "tag" in [tool.name for tool in tools]) == (["shop/tag"], False)
    assert ([wait.kind for wait in failed.waits], sent(service)) == (["stuck_undo"], ["refund"])


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"tag": {"undoes": "refnd"}}, "Did you mean 'shop/refund'"),
        ({"tag": UNDOES}, "key=None"),
        ({"refund": {"read": True}, "tag": UNDOES}, "which is a read"),
        ({"refund": KEYED, "tag": {**UNDOES, "key": "x{order}"}}, "Leave out its `key`"),
        ({"refund": {"key": "{cents}"}, "tag": UNDOES}, "names 'cents'"),
        ({"tag": {"undoes": "tag"}}, "not among the tools"),
    ],
)
def test_a_pair_that_cannot_work_is_named_and_its_undo_withheld(shop, settings, said):
    tools = shop.tools(**settings)
    assert (said in tools.problems["shop/tag"], "tag" in [tool.name for tool in tools]) == (True, False)


def test_an_undo_that_needs_what_its_original_lacks_is_refused(shop):
    schema = {"type": "object", "properties": {"order": {}, "reference": {}}, "required": ["order", "reference"]}
    shop.change(tools={"tag": {"inputSchema": schema}})
    assert "'reference' is not one of" in shop.tools(refund=KEYED, tag=UNDOES).problems["shop/tag"]
