"""What must outlive a removed run, so that nothing that comes late is taken as new."""

from contextlib import closing
from functools import partial

import pytest
from langgraph.types import Command

from counterfoil import (
    App,
    Applied,
    Conflict,
    Declined,
    NotFound,
    Policy,
    Principal,
)
from counterfoil.runtime.admin import retention
from counterfoil.runtime.environment import Retention
from counterfoil.store import schema
from counterfoil.store.admin import old_runs
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.encryption import cipher, rotation
from counterfoil.store.runs import threads
from counterfoil.store.streams import outbox, spans
from counterfoil.store.undoing import stuck_undos
from tests.keeping.whole import back_up, findings, restore
from tests.store.admin.shop import DAY, desk
from tests.support.agents import OPERATOR
from tests.support.processes import Process, at, die
from tests.support.trips import sent

LOCAL = Principal("local")


def test_a_key_and_a_request_outlive_their_run(shop, service):
    paid = shop.do("pay Ab1", request_id="first")
    shop.app.reject(shop.do("pay large").approvals[0].id)
    shop.forget()
    assert (shop.has(paid), shop.app.effects(), shop.app.approvals()) == (False, [], [])

    for _ in range(2):  # The runs that met the keys go too.
        again = shop.do("pay Ab1")
        assert (again.output["log"][-1], [it.arguments for it in again.effects]) == ("erased", [{}])
        respelled = shop.do("pay aB1")
        assert [it["id"] for it in respelled.approvals[0].already_sent] == [paid.effects[0].id]
        assert shop.app.same(respelled.approvals[0].id, by=OPERATOR).output["log"][-1] == "erased"
        rejected = shop.do("pay large")
        assert rejected.approvals[0].why == "An earlier request for this was rejected."
        shop.app.cancel(rejected.id)
        with pytest.raises(Conflict, match="removed by retention"):
            shop.do("pay other", request_id="first")
        assert {"removed", "conflict", "duplicate"} <= {it.outcome for it in shop.audit()}
        shop.forget()
    assert (service.count(), shop.sizes()["cf_effects"]) == (1, 2)
    assert shop.do("pay Ab1", by=Principal("ann", tenant="other")).output["log"][-1] == "paid"


def test_no_idempotency_key_is_used_twice(shop, service):
    for _ in range(2):
        for step in ("pay 1 badly", "pay 1 badly", "regret T1", "regret T1"):
            shop.do(step)
        shop.forget()
        assert shop.sizes()["cf_effects"] == 2
    assert (shop.result("unbook T1"), shop.result("pay 1")) == ("undo_mismatch", "paid")
    shop.do("book T1")

    keys = [request["key"] for request in service.requests()]
    assert len(keys) == len(set(keys)) == 14


def test_what_has_been_removed_cannot_be_undone(shop, service):
    booked = shop.do("book T1")
    shop.forget()
    for id in (booked.id, booked.effects[0].id):
        with pytest.raises(NotFound):
            shop.app.undo(id)
    assert (shop.result("unbook T1"), shop.result("book T1"), sent(service)) == ("undo_mismatch", "erased", ["book"])


def test_an_effect_is_still_shared_once_the_run_that_repeated_it_has_gone(shop):
    shared, own = shop.do("book T1"), shop.do("book T2")
    repeat = shop.do("book T1", "other")
    shop.do("say", "other")

    shop.prune(2, keep_checkpoints=1, keep_runs=DAY)

    assert not shop.has(repeat)
    assert [shop.app.undo_plan(it.id).steps[0].needs_operator for it in (shared, own)] == [True, False]


def test_a_model_is_still_told_of_an_undo_until_the_action_is_done_again(shop):
    booked = shop.do("book T1", "chat")
    shop.app.undo(booked.id)
    shop.do("say", "chat")
    shop.prune(2)
    assert (shop.has(booked), shop.result("told", "chat")[-7:]) == (False, "\n- book")

    shop.do("book T1", "chat")
    shop.do("say", "chat")
    shop.prune(2)
    assert (shop.result("told", "chat"), shop.sizes()["cf_calls"]) == (None, 0)


def test_going_back_to_a_keyless_effect_is_still_doubtful(shop, service):
    *_, last = (shop.do("mail ann", "chat") for _ in range(3))
    shop.do("say", "chat")
    shop.prune(2)
    assert (shop.has(last), shop.sizes()["cf_effects"], len(shop.app.effects(thread="chat"))) == (False, 1, 0)

    jumped = shop.app.start(Command(goto="act", update={"log": ["mail ann"]}), thread="chat")
    assert [it["id"] for it in jumped.approvals[0].already_sent] == [last.effects[0].id]
    shop.app.approve(jumped.approvals[0].id, by=OPERATOR)
    shop.do("say", "chat")
    assert service.count() == 4
    shop.forget()
    assert shop.sizes()["cf_effects"] == 0


