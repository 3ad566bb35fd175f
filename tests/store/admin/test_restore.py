"""What a restored run may repeat, counted at the service."""

import shutil
import time

import pytest

from counterfoil import App, Applied, Conflict, NeverApplied, NotSeen
from counterfoil.store.admin import restore as restoring
from counterfoil.store.db import engines
from tests.keeping.whole import APPROVAL, ONLY_IN_FULL, back_up, findings, restore
from tests.store.desk import applied, by_hand, content, desk, dying_at, order
from tests.support.agents import FINANCE, OPERATOR, pipeline, statuses
from tests.support.processes import killed
from tests.support.service import eventually


@pytest.fixture
def go_back(db, blank, tmp_path):
    """Takes a backup, lets `meanwhile` happen, and gives a database that is restored from that backup."""

    def go_back(meanwhile, source=db):
        file, new = back_up(source, tmp_path / f"{time.monotonic_ns()}.backup"), blank()
        meanwhile()
        restore(file, new)
        assert findings(new) == {}
        return new

    return go_back


class TestRestoredRuns:
    def test_a_lookup_finds_what_was_sent_from_each_unfinished_state(self, db, service, go_back):
        def failing(state):
            if service.first_time("fail"):
                raise ValueError

        graphs = {
            "gated": desk(service, lookup=True, **APPROVAL),
            "asking": desk(service, lookup=True, asks=True),
            "plain": desk(service, lookup=True),
        }
        graphs["failing"] = pipeline(failing, ("desk", graphs["plain"]))
        with App({"gated": graphs["gated"]}, db) as gated:
            pending, approved = (gated.start(order(name)) for name in ("pending", "approved"))
            gated.approve(approved.approvals[0].id, by=FINANCE, wait=False)
        with App({"asking": graphs["asking"]}, db) as app:
            asking = app.start(order("asking"))
        with App({name: graphs[name] for name in ("plain", "failing")}, db) as app:
            failed = app.start(order("failed"), graph="failing")
            queued = app.start(order("queued"), graph="plain", wait=False)

        def carry_on(on, *, is_first):
            with App({"gated": graphs["gated"]}, on) as app:
                if is_first:
                    app.approve(pending.approvals[0].id, by=FINANCE)
                app.recover()
            with App({"asking": graphs["asking"]}, on) as app:
                app.answer(asking.questions[0].id, "yes")
            with App({name: graphs[name] for name in ("plain", "failing")}, on) as app:
                app.retry(failed.id)
                app.recover()
                ended = [app.run(run.id) for run in (pending, approved, asking, failed, queued)]
                return [(run.status, run.effects[0].result) for run in ended]

        first = []
        new = go_back(lambda: first.extend(carry_on(db, is_first=True)))
        assert [status for status, _ in first] == ["succeeded"] * 5
        assert carry_on(new, is_first=False) == first
        assert service.count() == 5
        with App({"plain": graphs["plain"]}, new) as app:  # A new thread gets a new id.
            assert (app.start(order("new")).status, service.count()) == ("succeeded", 6)
        assert findings(new) == {}

    @pytest.mark.parametrize("key", ["{order}", None])
    def test_what_was_never_sent_still_needs_its_approval(self, db, service, go_back, key):
        graph = desk(service, key=key, lookup=True, **APPROVAL)
        with App(graph, db) as app:
            sent, unsent = app.start(order("sent")), app.start(order("unsent"))
            new = go_back(lambda: app.approve(sent.approvals[0].id, by=FINANCE))
        with App(graph, new) as app:
            assert [statuses(app.run(run.id)) for run in (sent, unsent)] == [["unknown"]] * 2
            with pytest.raises(Conflict, match="void"):  # Or the record would say that it was not done.
                app.reject(sent.approvals[0].id, by=FINANCE)
            app.recover()
            assert app.run(sent.id).status == "succeeded"
            [asked_anew] = app.run(unsent.id).approvals
            assert service.count() == 1
            assert app.approve(asked_anew.id, by=FINANCE).status == "succeeded"
        assert service.received() == [{"order": "sent"}, {"order": "unsent"}]
        assert findings(new) == {}

    def test_without_evidence_it_holds_its_key_and_waits_for_a_person(self, db, service, go_back):
        graph = desk(service, **APPROVAL)
        with App(graph, db) as app:
            run, unreached = app.start(order()), app.start(order("B2"), wait=False)
            new = go_back(lambda: app.approve(run.approvals[0].id, by=FINANCE))
        with App(graph, new) as app:
            rival = app.start(order())
            app.recover()
            waiting = [app.run(it.id) for it in (run, rival, unreached)]
            assert [(it.status, statuses(it), it.approvals) for it in waiting] == [("waiting", ["unknown"], [])] * 3
            assert app.resolve(run.effects[0].id, Applied({"number": 1}), by=OPERATOR).status == "succeeded"
            assert app.run(rival.id).status == "succeeded"
            [approval] = app.resolve(waiting[2].effects[0].id, NeverApplied(), by=OPERATOR).approvals
            assert service.count() == 1
            assert app.approve(approval.id, by=FINANCE).status == "succeeded"
        assert service.count() == 2

    @pytest.mark.parametrize(("window", "status", "requests"), [("1h", "succeeded", 2), (0.2, "waiting", 1)])
    def test_a_dedupe_window_counts_from_the_backup(self, db, service, go_back, window, status, requests):
        graph = desk(service, dedupe_window=window)
        with App(graph, db) as app:
            run = app.start(order(), wait=False)
            new = go_back(lambda: (app.recover(), time.sleep(0.2)))
        with App(graph, new) as app:
            app.recover()
            assert (app.run(run.id).status, service.count(), applied(service)) == (status, requests, 1)

    def test_settle_counts_from_the_restore(self, db, blank, service, tmp_path):
        graph = desk(service, lookup=lambda order: NotSeen(), settle="1h")
        with App(graph, db) as app:
            run = app.start(order(), wait=False)
        with by_hand(f"sqlite:///{back_up(db, tmp_path / 'saved')}") as sql:
            sql("UPDATE cf_backup SET taken_at = taken_at - 7200")
        restore(tmp_path / "saved", new := blank())
        with App(graph, new) as app:
            assert (statuses(app.recover()[0]), service.count()) == (["unknown"], 0)
            with by_hand(new) as sql:
                sql("UPDATE cf_effects SET sent_at = sent_at - 3600")
                sql("UPDATE cf_waits SET due_at = 0")
            eventually(lambda: app.recover() and app.run(run.id).status == "succeeded")
        assert service.count() == 1

    def test_a_failed_run_may_have_been_retried_and_sent_its_unknown_effect_again(self, db, service, go_back):
        graph = desk(service, lookup=lambda order: NotSeen(), settle="1h")
        killed(lambda: App(desk(service), db).start(order()), "effect.started")
        with by_hand(db) as sql:
            sql("UPDATE cf_runs SET status = 'failed'")
            sql("UPDATE cf_effects SET state = 'unknown', sender = NULL, sent_at = sent_at - 7200")
        with App(graph, go_back(lambda: None)) as app:
            assert (statuses(app.retry(app.runs()[0].id)), service.count()) == (["unknown"], 0)

    def test_a_second_restore_remembers_the_first_gap(self, db, blank, service, go_back, tmp_path):
        graph = desk(service, dedupe_window="1h")
        with App(graph, db) as app:
            app.start(order(), wait=False)
        with by_hand(f"sqlite:///{back_up(db, tmp_path / 'saved')}") as sql:
            sql("UPDATE cf_backup SET taken_at = taken_at - 7200")
        restore(tmp_path / "saved", first := blank())
        with App(graph, go_back(lambda: None, first)) as app:
            assert (statuses(app.recover()[0]), service.count()) == (["unknown"], 0)

    def test_of_two_proposals_with_one_key_the_first_answers_for_both(self, db, service, go_back):
        graph = desk(service, lookup=True, **APPROVAL)
        with App(graph, db) as app:
            first, second = app.start(order()), app.start(order())
            new = go_back(lambda: app.approve(second.approvals[0].id, by=FINANCE))
        with App(graph, new) as app:
            app.recover()
            assert [app.run(run.id).status for run in (first, second)] == ["succeeded"] * 2
        assert service.count() == 1

    def test_no_lease_of_the_forgotten_time_comes_round_again(self, db, service, go_back):
        def epoch(of):
            with by_hand(of) as sql:
                return sql("SELECT epoch FROM cf_threads").scalar_one()

        with App(desk(service), db) as app:
            app.start(order(), thread="t")
            new = go_back(lambda: app.start(order(), thread="t"))
        assert epoch(new) > epoch(db)

    def test_the_service_cannot_deny_a_keyless_effect_that_had_no_row(self, db, service, go_back):
        graph = desk(service, key=None, lookup=True, dedupe_window="1h")
        with App(graph, db) as app:
            run = app.start(order(), wait=False)
            new = go_back(app.recover)
        with App(graph, new) as app:
            app.recover()
            [unknown] = app.run(run.id).effects
            assert (unknown.status, service.count()) == ("unknown", 1)
            assert unknown.idempotency_key != service.requests()[0]["key"]
            assert app.resolve(unknown.id, NeverApplied(), by=OPERATOR).status == "succeeded"

    def test_a_send_in_flight_or_cleared_is_unknown_and_no_lease_is_waited_for(self, db, service, go_back):
        for name in ("flying", "cleared"):
            killed(
                lambda name=name: App(desk(service), db, lease=600).start(order(name), thread=name), "effect.started"
            )
        with by_hand(db) as run:
            run("UPDATE cf_runs SET ticket = 'gone'")
            cleared = "thread_id = (SELECT id FROM cf_threads WHERE name = 'cleared')"
            run(f"UPDATE cf_effects SET state = 'not_applied', sender = NULL WHERE {cleared}")
        new = go_back(lambda: None)
        with by_hand(new) as run:
            assert run("SELECT ticket FROM cf_runs").all() == [(None,)] * 2
        with App(desk(service), new) as app:
            assert [(run.status, statuses(run)) for run in app.recover()] == [("waiting", ["unknown"])] * 2
        assert service.count() == 0

    @ONLY_IN_FULL
    def test_a_server_s_held_requests_and_crons(self, db, blank, service, serve_on, command):
        def build():
            return desk(service)

        old, new = serve_on(db, build), blank()
        sdk = old.sdk(key := old.key("olga", "operator"))
        thread = sdk.threads.create()["thread_id"]
        sdk.runs.create(thread, "agent", input=order(), after_seconds=3600)
        sdk.crons.create("agent", schedule="0 0 1 1 *", input=order("yearly"))
        old.kill()
        with by_hand(db) as run:  # Both come due after the backup.
            run("UPDATE cf_legs SET due_at = 1")
            run("UPDATE cf_crons SET next_at = 1")
        command("db", "backup", "saved", "--db", db).exits(0)
        said = command("db", "restore", "saved", "--db", new).exits(0).out
        assert all(words in said for words in ("forgotten", "1 unfinished run", "1 cron", "revoked", "$COUNTERFOIL_DB"))
        command("keys", "reinstate", key.split("_")[1], "--db", new).exits(0)
        server = serve_on(new, build)
        eventually(lambda: server.sdk(key).threads.get(thread)["status"] == "interrupted")
        assert len(server.sdk(key).threads.search()) == 1
        assert server.sdk(key).crons.search()[0]["next_run_date"] > "2020"
        assert service.count() == 0
        command("db", "restore", "--in-place", "--db", new).refuses(5, "is in use")

    def test_in_place(self, request, db, service, command, tmp_path):
        graph = desk(service, lookup=True, asks=True)
        with App(graph, db) as app:
            run = app.start(order())
        if db.startswith("sqlite"):
            snapshot = f"sqlite:///{shutil.copy(engines.parse(db).database, tmp_path / 'snapshot.db')}"
        else:
            postgres = request.getfixturevalue("postgres")
            snapshot = postgres.url(postgres.create(engines.parse(db).database))
        with App(graph, db) as app:
            app.answer(run.questions[0].id, "yes")
        before = content(snapshot)
        killed(lambda: restoring.restore_in_place(engines.parse(snapshot), None, dying_at("committing")))
        assert content(snapshot) == before
        assert command("db", "restore", "--in-place", "--json", "--db", snapshot).json()["unfinished_runs"] == 1
        with App(graph, snapshot) as app:
            assert app.answer(run.questions[0].id, "yes").status == "succeeded"
        assert service.count() == 1
