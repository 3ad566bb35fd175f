"""Forks, retries and undos: how they are linked, what each sent and spent, and that each request acts once."""

from functools import partial

import pytest

from counterfoil import Conflict, InvalidInput
from tests.server.desks import desks, on_both_databases, race
from tests.support import journeys
from tests.support.journeys import fork, read, start
from tests.support.trips import sent

shared, desk = desks(journeys.graphs)


@pytest.fixture
def http(desk):
    return desk.server.http(desk.key)


def codes(replies):
    return sorted(it.json()["code"] if it.is_error else "ok" for it in replies)


@on_both_databases
def test_a_fork_is_linked_to_its_step_and_tells_its_own_effects_and_spend_from_its_parents(http, service):
    first = start(http, "journey", "Rome", thread="t")
    second = start(http, "journey", "Oslo", thread="t")

    forked = fork(http, first, "pay").json()
    third = start(http, "journey", "Lima", thread="t")

    before_pay = read(http, first, "/steps")["steps"][2]
    assert forked["parent"] == {"run_id": first["id"], "kind": "fork", "checkpoint": before_pay["checkpoint"]}
    family = read(http, forked, "/family")
    assert [(it["id"], it["follows"], it["step"], it["is_current"]) for it in family["runs"]] == [
        (first["id"], None, None, True),
        (second["id"], first["id"], None, False),
        (forked["id"], first["id"], before_pay["number"], True),
        (third["id"], forked["id"], None, True),
    ]
    assert [(it["name"], it["run_id"]) for it in forked["effects"]] == [("charge", first["id"])]
    assert [it["name"] for it in family["inherited"]] == ["book"]
    assert sent(service) == ["book", "charge"] * 3
    spend = [{it["name"]: (it["own"], it["used"]) for it in read(http, run, "/budget")} for run in (first, forked)]
    assert [[it[name] for name in ("amount", "effects", "steps")] for it in spend] == [
        [("130", "130"), ("2", "2"), ("2", "2")],
        [("0", "130"), ("0", "2"), ("1", "3")],
    ]
    assert [it["tasks"][0]["node"] for it in read(http, forked, "/steps")["steps"]] == ["pay"]
    assert forked["request"] == first["request"] == '{"log":["Rome"]}'


def test_what_the_sdk_does_at_an_earlier_checkpoint_is_a_fork_and_at_the_latest_only_a_turn(desk, http):
    chat = desk.chat("journey")
    chat.run({"log": ["Rome"]})
    after_rome = chat.head
    chat.run({"log": ["Oslo"]}, checkpoint=after_rome)
    chat.run({"log": ["Lima"]}, checkpoint=after_rome)
    chat.edit({"log": ["edited"]}, checkpoint=after_rome)
    chat.run({"log": ["Kyiv"]})

    runs = read(http, http.get("/v1/runs").json()["items"][0], "/family")["runs"]
    assert [it["parent"] and it["parent"]["run_id"] for it in runs] == [None, None, runs[0]["id"], runs[0]["id"]]
    assert [it["is_current"] for it in runs] == [True, False, False, True]
    assert read(http, runs[0], "/steps")["is_finished"]


@on_both_databases
def test_a_fork_that_names_the_last_run_is_made_once(http):
    run = start(http, "journey", "Rome")
    forking = partial(fork, http, run, "pay", last_run=run["id"])

    assert codes(race(forking, forking)) in (["ok", "thread_busy"], ["ok", "thread_moved"])
    assert codes([forking()]) == ["thread_moved"]
    assert len(read(http, run, "/family")["runs"]) == 2


@on_both_databases
def test_a_retry_that_names_its_attempt_is_made_once_though_the_run_fails_again(http, service):
    run = start(http, "stumbling")

    def retry(attempt):
        return http.post(f"/v1/runs/{run['id']}/retry", json={"attempt": attempt, "wait": True})

    assert codes([retry(1), retry(1)]) == ["ok", "stale_attempt"]
    assert (service.count("try"), read(http, run)["attempts"]) == (2, 2)
    assert (retry(2).json()["attempts"], retry(0).status_code) == (3, 422)


@on_both_databases
def test_a_cancellation_undoes_exactly_the_plan_that_was_seen_or_changes_nothing(http, service):
    run = start(http, "hesitant", "Rome")
    early = read(http, run, "/undo")
    http.post(f"/v1/questions/{run['questions'][0]['id']}/answer", json={"value": "yes", "wait": True})

    def cancel(plan, undo=True):
        return http.post(f"/v1/runs/{run['id']}/cancel", json={"undo": undo, "plan": plan["id"], "wait": True})

    assert codes([cancel(early), cancel(early, undo=False)]) == ["invalid_input", "plan_changed"]
    assert (read(http, run)["status"], sent(service)) == ("waiting", ["book", "book"])
    cancelling = partial(cancel, read(http, run, "/undo"))
    assert codes(race(cancelling, cancelling)) == ["ended", "ok"]
    assert sent(service) == ["book", "book", "unbook", "unbook"]
    cancelled, undoing = read(http, run, "/family")["runs"]
    assert (cancelled["status"], undoing["parent"]["kind"], undoing["follows"]) == ("cancelled", "undo", run["id"])


def test_the_library_has_the_same_guards_and_links(make_app, service):
    app = make_app(journeys.graphs(service))
    failed, waiting = (app.start({"log": ["Rome"]}, graph=graph) for graph in ("stumbling", "hesitant"))

    assert (failed.error.node, app.retry(failed.id, attempt=1).attempts) == ("stumble", 2)
    with pytest.raises(Conflict, match="attempt 2"):
        app.retry(failed.id, attempt=1)
    with pytest.raises(InvalidInput, match="attempts"):
        app.retry(failed.id, attempt="2")
    with pytest.raises(Conflict, match="plan"):
        app.cancel(waiting.id, undo=True, plan="another")
    app.cancel(waiting.id, undo=True, plan=app.undo_plan(waiting.id).id)
    assert app.runs(thread=waiting.thread)[0].parent.run_id == waiting.id
    assert sent(service) == ["try", "book", "try", "unbook"]
