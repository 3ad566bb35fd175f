"""Finding a run by its request, error, node, graph or short id, and what a page of runs costs."""

import itertools

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.types import Command
from sqlalchemy import event

from counterfoil import Principal
from counterfoil.runtime import request_text
from counterfoil.store.encryption import cipher
from counterfoil.store.runs import queries, run_lists, runs
from counterfoil.store.runs.queries import RunDetails, RunRows
from tests.store.marked import columns_with, opened, operator
from tests.support import journeys, nested
from tests.support.agents import pipeline
from tests.support.effects import make_refund
from tests.support.journeys import start


@pytest.mark.parametrize(
    ("input", "expected"),
    [
        ({"messages": "Hello"}, "Hello"),
        ({"messages": [HumanMessage("Old"), ("user", "New\n  lamp"), AIMessage("Yes?"), 7]}, "New lamp"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Look"}]}]}, "Look"),
        ({"messages": ["x" * 500]}, "x" * 199 + "…"),
        ({"messages": ["half \ud83c"]}, "half ?"),
        ([{"role": "user", "content": "Hello"}, AIMessage("Yes?")], "Hello"),
        (["A1", "A2"], '["A1","A2"]'),
        ({"order": "Zoë's", "cents": 5}, '{"order":"Zoë\'s","cents":5}'),
        (Command(goto="pay"), None),
    ],
)
def test_the_line_that_is_kept_of_a_request(input, expected):
    assert request_text.of(input) == expected


@pytest.mark.parametrize("is_encrypted", [False, True], ids=["plain", "encrypted"])
def test_what_a_search_of_runs_finds_and_for_whom(db, serve, monkeypatch, is_encrypted):
    env = {cipher.VARIABLE: cipher.new_key()} if is_encrypted else {}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    server = serve(nested.graphs, env=env)
    alice, carol = (server.http(server.key(name)) for name in ("alice", "carol"))
    olga = server.http(server.key("olga", "operator"))
    made = {"failed": start(alice, "as_node", "fail"), "waiting": start(alice, "sent", "ask", "Zoë")}
    made["asked"] = start(alice, "subagent")
    names = {run["id"]: name for name, run in made.items()}

    def found(http, text):
        return [names[it["id"]] for it in http.get("/v1/runs", params={"search": text}).json()["items"]]

    expected = {
        "CARD WAS refused": ["failed"],
        "billing/card": ["failed"],
        "/charge": ["waiting", "failed"],
        "graph_error": ["asked", "failed"],
        "subagent": ["asked"],
        "where is l7?": ["asked"],
        "ZOË": ["waiting"],
        "Traceback": [],
        "nested.py": [],
    }
    assert {text: found(alice, text) for text in expected} == expected
    assert (found(olga, "/charge"), found(carol, "/charge")) == (["waiting", "failed"], [])

    alice.delete(f"/threads/{made['asked']['thread']}").raise_for_status()
    assert (found(alice, "where is"), found(alice, "No order")) == ([], ["asked"])


def test_an_erased_request_is_stored_nowhere(db, make_app):
    app = make_app(nested.as_node())
    run = app.start({"log": ["fail", "zq7secret"]})
    assert "runs.request" in columns_with(db)

    app.erase(thread=run.thread, by=operator())

    assert (columns_with(db), app.run(run.id, by=operator()).request) == (set(), None)


def test_a_page_of_runs_has_what_each_run_has_in_as_many_queries_as_one(db, make_app, service):
    refund = make_refund(service, approve=lambda order, cents: order == "big")
    refunding = pipeline(("pay", lambda state: refund(*state["log"]) and None))
    app = make_app(journeys.graphs(service) | {"refunding": refunding})
    for log in (["big", 1], ["small", 1], ["small", 1], ["small", 2]):  # It waits, pays, repeats, and meets the key.
        app.start({"log": log}, graph="refunding")
    app.start({"log": ["Rome"]}, graph="hesitant")
    statements = []

    def read(tx):
        rows = queries.listing(tx, RunDetails, operator(), status=None, thread=None, limit=10)
        singly = [RunRows.read(tx, row.id) for row in rows]
        event.listen(tx.connection, "before_cursor_execute", lambda *_: statements.append(1))
        run_lists.with_rows(tx, rows[:1])
        for_one = len(statements)
        return singly, run_lists.with_rows(tx, rows), for_one

    def plain(rows):
        effects = [(it.id, bool(it.is_asked_for)) for it in rows.effects]
        return rows.run, [*rows.approvals], [*rows.questions], [*rows.waits], effects

    with opened(db) as database:
        singly, together, for_one = database.read(read)

    assert [plain(it) for it in together] == [plain(it) for it in singly]
    assert [[asked for _, asked in plain(it)[-1]] for it in together] == [[True], [False], [True], [True], [True]]
    assert len(statements) == 2 * for_one > 0


def test_a_short_id_opens_only_what_its_caller_may_and_an_ambiguous_one_names_nothing_else(
    make_app, serve, service, monkeypatch
):
    def build():
        refund = make_refund(service, approve=True, role="finance")
        return pipeline(("pay", lambda state: refund(state["log"][0], 5) and None))

    app, numbers, made = make_app(build()), itertools.count(), {}
    accept, new_id = runs.accept, runs.new_id

    def accept_alike(*given):
        with monkeypatch.context() as patch:
            patch.setattr(runs, "new_id", lambda: f"abcdef12{next(numbers)}{new_id()[9:]}")
            return accept(*given)

    monkeypatch.setattr(runs, "accept", accept_alike)
    for name, by in {"one": "alice", "two": "alice", "carols": "carol"}.items():
        made[name] = app.start({"log": [name]}, by=Principal(by))
    server = serve(build)
    people = {"alice": (), "carol": (), "dave": (), "bob": ("finance",), "ada": ("auditor",)}
    clients = {name: server.http(server.key(name, *roles)) for name, roles in people.items()}
    effect = made["one"].effects[0].id

    def opens(who, start):
        reply = clients[who].get(f"/v1/ids/{start}").json()
        return reply.get("id") or reply["code"]

    assert [opens(who, "ABCDEF12") for who in ("carol", "dave", "ada")] == [made["carols"].id, "not_found", "not_found"]
    assert [opens(who, effect[:8]) for who in people] == [effect, "not_found", "not_found", effect, effect]
    assert (opens("bob", "abcdef121"), opens("alice", "abc")) == (made["two"].id, "invalid_input")
    refusal = clients["alice"].get("/v1/ids/abcdef12").text
    assert [it in refusal for it in ("ambiguous_id", made["two"].id, made["carols"].id)] == [True, True, False]
