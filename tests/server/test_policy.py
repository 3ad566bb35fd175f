"""A policy under the server: following its file, several approvers, and asking for more budget."""

import hashlib

from langchain.agents import create_agent
from langchain_core.tools import tool

from counterfoil import current
from tests.support.agents import agent, call, model, pipeline
from tests.support.effects import make_refund
from tests.support.server import APPROVE, HELLO, REJECT, refusal


def under(tmp_path, mode):
    (tmp_path / "policy.yaml").write_text(f"policies: {{main: {mode}}}")
    return {"counterfoil": {"policy": str(tmp_path / "policy.yaml")}}


def test_new_runs_follow_the_file_and_a_broken_one_changes_nothing(serve_on, sqlite_db, tmp_path):
    def build():
        return pipeline(("note", lambda _: {"log": [current().policy.n]}))

    server = serve_on(sqlite_db, build, manifest=under(tmp_path, "{n: 1}"))
    sdk, seen = server.sdk(), []
    thread = sdk.threads.create()["thread_id"]
    held = sdk.runs.create(thread, "agent", input={"log": []}, after_seconds=1)
    for mode in ("{n: 1}", "{n: 2}", "{n: 3, budgte: {}}", "{n: [", "{n: 4}"):
        under(tmp_path, mode)
        seen += sdk.runs.wait(None, "agent", input={"log": []})["log"]

    assert (seen, sdk.runs.join(thread, held["run_id"])["log"]) == ([1, 2, 2, 2, 4], [1])
    assert "Did you mean 'budget'" in server.log


def test_two_approvers_through_the_sdk_and_the_text_by_its_hash(serve, service, tmp_path):
    def build():
        return agent([make_refund(service)], call("refund", order="A1", cents=50))

    server = serve(build, manifest=under(tmp_path, "{effects: {refund: {role: finance, approvers: 2}}}"))
    alice, bob, carol = (server.sdk(server.key(name, "finance")) for name in ("alice", "bob", "carol"))
    thread = alice.threads.create()["thread_id"]
    [interrupt] = alice.runs.wait(thread, "agent", input=HELLO)["__interrupt__"]
    yes = {"resume": {interrupt["id"]: APPROVE}}

    [still] = bob.runs.wait(thread, "agent", command=yes)["__interrupt__"]
    assert (still["id"], still["value"]["approval"]["approved_by"]) == (interrupt["id"], ["bob"])
    codes = [refusal(who.runs.wait, thread, "agent", command=yes)["code"] for who in (bob, alice)]
    assert (codes, service.count()) == (["already_approved", "own_request"], 0)
    carol.runs.wait(thread, "agent", command=yes)
    assert service.count() == 1

    operator = server.http(server.key("olga", "operator"))
    hash = operator.get("/v1/effects").json()["items"][0]["policy_hash"]
    assert hashlib.sha256(operator.get(f"/v1/policies/{hash}").json()["text"].encode()).hexdigest() == hash
    others = server.key("alice", "finance"), server.key("olga", "operator", tenant="other")
    assert [server.http(key).get(f"/v1/policies/{hash}").status_code for key in others] == [403, 404]


def test_a_spent_budget_is_an_interrupt_that_only_its_role_can_grant(serve, tmp_path):
    def build():
        def look() -> str:
            """Look."""
            return "Nothing"

        return create_agent(model(*[call("look")] * 9), [look])

    server = serve(build, manifest=under(tmp_path, "{budget: {model_calls: 1, when_spent: ask}}"))
    alice, olga = server.sdk(server.key("alice")), server.sdk(server.key("olga", "operator"))
    thread = alice.threads.create()["thread_id"]
    parts = list(alice.runs.stream(thread, "agent", input=HELLO, stream_mode=["updates", "values"]))
    [interrupt] = alice.threads.get_state(thread)["interrupts"]

    assert {it["id"] for part in parts for it in part.data.get("__interrupt__", ())} == {interrupt["id"]}
    assert interrupt["value"]["action_requests"][0]["args"]["new_limit"] == 2
    assert refusal(alice.runs.wait, thread, "agent", command={"resume": {interrupt["id"]: APPROVE}})["status"] == 403
    assert alice.runs.wait(thread, "agent")["__interrupt__"] == [interrupt]
    [again] = olga.runs.wait(thread, "agent", command={"resume": {interrupt["id"]: APPROVE}})["__interrupt__"]
    ended = list(olga.runs.stream(thread, "agent", command={"resume": {again["id"]: REJECT}}))[-1]
    assert (ended.event, ended.data["error"]) == ("error", "budget_model_calls")


def test_an_edited_message_is_new_input_and_a_replay_is_not(serve_on, sqlite_db, tmp_path):
    server = serve_on(sqlite_db, lambda: agent([]), manifest=under(tmp_path, "{budget: {model_calls: 1}}"))
    sdk = server.sdk()
    thread = sdk.threads.create()["thread_id"]
    first = sdk.runs.wait(thread, "agent", input=HELLO)
    answered, asked = (state["checkpoint"] for state in sdk.threads.get_history(thread, limit=2))
    sdk.runs.wait(thread, "agent", input=HELLO)

    edited, replayed = (
        list(sdk.runs.stream(thread, "agent", input=input, checkpoint=checkpoint))[-1].data
        for input, checkpoint in ((HELLO, answered), (None, asked))
    )

    assert (edited.get("error"), replayed["error"]) == (None, "budget_model_calls")
    assert len(edited["messages"]) == 2 * len(first["messages"])


def test_a_server_applies_a_tools_rule_and_warns_at_start_up_of_one_that_is_misspelt(
    serve_on, sqlite_db, service, tmp_path
):
    def build():
        return agent([tool("refund_order")(make_refund(service))], call("refund_order", order="A1", cents=50))

    rules = "{effects: {refund_order: {role: finance}, refund_ordre: {deny: true}}}"
    server = serve_on(sqlite_db, build, manifest=under(tmp_path, rules))
    assert (server.log.count("has a rule"), "Did you mean 'refund_order'?" in server.log) == (1, True)

    sdk = server.sdk()
    paused = sdk.runs.wait(sdk.threads.create()["thread_id"], "agent", input=HELLO)
    assert (len(paused["__interrupt__"]), service.count()) == (1, 0)
