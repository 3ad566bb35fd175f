"""The list of what a person decided, and whose effects the ledger lists."""

import json
from functools import partial

import pytest

from counterfoil import App, Policy
from counterfoil.runtime import views
from counterfoil.store.runs import queries
from tests.server.desks import desks, on_both_databases
from tests.store.marked import opened
from tests.support.agents import ALICE, FINANCE
from tests.support.refunds import POLICY, SECRET, ask, decide, person, refunds

shared, desk = desks(lambda service: {"agent": refunds(service)}, json.dumps(POLICY))


@pytest.fixture
def user(desk):
    return lambda name, *roles: desk.server.http(desk.server.key(name, *roles, tenant=desk.tenant))


def listed(http, path, **query):
    """Every item, two to a page."""
    page = http.get(f"/v1/{path}", params={"limit": 2, **query}).raise_for_status().json()
    return page["items"] + (listed(http, path, **query | {"cursor": page["next"]}) if page["next"] else [])


def orders(items):
    return [it["arguments"]["order"] for it in items]


@on_both_databases
def test_what_she_decided_is_listed_by_her_decisions_with_how_each_ended(user):
    alice, bob, carol, bot = user("alice"), user("bob", "finance"), user("carol", "finance"), user("b", "vouch:finance")
    ids = {order: ask(alice, order) for order in ("Fx", "Fno", "Tx", "Fy", "Fz", "Fbig", "Fcarols", "Fwaits", "Ty")}
    between = listed(alice, "runs")[0]["updated_at"]
    mine = partial(listed, bob, "approvals", decided_by="me")

    for by, order, verb, terms in (
        (bob, "Fy", "reject", {"reason": "No"}),
        (bob, "Ty", "approve", {}),
        (bob, "Fx", "approve", {}),
        (bob, "Tx", "approve", {}),
        (bot, "Fno", "approve", person("Bob", "finance")),
        (bob, "Fbig", "approve", {"arguments": {"cents": 5000}}),  # Which then needs a role that he lacks.
        (bob, "Fz", "approve", {"arguments": {"cents": 90}}),
        (carol, "Fcarols", "approve", {}),
        (carol, "Ty", "approve", {}),
    ):
        decide(by, ids[order], verb, **terms).raise_for_status()

    assert [(it["arguments"]["order"], it["outcome"]["status"]) for it in mine()] == [
        *(("Fz", "done"), ("Fbig", "replaced"), ("Fno", "refused"), ("Tx", "signed")),
        *(("Fx", "done"), ("Ty", "done"), ("Fy", "rejected")),
    ]
    assert orders(mine(search="90 cents of")) == ["Fz"]
    assert orders(mine(search="carol")) == ["Ty"]
    assert orders(mine(status="used")) == ["Fz", "Fno", "Fx", "Ty"]
    assert orders(mine(since=between)) == orders(mine())  # By when she decided, and not when it was asked for.
    assert [listed(it, "approvals", decided_by="me") for it in (alice, bot, user("bob"))] == [[]] * 3


@on_both_databases
def test_the_ledger_lists_what_each_may_open_and_as_they_see_it(user):
    alice, bob = user("alice"), user("bob", "finance")
    for order in ("Fbug", "Fno"):
        decide(bob, ask(alice, order))
    for by, order in ((alice, "free"), (alice, "Lx"), (alice, "Nx"), (bob, "own")):
        ask(by, order)
    everything = listed(user("olga", "operator"), "effects")

    for http, scope, wanted in (
        (bob, "own_and_roles", ["own", "Fno", "Fbug"]),
        (user("carol"), "own_and_roles", []),
        (user("ann", "auditor"), "tenant", orders(everything)),
    ):
        opened = [reply.json() for it in everything if (reply := http.get(f"/v1/effects/{it['id']}")).is_success]
        assert (http.get("/v1/effects").json()["scope"], orders(opened)) == (scope, wanted)
        assert listed(http, "effects") == opened
    assert (SECRET in json.dumps(everything), SECRET in bob.get("/v1/effects").text) == (True, False)
    assert orders(listed(bob, "effects", search="cents of order")) == ["own", "Fno", "Fbug"]
    assert listed(bob, "effects", since="2999-01-01") == listed(bob, "effects", until="2001-01-01") == []
    assert bob.get("/v1/effects?since=2001-01-02&until=2001-01-01").status_code == 422


def test_a_page_takes_no_query_for_each_row(sqlite_db, service):
    def statements(limit):
        def read(tx):
            made = []
            tx.connection.connection.driver_connection.set_trace_callback(made.append)
            options = {"status": None, "thread": None, "limit": limit, "decided_by": "bob"}
            rows = queries.listing(tx, queries.ApprovalDetails, FINANCE, **options)
            assert len(views.approvals_for(tx, rows, FINANCE)) == limit
            return list(made)

        with opened(sqlite_db) as database:
            return database.read(read)

    with App(refunds(service), sqlite_db, policy=Policy(POLICY)) as app:
        for order, cents in [(f"F{n}{end}", cents) for n in "12" for end, cents in (("", 1), ("no", 1), ("x", 5000))]:
            app.approve(app.start(order, by=ALICE).approvals[0].id, arguments={"cents": cents}, by=FINANCE)

    assert 1 < len(statements(3)) == len(statements(6))
