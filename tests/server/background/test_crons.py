"""Crons. A schedule of six fields ends with its seconds."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from langgraph.config import get_config
from langgraph.types import interrupt
from langgraph_sdk import Auth

from counterfoil import current
from counterfoil.server.background.cron_schedule import next_time
from counterfoil.store import schema
from counterfoil.store.resources import crons
from tests.support.agents import pipeline
from tests.support.effects import make_refund
from tests.support.processes import at, die
from tests.support.server import APPROVE, refusal
from tests.support.service import eventually

EACH_SECOND = "* * * * * *"
# Months away, whenever the tests run.
SELDOM = f"0 9 1 {(datetime.now(UTC).month + 5) % 12 + 1} *"


def ticking(service):
    def tick(state):
        by, config = current().principal, get_config()
        who = [by.id, by.tenant, sorted(by.roles)]
        cron = config["configurable"]["cron_id"]
        service.send("tick", log=state["log"], by=who, cron=cron, run=current().run_id)

    return pipeline(tick)


def fire(server, *ids):
    """Bring their time forward, and wait until it has been dealt with."""
    server.write(lambda tx: [crons.change(tx, id, next_at=tx.now - 1) for id in ids])
    eventually(lambda: not server.write(crons.due))


def accepted(server):
    """How many runs each cron has asked for."""
    legs = server.write(lambda tx: tx.all(schema.legs.select()))
    return Counter(leg.options["metadata"]["cron_id"] for leg in legs if "cron_id" in leg.options["metadata"])


def test_crons_are_made_found_changed_and_deleted(serve, service):
    server = serve(lambda: {"agent": ticking(service), "other": ticking(service)})
    sdk = server.sdk()
    thread = sdk.threads.create()["thread_id"]
    first = sdk.crons.create("agent", schedule=SELDOM, timezone=ZoneInfo("Asia/Kolkata"), metadata={"team": "a"})
    second = sdk.crons.create_for_thread(thread, "other", schedule=SELDOM, input={"log": ["old"]}, enabled=False)
    one, two = first["cron_id"], second["cron_id"]

    def found(**filter):
        return [it["cron_id"] for it in sdk.crons.search(**filter)]

    assert datetime.fromisoformat(first["next_run_date"]).strftime("%d %H:%M %z") == "01 03:30 +0000"
    assert (second["next_run_date"], second["thread_id"], second["payload"]["input"]) == (
        None,
        thread,
        {"log": ["old"]},
    )
    assert found() == found(sort_by="created_at", sort_order="asc")[::-1] == [two, one]
    assert found(assistant_id="agent") == found(metadata={"team": "a"}) == found(enabled=True) == [one]
    assert found(thread_id=thread) == found(assistant_id=second["assistant_id"]) == found(limit=1) == [two]
    assert sdk.crons.search(offset=1, select=["cron_id", "schedule"]) == [{"cron_id": one, "schedule": SELDOM}]
    assert (sdk.crons.count(), sdk.crons.count(thread_id=thread), sdk.crons.count(metadata={"team": "b"})) == (2, 1, 0)

    assert first["payload"]["config"] == {"configurable": {"cron_id": one}}

    changed = sdk.crons.update(one, metadata={"floor": 2}, timezone="UTC")
    assert (changed["metadata"], changed["next_run_date"][11:16]) == ({"team": "a", "floor": 2}, "09:00")
    assert sdk.crons.update(one, end_time=datetime.now(UTC) + timedelta(days=1))["next_run_date"] is None
    assert sdk.crons.update(one, end_time=None)["next_run_date"] == changed["next_run_date"]
    assert sdk.crons.update(two, enabled=True, input={"log": ["new"]})["next_run_date"] == changed["next_run_date"]
    sdk.crons.update(two, config={"configurable": {"cron_id": "another"}})
    fire(server, one, two)
    eventually(lambda: service.count() == 2)
    assert {it["cron"]: it["log"] for it in service.received()} == {one: [], two: ["new"]}
    assert [it["metadata"]["cron_id"] for it in sdk.runs.list(thread)] == [two]
    assert [it["thread_id"] for it in sdk.threads.search()] == [thread]

    sdk.crons.update(one, on_run_completed="keep")
    fire(server, one)
    assert sdk.threads.count() == 2
    sdk.crons.delete(one)
    sdk.threads.delete(thread)
    assert found() == []
    assert refusal(sdk.crons.delete, one)["status"] == refusal(sdk.crons.update, two, enabled=True)["status"] == 404


def test_what_could_never_run_is_refused_at_once(serve_on, sqlite_db, service):
    server = serve_on(sqlite_db, lambda: ticking(service))
    sdk = server.sdk()
    cron = sdk.crons.create("agent", schedule=SELDOM)
    schedules = ["", " ", "daily", "* * * *", "61 * * * *", "*/0 * * * *", "0 0 31 2 *", "* * * * * * * *", "² * * * *"]
    schedules += ["0 0 1 1 * 0 2020", "H * * * *", "@reboot", "@daily;", "? * * * *"]
    wrong = [("schedule", it) for it in (*schedules, "9" * 5000, "0 0 * * 1#9", "\0")]
    wrong += [("timezone", it) for it in ("Mars/Base", "Europe", "../UTC", "/UTC", "a" * 200)]
    wrong += [("end_time", "soon"), ("end_time", "0001-01-01T00:00:00Z"), ("stream_mode", "x"), ("enabled", "perhaps")]

    http = server.http()
    for field, value in (*wrong, ("interrupt_before", ["nowhere"])):
        creating = http.post("/runs/crons", json={"assistant_id": "agent", "schedule": SELDOM, field: value})
        for reply in (creating, http.patch(f"/runs/crons/{cron['cron_id']}", json={field: value})):
            assert (reply.status_code, field in reply.json()["detail"]) == (422, True), (field, value)
    assert refusal(sdk.crons.create, "nobody", schedule=SELDOM)["status"] == 404
    assert refusal(sdk.crons.create_for_thread, "nowhere", "agent", schedule=SELDOM)["status"] == 404
    assert [it["updated_at"] for it in sdk.crons.search()] == [cron["updated_at"]]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("0 9 * * * 0", ["2027-01-01 09:00:00", "2027-01-02 09:00:00"]),
        ("0 9 * * * */30", ["2027-01-01 09:00:00", "2027-01-01 09:00:30"]),
        ("@daily", ["2027-01-02 00:00:00", "2027-01-03 00:00:00"]),
        ("0 9 ? * MON", ["2027-01-04 09:00:00", "2027-01-11 09:00:00"]),
        ("0 9 * * SAT-SUN", ["2027-01-02 09:00:00", "2027-01-03 09:00:00"]),
        ("0 9 */5 * 0", ["2027-01-01 09:00:00", "2027-01-03 09:00:00"]),
        ("0 9 * * L5", ["2027-01-29 09:00:00", "2027-02-26 09:00:00"]),
        ("0 9 1 1 * 0 2030", ["2030-01-01 09:00:00", None]),
        ("0 9 * * *; 30 17 * * *", ["2027-01-01 09:00:00", "2027-01-01 17:30:00"]),
    ],
)
def test_a_schedule_means_what_it_does_to_croniter(schedule, expected):
    first = next_time(schedule, None, datetime(2027, 1, 1, tzinfo=UTC).timestamp(), None)
    second = next_time(schedule, None, first, None)

    assert [it and f"{datetime.fromtimestamp(it, UTC):%F %T}" for it in (first, second)] == expected


@pytest.mark.parametrize("schedule", ["@hourly", "0 * * * *", "0 * * * * 0"])
def test_an_hourly_cron_goes_on_through_the_hour_that_is_repeated(schedule):
    two_in_summer = datetime.fromisoformat("2027-10-31T02:00+02:00").timestamp()

    assert next_time(schedule, "Europe/Paris", two_in_summer, None) == two_in_summer + 3600


@pytest.mark.parametrize(
    ("day", "expected"),
    [("2027-03-27", ["28 03:00 CEST", "29 02:30 CEST"]), ("2027-10-30", ["31 02:30 CEST", "01 02:30 CET"])],
)
def test_a_daily_cron_fires_once_on_the_days_that_the_clocks_change(day, expected):
    first = next_time("30 2 * * *", "Europe/Paris", datetime.fromisoformat(f"{day}T12:00Z").timestamp(), None)
    second = next_time("30 2 * * *", "Europe/Paris", first, None)

    times = [datetime.fromtimestamp(it, ZoneInfo("Europe/Paris")) for it in (first, second)]
    assert [it.strftime("%d %H:%M %Z") for it in times] == expected


def test_two_servers_fire_each_time_once_until_the_end(serve, service):
    def build():
        auth = Auth()
        auth.authenticate(lambda: "alice")

        @auth.on.threads.create_run
        async def meet(ctx, value):  # Both have seen the same time come due before either can act on it.
            if "cron_id" in value["metadata"] and service.send("due")["number"] == 1:
                service.wait("both")
            elif "cron_id" in value["metadata"]:
                service.signal("both")

        return {"agent": ticking(service), "auth": auth}

    first, second = serve(build), serve(build)
    sdk = first.sdk()
    once = sdk.crons.create("agent", schedule=SELDOM)["cron_id"]
    fire(first, once)
    often = sdk.crons.create("agent", schedule=EACH_SECOND, end_time=datetime.now(UTC) + timedelta(seconds=2))

    eventually(lambda: sdk.crons.search(limit=1)[0]["next_run_date"] is None)
    counts = accepted(second)
    assert counts[once] == 1
    assert counts[often["cron_id"]] in (1, 2)
    eventually(lambda: service.count("tick") == counts.total())


def test_a_time_fires_once_across_restarts_and_missed_times_come_to_one(serve, service):
    server = serve(lambda: ticking(service), env={"COUNTERFOIL_LEASE": "1"}, hooks=[at("run.accepted", die)])
    cron = server.sdk().crons.create("agent", schedule=SELDOM)["cron_id"]

    fire(server, cron)
    assert server.process.exit_code(30) == -9
    server.start()
    eventually(service.count)
    assert accepted(server) == {cron: 1}

    server.kill()
    server.write(lambda tx: crons.change(tx, cron, next_at=tx.now - 5 * 366 * 86400))
    server.start()
    eventually(lambda: not server.write(crons.due))
    assert accepted(server) == {cron: 2}


def test_it_runs_as_its_creator_and_others_can_only_stop_it(serve_on, sqlite_db, service):
    server = serve_on(sqlite_db, lambda: ticking(service))
    key = server.key("alice", "clerk", tenant="shop")
    alice, olga = server.sdk(key), server.sdk(server.key("olga", "operator", "finance", tenant="shop"))
    bob, stranger = server.sdk(server.key("bob", tenant="shop")), server.sdk(server.key("alice", "operator"))
    forged = {"configurable": {"langgraph_auth_user_id": "olga"}}
    cron = alice.crons.create("agent", schedule=SELDOM, input={"log": ["hers"]}, config=forged)["cron_id"]
    thread = alice.threads.create()["thread_id"]

    assert [len(it.crons.search()) for it in (alice, olga, bob, stranger)] == [1, 1, 0, 0]
    for other, status in ((bob, 403), (stranger, 404)):
        assert refusal(other.crons.update, cron, enabled=False)["status"] == status
        assert refusal(other.crons.delete, cron)["status"] == status
        assert refusal(other.crons.create_for_thread, thread, "agent", schedule=SELDOM)["status"] == status
    for change in ({"input": {"log": ["theirs"]}}, {"schedule": EACH_SECOND}, {"context": {"a": 1}, "enabled": False}):
        assert refusal(olga.crons.update, cron, **change)["status"] == 403
    assert olga.crons.update(cron, enabled=False)["next_run_date"] is None
    assert refusal(olga.crons.update, cron, enabled=True)["status"] == 403

    alice.crons.update(cron, enabled=True)
    fire(server, cron)
    [tick] = eventually(service.received)
    assert (tick["log"], tick["by"]) == (["hers"], ["alice", "shop", ["clerk"]])

    server.revoke(key)
    assert [(it["enabled"], it["next_run_date"]) for it in olga.crons.search()] == [(False, None)]
    fire(server, cron)  # As if it had been made while its key was being revoked.
    assert accepted(server) == {cron: 1}

    server.sdk(server.key("alice", tenant="shop")).crons.update(cron, enabled=True)
    fire(server, cron)
    eventually(lambda: service.count() == 2)
    assert service.received()[1]["by"] == ["alice", "shop", []]


def test_a_handler_that_only_stamps_a_search_confines_it(serve_on, sqlite_db, service):
    def build():
        auth = Auth()
        auth.authenticate(lambda authorization: authorization)

        @auth.on.crons
        async def stamp(ctx, value):
            value["metadata"]["owner"] = ctx.user.identity

        return {"agent": ticking(service), "auth": auth}

    server = serve_on(sqlite_db, build)
    alice, bob = server.sdk(authorization="alice"), server.sdk(authorization="bob")
    alice.crons.create("agent", schedule=SELDOM)

    assert (alice.crons.count(), bob.crons.count(), bob.crons.search(metadata={"owner": "alice"})) == (1, 0, [])


def test_a_cron_passes_no_gate_and_releases_no_pause(serve_on, sqlite_db, service):
    def build():
        refund = make_refund(service, key=None, approve=True)
        pay, send = ("pay", lambda _: refund("A", 5)), ("send", lambda _: service.send("past") and None)
        return {
            "gated": pipeline(pay),
            "asking": pipeline(("ask", lambda _: interrupt("Sure?") and None), send),
            "halting": pipeline(send, interrupt_before=["send"]),
        }

    server = serve_on(sqlite_db, build)
    sdk, http, threads, made = server.sdk(), server.http(), {}, []
    for graph in ("gated", "asking", "halting"):
        thread = threads[graph] = sdk.threads.create()["thread_id"]
        shown = sdk.runs.wait(thread, graph, input={"log": []}).get("__interrupt__", [])
        resume = {it["id"]: APPROVE for it in shown} or True
        for extra in ({}, {"input": None}, {"command": {"resume": resume}}):
            body = {"assistant_id": graph, "schedule": SELDOM, **extra}
            made.append(http.post(f"/threads/{thread}/runs/crons", json=body).raise_for_status().json()["cron_id"])
    before = [sdk.threads.get_state(thread) for thread in threads.values()]
    alone = sdk.crons.create("gated", schedule=SELDOM)["cron_id"]

    fire(server, *made, alone)

    eventually(lambda: sdk.threads.count(status="interrupted") == 4)
    assert [sdk.threads.get_state(thread) for thread in threads.values()] == before
    assert (accepted(server), service.count()) == ({alone: 1}, 0)
    eventually(lambda: server.log.count("was passed over") == len(made))
