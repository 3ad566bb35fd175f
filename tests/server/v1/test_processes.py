"""Signals, completions, edits, undos and waits, over HTTP and the WebSocket."""

import socket
from urllib.parse import quote

import pytest
from fastapi import FastAPI
from langgraph_sdk import Auth
from prometheus_client.parser import text_string_to_metric_families

from counterfoil.core import limits
from tests.server.desks import desks, on_both_databases, race
from tests.support.agency import agency, sent
from tests.support.service import eventually

shared, desk = desks(lambda service: {"order": agency(service)})

PASSPORT = {"number": "X1"}


class Caller:
    def __init__(self, http):
        self.http = http

    def get(self, path, **query):
        return self.http.get(f"/v1/{path}", params=query).raise_for_status().json()

    def post(self, path, key=None, **body):
        """The reply's JSON, whether it is a success or a problem."""
        reply = self.http.post(f"/v1/{path}", json=body, headers={"Idempotency-Key": key} if key else {})
        return None if reply.status_code == 204 else reply.json()

    def start(self, *steps, thread=None, **asked):
        return self.post("runs", input={"steps": steps, **asked}, thread=thread, wait=True)

    def signal(self, thread, value=PASSPORT, name="passport", key=None):
        return self.post(f"threads/{quote(thread, '')}/signals/{quote(name, '')}", key, value=value, wait=True)

    def again(self, run):
        return self.get(f"runs/{run['id']}")


@pytest.fixture
def people(desk):
    """Makes callers of the test's tenant."""
    return lambda name, *roles, tenant=desk.tenant: Caller(
        desk.server.http(desk.server.key(name, *roles, tenant=tenant))
    )


def refusal(problem):
    return problem["status"], problem["code"]


def test_a_trip_from_start_to_sleep(people, service):
    alice, bank = people("alice"), people("bank", "service")
    run = alice.start("book", "passport", "charge", "sleep", thread="a/signals/b ?#", signal="id/scan")
    [wait] = run["waits"]
    assert (wait["kind"], wait["name"], wait["thread"], wait["run_id"]) == (
        "signal",
        "id/scan",
        run["thread"],
        run["id"],
    )

    assert bank.signal(run["thread"], name="id/scan") is None
    [approval] = alice.again(run)["approvals"]
    assert (approval["summary"], approval["editable"]) == ("Charge 12000 for T1", ["cents", "note"])

    def approve(**arguments):
        return alice.post(f"approvals/{approval['id']}/approve", arguments=arguments, wait=True)

    assert refusal(approve(trip="T2")) == (422, "not_editable")
    assert refusal(approve(cents="many")) == (422, "edit_refused")
    assert refusal(alice.post(f"approvals/{approval['id']}/reject", arguments={"cents": 1})) == (422, "invalid_input")
    charge = approve(cents=9000)["effects"][1]
    assert (charge["status"], charge["reference"]) == ("accepted", "ref-T1")
    assert (charge["asked"]["cents"], charge["arguments"]["cents"]) == (12000, 9000)

    paid = {"reference": "ref-T1", "outcome": "applied", "result": 7, "wait": True}
    assert refusal(alice.post("completions", **paid)) == (403, "forbidden")
    assert refusal(bank.post("completions", **paid, message="No")) == (422, "invalid_input")
    assert [bank.post("completions", **paid) for _ in range(2)] == [None, None]
    assert refusal(bank.post("completions", reference="ref-T1", outcome="declined")) == (409, "contradicted")
    [timer] = alice.get("waits")["items"]
    assert (timer["kind"], [timer]) == ("timer", alice.again(run)["waits"])
    assert service.received("charge") == [{"cents": 9000, "note": ""}]


def test_a_signal_under_one_idempotency_key_counts_once(people):
    alice, bank = people("alice"), people("bank", "service")
    run = alice.start("passport", "passport", thread="t")

    assert race(*[lambda: bank.signal("t", key="delivery-1")] * 4) == [None] * 4
    assert refusal(bank.signal("t", {"number": "X2"}, key="delivery-1")) == (409, "request_mismatch")
    assert eventually(lambda: alice.again(run)["status"] == "waiting")

    assert bank.signal("t", {"number": "X2"}, key="delivery-2") is None
    assert alice.again(run)["output"] == ["X1", "X2"]
    assert bank.signal("t", key="delivery-1") is None
    assert refusal(bank.signal("t", key="delivery-3")) == (409, "ended")


def test_another_tenants_things_are_as_unknown_as_those_of_nobody(people):
    alice, outsider = people("alice"), people("bank", "service", tenant="elsewhere")
    absent = outsider.signal("theirs")
    run = alice.start("charge", "passport", thread="theirs")
    alice.post(f"approvals/{run['approvals'][0]['id']}/approve", wait=True)

    assert (outsider.signal("theirs"), absent["status"]) == (absent, 404)
    assert outsider.post("completions", reference="ref-T1", outcome="declined", wait=True) is None
    assert refusal(people("carol").signal("theirs")) == (403, "forbidden")
    assert [it["kind"] for it in alice.again(run)["waits"]] == ["accepted_effect"]
    assert "signal.received" not in [it["kind"] for it in alice.get("events", thread="theirs")["items"]]


