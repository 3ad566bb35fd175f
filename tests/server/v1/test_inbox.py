"""`GET /v1/inbox`: what it lists for whom, its search, its order and its pages."""

import pytest
from langgraph_sdk import Auth

from counterfoil.store import schema
from counterfoil.store.encryption import cipher
from tests.server.desks import desks, on_both_databases
from tests.support.inbox import POLICY, ask, graphs

shared, desk = desks(graphs)

WAIT = {"wait": True}
# For each kind: its record's route, and the answer that moves it on.
ANSWERS = {
    "approval": ("approvals", "approve", {}),
    "doubtful": ("approvals", "same", {}),
    "question": ("questions", "answer", {"value": True}),
    "effect": ("effects", "resolve", {"outcome": "declined"}),
    "stuck": ("effects", "dismiss", {}),
}


def person(desk, name, *roles):
    return desk.server.http(desk.server.key(name, *roles, tenant=desk.tenant))


def read(http, **query):
    return http.get("/v1/inbox", params=query).raise_for_status().json()


def orders(http, **query):
    return [it["arguments"]["order"] if it["arguments"] else it["question"] for it in read(http, **query)["items"]]


def told_and_true(http, everything):
    """For each item: whether the inbox lists it and calls it hers, and whether its own routes show it and obey her."""
    listed = {it["id"]: it["can_decide"] for it in read(http)["items"]}
    told, true = [], []
    for it in everything:
        records, verb, body = ANSWERS[it["kind"]]
        is_shown = http.get(f"/v1/{records}/{it['id']}").is_success
        is_taken = http.post(f"/v1/{records}/{it['id']}/{verb}", json=body).is_success
        told.append((it["kind"], it["name"], it["id"] in listed, listed.get(it["id"], False)))
        true.append((it["kind"], it["name"], is_shown, is_taken))
    return told, true


def test_it_lists_what_the_single_routes_show_and_calls_hers_what_the_engine_takes(serve, service, tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY)
    server = serve(lambda: graphs(service), manifest={"counterfoil": {"policy": str(tmp_path / "policy.yaml")}})
    people = {
        "alice finance": ["own", "question", "refund"],  # She asks for everything.
        "bob finance": ["refund", "strict"],  # He has signed `pair`.
        "lena finance legal": ["both", "pair", "refund", "strict"],
        "olga operator": ["approved_and_lost", "book", "lost", "own", "plain", "question"],
        "carol": [],
    }
    for tenant, (who, hers) in enumerate(people.items()):
        alice, bob, olga, asked = (
            server.http(server.key(*it.split(), tenant=str(tenant)))
            for it in ("alice finance", "bob finance", "olga operator", who)
        )
        for what in ("refund", "own", "strict", "both", "question", "lost", "stuck", "plain"):
            ask(alice, what, "A1")
        ask(alice, "plain", "a1 ")
        bob.post(f"/v1/approvals/{ask(alice, 'pair', 'A1')['approvals'][0]['id']}/approve").raise_for_status()
        bob.post(f"/v1/approvals/{ask(alice, 'approved_and_lost', 'A1')['approvals'][0]['id']}/approve", json=WAIT)
        everything, counts = read(olga)["items"], read(asked)["waiting"]

        told, true = told_and_true(asked, everything)

        assert (told, {it["kind"] for it in everything}) == (true, set(ANSWERS))
        assert sorted(name or kind for kind, name, _, is_hers in told if is_hers) == hers
        assert counts == {"all": sum(it[2] for it in told), "mine": len(hers)}


def test_a_projects_handlers_narrow_it_as_they_do_the_single_routes(serve_on, sqlite_db, service):
    def build():
        auth = Auth()

        @auth.authenticate
        async def authenticate(authorization):
            tenant, name = authorization.split()
            return {"identity": "alice", "tenant": tenant, "permissions": ["finance", name]}

        @auth.on.threads
        async def narrow(ctx, value):
            if "barred" in ctx.permissions or ("reader" in ctx.permissions and ctx.action == "create_run"):
                return False
            value.setdefault("metadata", {})["team"] = "shop"
            return {"team": "other" if "hidden" in ctx.permissions else "shop"}

        return {**graphs(service), "auth": auth}

    server = serve_on(sqlite_db, build)
    for name, listed, hers in (("free", 3, 3), ("hidden", 1, 1), ("barred", 1, 1), ("reader", 3, 1)):
        free = server.http(authorization=f"{name} free")
        for what in ("refund", "own", "question"):
            ask(free, what, "A1")

        told, true = told_and_true(server.http(authorization=f"{name} {name}"), read(free)["items"])

        assert (told, sum(it[2] for it in told), sum(it[3] for it in told)) == (true, listed, hers), name


