"""Work that began after the backup and comes again after the restore, counted at the service."""

import time
import uuid
from decimal import Decimal

import pytest

from counterfoil import App, Applied, Declined, Forbidden, NeverApplied, NotSeen, NotSent, current, effect
from counterfoil.core.action import idempotency_key
from counterfoil.core.values import digest
from counterfoil.store import schema
from counterfoil.store.resources import crons
from tests.keeping.whole import APPROVAL, back_up, findings, restore
from tests.store.desk import applied, by_hand, desk, order
from tests.support.agents import ALICE, FINANCE, OPERATOR, pipeline, statuses
from tests.support.effects import finder
from tests.support.service import eventually


@pytest.fixture
def go_back(db, blank, tmp_path):
    """Takes a backup, does `meanwhile` with the graph, and gives an app on a database restored from that backup."""
    apps = []

    def go_back(graph, meanwhile=lambda app: None, source=db):
        with App(graph, source) as app:
            app.runs()
            file, new = back_up(source, tmp_path / f"{time.monotonic_ns()}.backup"), blank()
            meanwhile(app)
        restore(file, new)
        apps.append((App(graph, new), new))
        return apps[-1]

    yield go_back
    for app, new in apps:
        app.close()
        assert findings(new) == {}


def pay_a1(app):
    return app.start(order())


class TestWithALookup:
    def test_what_was_paid_is_found_and_what_was_not_is_sent(self, service, go_back):
        app, _ = go_back(desk(service, lookup=True), pay_a1)

        again, new = pay_a1(app), app.start(order("B2"))

        assert (again.status, again.effects[0].result, new.status) == ("succeeded", {"number": 1}, "succeeded")
        assert service.received() == [{"order": "A1"}, {"order": "B2"}]

    def test_only_what_was_not_paid_needs_its_approval(self, service, go_back):
        graph = desk(service, lookup=True, **APPROVAL)
        app, _ = go_back(graph, lambda app: app.approve(pay_a1(app).approvals[0].id, by=FINANCE))

        assert pay_a1(app).status == "succeeded"
        [approval] = app.start(order("B2")).approvals
        assert (approval.doubtful, service.count()) == (False, 1)
        assert (app.approve(approval.id, by=FINANCE).status, service.count()) == ("succeeded", 2)

    @pytest.mark.parametrize("was_unfinished", [False, True])
    @pytest.mark.parametrize(("failures", "remembers"), [(2, False), (7, True)])
    def test_a_later_attempt_that_paid_is_found(self, db, service, go_back, was_unfinished, failures, remembers):
        declined = []

        def lookup():
            is_remembered = remembers and current().idempotency_key in declined
            return Declined("No funds") if is_remembered else finder(service, NeverApplied)()

        @effect(key="{order}", lookup=lookup)
        def pay(order: str) -> dict:
            if len(declined) < failures:
                declined.append(current().idempotency_key)
                raise Declined("No funds")
            return service.send("pay", current().idempotency_key)

        graph = pipeline(("act", lambda state: {"log": [pay("A1")]}))
        if was_unfinished:
            with App(graph, db) as app:
                app.start(order(), wait=False)
        app, _ = go_back(graph, lambda app: [app.recover(), *(pay_a1(app) for _ in range(failures + 1))])

        [run] = app.recover() if was_unfinished else [pay_a1(app)]

        assert (run.status, service.count()) == ("succeeded", 1)
        assert run.effects[0].idempotency_key == service.requests()[0]["key"]

    def test_it_is_found_under_the_key_as_the_first_release_spelled_it(self, service, go_back):
        @effect(key="{amount}", name="pay", lookup=finder(service, NeverApplied))
        def pay(amount: Decimal) -> dict:
            return service.send("pay", current().idempotency_key)

        app, new = go_back(pipeline(("act", lambda state: {"log": [pay(Decimal("10.50"))]})))
        service.send("pay", idempotency_key(digest("default", "pay", "10.50"), 1))

        run = pay_a1(app)

        assert (run.status, service.count()) == ("succeeded", 1)
        app.erase(thread=run.thread, by=OPERATOR)
        with by_hand(new) as sql:
            assert "10.5" not in str(sql("SELECT key, literal_key FROM cf_effects").all())

    @pytest.mark.parametrize("later", [NotSeen, lambda: 1 / 0])
    def test_it_is_not_sent_while_a_later_key_has_no_final_answer(self, service, go_back, later):
        first = idempotency_key(digest("default", "pay", "A1"), 0)
        app, _ = go_back(
            desk(service, lookup=lambda: NeverApplied() if current().idempotency_key == first else later())
        )

        assert (statuses(pay_a1(app)), service.count()) == (["unknown"], 0)


class TestWithAWindow:
    def test_it_goes_again_under_the_same_key_after_its_usual_approval(self, service, go_back):
        graph = desk(service, dedupe_window="1h", **APPROVAL)
        app, _ = go_back(graph, lambda app: app.approve(pay_a1(app).approvals[0].id, by=FINANCE))

        [approval] = pay_a1(app).approvals

        assert (approval.doubtful, app.approve(approval.id, by=FINANCE).status) == (False, "succeeded")
        assert (service.count(), applied(service)) == (2, 1)

    def test_an_approval_from_before_it_closed_does_not_settle_the_doubt(self, service, go_back):
        app, new = go_back(desk(service, dedupe_window="1h", **APPROVAL))
        [approval] = pay_a1(app).approvals
        with by_hand(new) as sql:
            sql("UPDATE cf_gaps SET since = since - 3600")

        [asked_anew] = app.approve(approval.id, by=FINANCE).approvals

        assert (asked_anew.doubtful, asked_anew.replaces, service.count()) == (True, approval.id, 0)
        assert (app.approve(asked_anew.id, by=FINANCE).status, service.count()) == ("succeeded", 1)