def test_a_run_stays_while_a_checkpoint_a_copy_or_a_fork_needs_it(shop, service, make_app):
    app = shop.app = make_app(desk(service), policy=Policy({"budget": {"effects": 1}}))
    mailed = shop.do("mail ann", "chat")
    shop.do("say", "chat")
    before = next(it for it in reversed(app.history("chat")) if it.next == ("act",))
    source = shop.thread("chat").id
    shop.store.write(lambda tx: threads.copy(tx, source, LOCAL, "copy", {}))
    shop.store.write(lambda tx: threads.delete(tx, source, LOCAL))
    shop.prune(2, keep_runs=DAY)

    fork = app.fork("copy", before)
    assert (fork.status, service.count(), shop.has(mailed)) == ("waiting", 1, True)
    app.same(fork.approvals[0].id, by=OPERATOR)
    shop.prune(2)
    assert shop.has(mailed)  # The fork alone has a checkpoint, and its budget is their lineage's.
    shop.do("say", "copy")
    shop.prune(2)
    assert not any(map(shop.has, (mailed, fork)))
    shop.forget()
    shop.prune()  # The original's row goes after its copy's.
    assert shop.sizes()["cf_effects"] == 0


def test_what_is_unsettled_stays_with_all_that_came_after_it(shop, service):
    lost, slow = shop.do("pay 1 never", "lost"), shop.do("pay 2 slowly", "slow")
    for run in (lost, slow):
        shop.app.cancel(run.id)
    later = shop.do("say", "lost")
    paid = shop.do("pay 3", "paid")
    failed = shop.do("crash 3", "failed")
    booked = shop.do("book T1", "stuck")
    stuck = partial(stuck_undos.add, original_id=booked.effects[0].id, run_id=booked.id)
    shop.store.write(partial(stuck, why=Declined("No.")))
    for name in ("lost", "slow", "paid", "stuck"):
        shop.do("say", name)
    asking = shop.do("ask why", "asking")
    assert shop.prune(2, keep_checkpoints=1, keep_runs=DAY).removed_runs == 0

    service.send("mend")
    assert shop.app.retry(failed.id).output["log"][-1] == "paid"
    shop.app.resolve(lost.effects[0].id, Applied("paid"), by=OPERATOR)
    shop.app.complete("reference", Applied("paid"), by=OPERATOR)
    shop.app.dismiss(booked.effects[0].id, by=OPERATOR)
    shop.prune()
    assert all(map(shop.has, (lost, later, slow, paid)))  # Their time counts from now.
    shop.prune(2)
    assert [shop.has(it) for it in (lost, later, slow, paid, booked, asking)] == [*[False] * 5, True]


def test_a_run_stays_until_its_webhook_and_its_spans_have_gone_out(shop):
    shop.store.write(partial(outbox.subscribe, urls=["http://127.0.0.1:9/unused"]))
    run = shop.do("pay 1", "chat")
    shop.do("say", "chat")
    assert shop.prune(2).removed_runs == 0
    shop.store.write(partial(outbox.subscribe, urls=[]))
    shop.store.write(spans.note_exporting)
    assert shop.prune().removed_runs == 0
    shop.store.write(partial(spans.note_exported, reached={run.id: shop.thread("chat").event_seq}))
    assert shop.prune().removed_runs == 1


def test_todays_budget_is_not_given_back(shop, make_app, service):
    shop.just_after_midnight()
    shop.app = make_app(desk(service), policy=Policy({"budget": {"tenant_per_day": {"amount": 1}}}))
    shop.do("pay 1")
    shop.clock.advance(3600)
    assert shop.prune(keep_threads=60, keep_runs=60).removed_runs == 1
    assert (shop.do("pay 2").error.code, service.count()) == ("budget_tenant_amount", 1)