@pytest.mark.parametrize("is_encrypted", [False, True], ids=["plain", "encrypted"])
def test_what_a_search_and_each_filter_find(serve, service, monkeypatch, is_encrypted):
    env = {cipher.VARIABLE: cipher.new_key()} if is_encrypted else {}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    server = serve(lambda: graphs(service), env=env)
    alice, zoe = (server.http(server.key(name)) for name in ("alice", "Zoë"))
    olga = server.http(server.key("olga", "operator"))
    run = ask(alice, "refund", "ORD-17")
    ask(zoe, "own", "ORD-18")
    ask(alice, "question", "Müller's 100%")
    ask(alice, "lost", "ORD-20")
    ask(server.http(server.key("olga", "operator", tenant="elsewhere")), "own", "ORD-17")
    question = "Is Müller's 100% a gift?"

    for query, found in (
        ({}, ["ORD-18", question, "ORD-20", "ORD-17"]),
        ({"search": "ord-17"}, ["ORD-17"]),
        ({"search": "1250 CENTS of"}, ["ORD-17"]),
        ({"search": "1250"}, ["ORD-18", "ORD-20", "ORD-17"]),
        ({"search": "lost"}, ["ORD-20"]),
        ({"search": "ZOË"}, ["ORD-18"]),
        ({"search": "müller's"}, [question]),
        ({"search": "%"}, [question]),
        ({"search": run["id"][:8]}, ["ORD-17"]),
        ({"search": "order"}, []),
        ({"kind": "approval"}, ["ORD-18", "ORD-17"]),
        ({"name": "own"}, ["ORD-18"]),
        ({"role": "finance"}, ["ORD-17"]),
        ({"run": run["id"]}, ["ORD-17"]),
        ({"mine": True, "search": "ord-1"}, ["ORD-18"]),
    ):
        assert orders(olga, **query) == found, query
    assert orders(zoe, search="ord-") == ["ORD-18"]
    assert orders(zoe, search="gift") == []
    page = read(olga, search="ord-1", limit=1)
    assert (page["found"], page["waiting"]) == ({"all": 2, "mine": 1}, {"all": 4, "mine": 3})
    assert (page["names"], page["roles"]) == (["lost", "own", "refund"], ["finance"])


@on_both_databases
def test_each_order_and_pages_that_hold_while_items_come_and_go(desk):
    alice, bob = person(desk, "alice"), person(desk, "bob", "finance", "operator")
    ask(alice, "question", "Q")
    ids = [ask(alice, what, order)["approvals"][0]["id"] for what, order in (("refund", "A"), ("urgent", "B"))]
    ask(alice, "refund", "C")
    assert orders(bob) == ["Is Q a gift?", "A", "B", "C"]
    assert orders(bob, order="newest") == ["C", "B", "A", "Is Q a gift?"]
    assert orders(bob, order="expiring") == ["B", "A", "C", "Is Q a gift?"]

    first = read(bob, limit=2)
    bob.post(f"/v1/approvals/{ids[0]}/reject").raise_for_status()  # The very item that the cursor names.
    ask(alice, "refund", "D")

    assert orders(bob, cursor=first["next"]) == ["B", "C", "D"]
    assert read(bob, cursor=first["next"], limit=3)["next"] is None
    for query in ({"cursor": first["next"], "order": "newest"}, {"cursor": "x"}, {"kind": "timer"}, {"limit": 0}):
        assert bob.get("/v1/inbox", params=query).status_code == 422


def test_one_that_is_past_its_time_is_not_hers_though_no_sweep_has_come(desk):
    bob = person(desk, "bob", "finance")
    [approval] = ask(bob, "refund", "A")["approvals"]
    desk.server.write(lambda tx: tx.change(schema.approvals, approval["id"], expires_at=tx.now))

    assert read(bob)["waiting"] == {"all": 1, "mine": 0}
    assert bob.post(f"/v1/approvals/{approval['id']}/approve").json()["code"] == "expired"


@on_both_databases
def test_a_change_anywhere_in_a_long_inbox_is_announced(desk, join):
    key = desk.server.key("bob", "finance", tenant=desk.tenant)
    bob, live = desk.server.http(key), join(desk.server, key)
    [oldest] = ask(bob, "refund", "first")["approvals"]
    ask(bob, "refund", *map(str, range(101)))
    live.ask("watch_inbox")
    live.until("inbox_changed")
    live.pushed.clear()

    bob.post(f"/v1/approvals/{oldest['id']}/reject").raise_for_status()
    live.until("inbox_changed")
    assert read(bob, limit=1)["waiting"] == {"all": 101, "mine": 101}