class TestWithNeither:
    def test_it_is_doubtful_and_not_for_its_requester_to_decide(self, service, go_back):
        app, _ = go_back(desk(service), pay_a1)

        [paid], [unpaid] = (app.start(order(name), by=ALICE).approvals for name in ("A1", "B2"))

        assert (paid.doubtful, "restored from a backup" in paid.why) == (True, True)
        with pytest.raises(Forbidden):
            app.approve(paid.id, by=ALICE)
        assert statuses(app.reject(paid.id, by=OPERATOR)) == ["abandoned"]
        assert app.approve(unpaid.id, by=OPERATOR).status == "succeeded"
        assert service.received() == [{"order": "A1"}, {"order": "B2"}]

    def test_one_that_was_already_done_holds_its_key_and_waits_for_its_result(self, service, go_back, command):
        app, new = go_back(desk(service), pay_a1)
        first, twin = pay_a1(app), pay_a1(app)

        assert "Check the service's records" in command("approvals", "--db", new).exits(0).out
        first, twin = (app.same(run.approvals[0].id, by=OPERATOR) for run in (first, twin))
        command("db", "reconciled", "--db", new).exits(0)

        later = pay_a1(app)
        assert [(run.status, run.approvals) for run in (first, twin, later)] == [("waiting", [])] * 3
        [lost] = app.effects(status="unknown")
        assert "its result was lost" in lost.error.message
        app.resolve(lost.id, Applied({"number": 1}), by=OPERATOR)
        assert [app.run(run.id).output["log"][-1] for run in (first, twin, later)] == [{"number": 1}] * 3
        assert service.count() == 1

    def test_one_answer_is_enough_though_its_text_changes_and_can_cover_the_node(self, service, go_back):
        @effect(key="{to}")
        def mail(to: str, text: str) -> None:
            service.send("mail", to=to)

        def send_all(state):
            for to in ("ann", "bob", "cy"):
                mail(to, f"Your code is {uuid.uuid4()}")

        app, _ = go_back(pipeline(send_all))

        [second] = app.approve(pay_a1(app).approvals[0].id, by=OPERATOR).approvals
        assert (second.arguments["to"], service.count()) == ("bob", 1)
        assert app.approve(second.id, rest_of_node=True, by=OPERATOR).status == "succeeded"
        assert [it["to"] for it in service.received()] == ["ann", "bob", "cy"]

    def test_a_keyless_call_is_doubtful_only_if_its_request_can_be_a_repeat(self, service, go_back):
        app, _ = go_back(desk(service, key=None, lookup=True), lambda app: app.start(order(), request_id="ticket"))

        [approval] = app.start(order(), request_id="ticket").approvals

        assert (approval.doubtful, service.count()) == (True, 1)
        assert app.start(order("B2")).status == "succeeded"

    def test_one_that_did_not_get_through_is_tried_again_unasked(self, service, go_back):
        @effect(key="{order}")
        def pay(order: str) -> None:
            if service.first_time("refuse"):
                raise NotSent("Connection refused")
            service.send("pay")

        app, _ = go_back(pipeline(("act", lambda state: pay("A1"))))

        assert (app.approve(pay_a1(app).approvals[0].id, by=OPERATOR).status, service.count()) == ("succeeded", 1)


def test_the_gap_shows_until_it_is_reconciled_and_outlasts_a_second_restore(db, service, go_back, command):
    graph = desk(service)
    _, first = go_back(graph)
    app, second = go_back(graph, source=first)

    def gap(of):
        return command("status", "--json", "--db", of).json()["gap"]

    assert gap(db) is None
    assert gap(second)["since"] == gap(first)["since"] < gap(first)["until"] < gap(second)["until"]
    assert "counterfoil db reconciled" in command("status", "--db", second).exits(0).out
    [asked] = pay_a1(app).approvals

    assert gap(second) == command("db", "reconciled", "--json", "--db", second).json()["gap"]

    assert "reconciled" not in command("status", "--db", second).out
    assert "no open gap" in command("db", "reconciled", "--db", second).exits(0).out
    assert app.start(order("B2")).status == "succeeded"
    assert ([it.id for it in app.approvals()], service.count()) == ([asked.id], 1)


def test_api_keys_and_their_crons_are_suspended_until_they_are_reinstated(db, blank, service, serve_on, command):
    def build():
        return pipeline(("tick", lambda _: service.send("tick") and None))

    old, new = serve_on(db, build), blank()
    kept, leaked = old.key("olga"), old.key("mallory")
    old.sdk(leaked).crons.create("agent", schedule="0 0 1 1 *", input=order())
    command("db", "backup", "saved", "--db", db).exits(0)
    old.revoke(leaked)
    old.kill()

    assert "Suspended: 2 API keys" in command("db", "restore", "saved", "--db", new).exits(0).out

    server = serve_on(new, build)

    def answers():
        return [server.http(key).get("/v1/me").status_code for key in (kept, leaked)]

    assert answers() == [401, 401]
    server.write(lambda tx: tx.execute(schema.crons.update().values(next_at=tx.now - 1)))
    eventually(lambda: not server.write(crons.due))
    assert server.write(lambda tx: tx.all(schema.runs.select())) == []
    assert command("keys", "list", "--db", new).out.count("suspended") == 2
    command("keys", "reinstate", "--db", new).refuses(2, "--all")
    command("keys", "revoke", leaked.split("_")[1], "--db", new).exits(0)
    assert [it["user"] for it in command("keys", "reinstate", "--all", "--json", "--db", new).json()] == ["olga"]
    assert answers() == [200, 401]