def test_a_large_signal_is_refused_and_a_huge_one_is_not_even_read(people, desk):
    alice = people("alice")
    run = alice.start("passport", thread="t")
    assert refusal(alice.signal("t", "x" * limits.SIGNAL_BYTES)) == (413, "too_large")

    with socket.create_connection(("127.0.0.1", desk.server.port), timeout=30) as connection:
        head = f"Host: localhost\r\nX-Api-Key: {desk.key}\r\nContent-Length: {limits.BODY_BYTES // 2}"
        connection.sendall(f"POST /v1/threads/t/signals/passport HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")

    assert alice.signal("t", {"number": "é" * (limits.SIGNAL_BYTES // 2 - 20)}) is None
    assert alice.again(run)["status"] == "succeeded"


@on_both_databases
def test_waits_are_paged_filtered_and_counted(people):
    alice, carol, olga = people("alice"), people("carol"), people("olga", "operator")
    runs = [alice.start(step, trip=step) for step in ("sleep", "passport", "sleep", "charge")] + [carol.start("sleep")]
    alice.post(f"approvals/{runs[3]['approvals'][0]['id']}/approve", wait=True)

    def listed(caller, **query):
        page = caller.get("waits", limit=2, **query)
        rest = listed(caller, **query | {"cursor": page["next"]}) if page["next"] else []
        return [it["run_id"] for it in page["items"]] + rest

    ids = [run["id"] for run in runs]
    assert (listed(olga), listed(alice), listed(carol)) == (ids[::-1], ids[3::-1], ids[4:])
    assert listed(alice, kind="timer") == [ids[2], ids[0]]
    assert (listed(alice, thread=runs[1]["thread"]), listed(carol, thread=runs[1]["thread"])) == ([ids[1]], [])
    wanted = {"timers_waiting": 3, "signals_awaited": 1, "effects_accepted": 1, "undos_stuck": 0, "timers_overdue": 0}
    assert figures(olga).items() >= wanted.items()


def figures(operator):
    families = text_string_to_metric_families(operator.http.get("/metrics").text)
    return {it.name.removeprefix("counterfoil_"): it.value for family in families for it in family.samples}


def test_an_undo_does_what_its_plan_showed(people, service):
    alice = people("alice")
    run = alice.start("book", "mail", "fail")
    booking, mail = run["effects"]

    plan = alice.get(f"runs/{run['id']}/undo")
    assert [(it["effect"]["id"], it["undo"], it["arguments"]) for it in plan["steps"]] == [
        (booking["id"], "unbook", {"trip": "T1"})
    ]
    assert ([it["id"] for it in plan["without_undo"]], plan["obstacle"]) == ([mail["id"]], None)
    assert alice.get(f"effects/{mail['id']}/undo")["obstacle"]["code"] == "nothing_to_undo"
    assert refusal(alice.post(f"effects/{run['id']}/undo")) == (404, "not_found")
    assert refusal(alice.post(f"runs/{run['id']}/undo", plan="stale")) == (409, "plan_changed")
    assert sent(service) == ["book", "mail"]

    done = alice.post(f"runs/{run['id']}/undo", plan=plan["id"], reason="Asked for", wait=True)
    assert (done["status"], done["undoes"], sent(service)) == ("succeeded", [booking["id"]], ["book", "mail", "unbook"])
    assert alice.get(f"effects/{booking['id']}")["undone_by"] == done["effects"][0]["id"]


def test_cancelling_undoes_only_when_it_is_asked_to(people, service):
    alice = people("alice")
    kept, undone = alice.start("book", "sleep", trip="T1"), alice.start("book", "sleep", trip="T2")

    assert alice.http.post(f"/v1/runs/{kept['id']}/cancel").json()["status"] == "cancelled"
    alice.post(f"runs/{undone['id']}/cancel", undo=True, wait=True)

    assert [alice.again(it)["effects"][0]["status"] for it in (kept, undone)] == ["committed", "undone"]
    assert (sent(service), alice.get("waits")["items"]) == (["book", "book", "unbook"], [])


def test_a_stuck_undo_is_in_the_inbox_until_an_operator_dismisses_it(people, desk, join):
    alice, olga, live = people("alice"), people("olga", "operator"), join(desk.server, desk.key)

    def hears():
        live.until("inbox_changed")
        live.pushed.clear()

    live.ask("watch_inbox")
    hears()
    run = alice.start("book", "undo", trip="stuck")
    hears()
    [stuck] = olga.get("waits", kind="stuck_undo")["items"]
    assert (run["status"], run["waits"], stuck["id"]) == ("succeeded", [stuck], run["effects"][0]["id"])
    assert figures(olga)["undos_stuck"] == 1

    assert refusal(alice.post(f"effects/{stuck['id']}/dismiss")) == (403, "forbidden")
    assert refusal(live.ask("dismiss", id=stuck["id"])) == (403, "forbidden")
    assert olga.post(f"effects/{stuck['id']}/dismiss", reason="They fly after all.") is None
    hears()
    assert (olga.get("waits")["items"], alice.again(run)["waits"]) == ([], [])


def test_a_trip_over_the_websocket(people, desk, join, service):
    live, bank = join(desk.server, desk.key), join(desk.server, desk.server.key("bank", "service", tenant=desk.tenant))
    run = live.ask("start", input={"steps": ["book", "passport", "charge", "sleep"]}, thread="t")
    live.ask("subscribe", thread="t")
    assert live.until("wait", change="awaited", kind="signal", name="passport")["until"]

    bank.ask("signal", thread="t", name="passport", value=5)
    assert "passport" in live.until("wait", change="refused")["name"]
    assert bank.ask("signal", thread="t", name="passport", value=PASSPORT) is None
    live.ask("approve", id=live.until("approval", change="requested")["approval"]["id"], arguments={"cents": 9000})
    assert live.until("approval", change="edited")["approval"]["asked"]["cents"] == 12000
    reference = live.until("effect", change="accepted")["reference"]
    assert bank.ask("complete", reference=reference, outcome="applied", result=7) is None
    assert live.until("effect", change="committed", name="charge")["by"] == "bank"
    live.until("wait", change="started", kind="timer")
    live.ask("cancel", id=run["run_id"], undo=True)

    assert live.until("effect", change="undone", name="book")["undone_by"]
    assert sent(service) == ["book", "charge", "unbook"]
    assert live.until("wait", change="received")["by"] == "bank"


def test_a_service_can_send_no_other_message(people, desk, join):
    run = people("bank").start("book", "charge", thread="t")  # Under the service's own name.
    bank = join(desk.server, desk.server.key("bank", "service", tenant=desk.tenant))
    of_run, of_effect, of_approval = ({"id": it["id"]} for it in (run, run["effects"][0], run["approvals"][0]))
    messages = {
        "subscribe": {"thread": "t"},
        "watch_inbox": {},
        "start": {"input": {"steps": []}},
        **dict.fromkeys(("approve", "reject", "same", "answer"), of_approval),
        "resolve": {**of_effect, "outcome": "declined"},
        **dict.fromkeys(("cancel", "undo_run"), of_run),
        **dict.fromkeys(("undo_effect", "dismiss"), of_effect),
    }
    offered = desk.server.http().get("/asyncapi.json").json()["operations"].keys()

    assert offered - messages.keys() == {"hello", "unsubscribe", "signal", "complete", "push"}
    told = {action: bank.ask(action, **payload).get("detail", "") for action, payload in messages.items()}
    assert [action for action, detail in told.items() if "can only send signals" not in detail] == []
    assert bank.pushed == []


def test_a_projects_auth_rules_users_and_can_narrow_a_service(serve_on, sqlite_db, service, join):
    def build():
        auth, app = Auth(), FastAPI()
        app.get("/report")(lambda: "All bookings")
        app.post("/v1/completions")(lambda: "A model's reply")

        @auth.authenticate
        async def authenticate(authorization, path, path_params):
            name = authorization.removeprefix("Bearer ")
            assert name != "scanner" or path_params.get("name") == "passport" or path == "/api/v1/ws"
            return {"identity": name, "permissions": ["service"] if name in ("bank", "scanner") else []}

        @auth.on
        async def own(ctx, value):
            if ctx.action == "create_run" and value.get("assistant_id") is None and service.first_time("ask"):
                return False
            value.setdefault("metadata", {})["owner"] = ctx.user.identity
            return {"owner": ctx.user.identity}

        return {"order": agency(service), "auth": auth, "app": app}

    server = serve_on(sqlite_db, build, manifest={"http": {"mount_prefix": "/api"}})
    alice, bank, scanner = (Caller(server.http(authorization=f"Bearer {it}")) for it in ("alice", "bank", "scanner"))
    for caller in (alice, bank, scanner):
        caller.http.base_url = f"{server.url}/api"
    run = alice.start("passport", "passport", "passport", "passport", thread="t")

    assert refusal(alice.signal("t", {"number": "no"})) == (403, "forbidden")
    assert [it.signal("t", {"number": str(n)}) for n, it in enumerate((alice, bank, scanner))] == [None] * 3
    assert refusal(scanner.signal("t", name="visa")) == (401, "unauthenticated")
    live = join(server, "scanner", prefix="/api")
    assert live.ask("signal", thread="t", name="passport", value=PASSPORT) is None
    assert refusal(live.ask("signal", thread="t", name="visa")) == (401, "unauthenticated")
    assert eventually(lambda: alice.again(run)["output"]) == ["0", "1", "2", "X1"]
    for route in (("GET", "/report"), ("POST", "/v1/completions")):
        assert [it.http.request(*route).status_code for it in (alice, bank)] == [200, 403]