def test_a_late_signal_or_callback_is_not_taken_for_a_new_one(shop, service):
    shop.app.start({"log": ["await go"]}, thread="chat")
    shop.app.signal("chat", "go", "first", request_id="s1")
    shop.do("pay 1 slowly", "chat")
    shop.app.complete("reference", Declined("No."), by=OPERATOR)
    shop.do("say", "chat")
    assert shop.prune(2).removed_runs == 2

    waiting = shop.do("await go", "chat")
    shop.app.signal("chat", "go", "first", request_id="s1")
    assert shop.app.run(waiting.id).status == "waiting"
    shop.app.complete("reference", Declined("No."), by=OPERATOR)
    with pytest.raises(Conflict, match="another outcome"):
        shop.app.complete("reference", Applied("paid"), by=OPERATOR)
    second = shop.do("pay 1 slowly")  # The service gives it the same reference.
    with pytest.raises(Conflict, match="Several effects"):
        shop.app.complete("reference", Declined("No."), by=OPERATOR)
    assert [it.status for it in shop.app.run(second.id).effects] == ["accepted"]


def test_a_reader_is_told_of_what_it_has_missed(shop, hooks):
    shop.do("pay 1", "chat")
    old = shop.app.events("chat")
    shop.clock.advance(3 * DAY)
    since = shop.clock.now().timestamp()
    shop.do("pay 2", "chat")
    whole = shop.app.events("chat")
    hooks.append(lambda point: point == "audit.read" and shop.prune())
    assert [it.outcome for it in shop.audit()] == ["committed", "committed", "removed"]

    for cursor in (0, 2, len(old) - 1):
        first, *rest = shop.app.events("chat", after=cursor)
        assert (first.kind, first.seq, rest) == ("events.removed", len(old), whole[len(old) :])
    assert shop.app.events("chat", after=len(old)) == whole[len(old) :]
    assert [it.outcome for it in shop.audit()] == ["removed", "committed"]
    assert [it.outcome for it in shop.audit(since)] == ["committed"]

    chat = shop.thread("chat").id
    hole = schema.events.delete().filter_by(thread_id=chat, seq=len(old))
    [row] = shop.store.write(lambda tx: tx.all(hole.returning(schema.events)))
    assert "should have the events 1 to" in findings(shop.store.url.render_as_string(False))["events"]
    shop.store.write(lambda tx: tx.append(schema.events, [row._asdict()]))


def test_a_follower_of_a_thread_that_has_gone_is_not_given_another(shop):
    shop.do("ask why")
    shop.do("say", "chat")
    chat = shop.thread("chat").id
    shop.prune(6)
    shop.prune(2)
    assert shop.thread(shop.do("say").thread).id != chat
    shop.prune(2)
    with pytest.raises(NotFound, match="no longer on record"):
        shop.store.write(lambda tx: tx.lock(chat))


def test_a_key_is_still_used_after_an_erasure_a_rotation_and_a_restore(shop, service, blank, tmp_path, monkeypatch, db):
    shop.do("pay 1", "erased", request_id="r1")
    shop.app.erase(thread="erased", by=OPERATOR)
    shop.do("pay 2", request_id="r2")
    shop.forget()
    shop.app.erase(tenant="default", by=OPERATOR)
    monkeypatch.setenv(cipher.VARIABLE, cipher.new_key())
    with closing(Database(engines.parse(db), 10)) as keyed:
        rotation.rotate(keyed)
    restore(back_up(db, tmp_path / "backup"), new := blank())

    with App(desk(service), new) as app:
        for number in "12":
            assert app.start({"log": [f"pay {number}"]}).output["log"][-1] == "erased"
            with pytest.raises(Conflict, match="already made a run"):
                app.start({"log": ["say"]}, request_id=f"r{number}")
    assert (service.count(), findings(new)) == (2, {})


def test_a_kill_after_any_batch_leaves_every_key_used(shop, db, service):
    for number in range(4):
        shop.do(f"pay {number}", "chat")
    shop.do("say", "chat")
    shop.prune(keep_checkpoints=1)

    def work():
        old_runs._RUNS = 1
        retention.apply_to_all(Database(engines.parse(db), 10), Retention(keep_runs=0.001), dry_run=False)

    for left in (4, 3):
        assert Process(work, lambda point: point == "prune.committed" and die()).outcome() == (False, None)
        assert (len(shop.app.runs(thread="chat")), findings(db)) == (left, {})
    assert [shop.result(f"pay {number}", "chat") for number in range(4)] == ["erased", "erased", "paid", "paid"]
    assert service.count() == 4


def test_a_call_that_meets_the_removal_of_its_key_sends_nothing(shop, hooks, service):
    shop.do("pay 1", "chat")
    shop.do("pay 2 badly", "chat")
    shop.do("say", "chat")
    shop.prune(2, keep_checkpoints=1)
    hooks.append(at("effect.starting", shop.prune))

    assert [shop.result(step, "chat") for step in ("pay 1", "pay 2")] == ["erased", "paid"]
    assert len({request["key"] for request in service.requests()}) == service.count() == 3
