"""Removing old runs: the database stops growing, and nothing that comes late is taken as new."""

import itertools
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial

import pytest
from langgraph.types import Command, interrupt
from sqlalchemy import func, select

from counterfoil import (
    Accepted,
    App,
    Applied,
    Conflict,
    Declined,
    InvalidInput,
    NotFound,
    Policy,
    Principal,
    current,
    effect,
    undo,
    wait_for,
)
from counterfoil.gate.undo import notice
from counterfoil.runtime.admin import retention
from counterfoil.runtime.environment import Retention
from counterfoil.store import schema
from counterfoil.store.admin import old_runs, remove_runs
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.effects import audit
from counterfoil.store.encryption import cipher, rotation
from counterfoil.store.runs import runs, threads
from counterfoil.store.streams import outbox, spans
from counterfoil.store.undoing import stuck_undos
from tests.cli.command import Project
from tests.keeping.whole import back_up, findings, restore
from tests.support.agents import OPERATOR, pipeline
from tests.support.effects import make_mail
from tests.support.processes import Process, at, die
from tests.support.trips import Trips, sent

DAY = 86400
LOCAL = Principal("local")
EVERYTHING = {"keep_threads": 5 * DAY, "keep_checkpoints": 1, "keep_runs": DAY}

WITH_THEIR_RUNS = """threads runs events effects calls approvals deciders questions wait_calls signals undo_lists
    children legs labels spending"""
WITH_THEIR_CHECKPOINTS = "checkpoints blobs writes"
FOR_A_SHORT_TIME = "waits replies stream spans early_completions outbox sessions workers"
ONE_ROW_FOR_EACH_KEY = "spent_keys references"
# Each row is something that a person has set up or stored, or an operator's act.
KEPT = """memories embedders assistants assistant_versions crons keys policies endpoints channels settings vault gaps
    erasures"""


def test_every_table_is_bounded_by_a_rule_or_knowingly_kept():
    listed = " ".join((WITH_THEIR_RUNS, WITH_THEIR_CHECKPOINTS, FOR_A_SHORT_TIME, ONE_ROW_FOR_EACH_KEY, KEPT))
    assert sorted(schema.metadata.tables) == sorted(f"cf_{name}" for name in listed.split())


def test_no_removal_has_the_database_read_a_whole_table():
    """Deleting a row has it look for those that refer to that one."""
    for table in schema.metadata.sorted_tables:
        whole = (it for it in table.indexes if it.dialect_options["sqlite"]["where"] is None)
        leading = {it.columns[0].name for it in (table.primary_key, *whole)}
        removed = (key for key in table.foreign_keys if key.column.table is not schema.keys)
        assert {key.parent.name for key in removed} <= leading, table.name


def desk(service):
    """The last item of the log is a step and its argument. The step's result, or a refusal's code, is added."""
    mail, trips = make_mail(service), Trips(service)

    @effect(key="{order}", amount=1, approve=lambda order, **_: "large" in order)
    def pay(order: str, how: str = "") -> str:
        service.send("pay", current().idempotency_key, order=order)
        if how == "slowly":
            raise Accepted("reference")
        if how:
            raise Declined("No.") if how == "badly" else TimeoutError
        return "paid"

    def regret(trip):
        trips.book(trip)
        undo()

    steps = {"pay": pay, "mail": mail, "book": trips.book, "unbook": trips.unbook, "regret": regret}
    steps |= {"ask": interrupt, "await": wait_for, "told": notice.text, "say": str}
    steps |= {"crash": lambda *order: (pay(*order), 1 / service.count("mend"))[0]}

    def act(state):
        name, *arguments = state["log"][-1].split()
        try:
            return {"log": [steps[name](*arguments)]}
        except Declined as refusal:
            return {"log": [refusal.code]}

    return pipeline(act, ("end", lambda _: None))


class Shop:
    def __init__(self, app, store, clock):
        self.app, self.store, self.clock = app, store, clock

    def do(self, step, thread=None, **options):
        return self.app.start({"log": [step]}, thread=thread, **options)

    def result(self, step, thread=None):
        return self.do(step, thread).output["log"][-1]

    def prune(self, days=0, dry_run=False, **rules):
        if days:
            self.clock.advance(days * DAY)
        return retention.apply_to_all(self.store, Retention(**rules or EVERYTHING), dry_run=dry_run)

    def forget(self):
        """Delete every thread that is at rest, and let the time pass for which its deletion is on record."""
        self.prune(6)
        self.do("say")  # The newest thread's row always stays.
        self.prune(2)

    def just_after_midnight(self):
        """So that no new day begins, with its own totals, in the middle of a test."""
        self.clock.advance(to=self.clock.now().replace(hour=0, minute=1) + timedelta(days=1))

    def has(self, run):
        with suppress(NotFound):
            return bool(self.app.run(run.id))
        return False

    def thread(self, name):
        return self.store.read(lambda tx: runs.find_thread(tx, "default", name))

    def sizes(self):
        def count(tx, table):
            return tx.all(select(func.count()).select_from(table))[0][0]

        return self.store.read(lambda tx: {name: count(tx, it) for name, it in schema.metadata.tables.items()})

    def audit(self, since=None):
        return audit.entries(self.store, "default", since, None)


@pytest.fixture
def shop(db, make_app, service, clock):
    with closing(Database(engines.parse(db), 10)) as store:
        yield Shop(make_app(desk(service)), store, clock)
    assert findings(db) == {}


@pytest.mark.slow
def test_steady_traffic_adds_only_a_row_for_each_key(shop, make_app, monkeypatch, caplog):
    for name, value in {"THREADS": "36h", "CHECKPOINTS": "1", "RUNS": "12h"}.items():
        monkeypatch.setenv(f"COUNTERFOIL_KEEP_{name}", value)
    monkeypatch.setenv("COUNTERFOIL_TRACE_KEEP", "1h")
    monkeypatch.setattr(retention, "_SWEEP_SECONDS", 60)
    sweeper, sizes = make_app({}), []
    shop.just_after_midnight()
    for day in range(7):
        shop.do(f"pay {day}", request_id=f"r{day}")
        shop.store.write(lambda tx: threads.create(tx, LOCAL, runs.new_id(), {"topic": "any"}))
        shop.do("mail ann")
        for step in ("mail ann", "pay never badly", "regret T1", "pay 0"):
            shop.do(step, "chat")
        shop.app.reject(shop.do("pay large", "chat").approvals[0].id)
        shop.app.answer(shop.do("ask why", "chat").questions[0].id, "So.")
        shop.do("await go", "chat")
        shop.app.signal("chat", "go")
        shop.clock.advance(DAY)
        sweeper.recover()
        sizes.append(shop.sizes())

    grown = {name: size - sizes[-3][name] for name, size in sizes[-1].items() if size != sizes[-3][name]}
    assert grown.keys() - {"cf_blobs"} == {"cf_effects", "cf_spent_keys"}  # The chat's state does get longer.
    assert (grown["cf_effects"], grown["cf_spent_keys"], caplog.text) == (2, 2, "")


def test_nothing_goes_unasked_and_a_dry_run_counts_what_then_goes(shop, monkeypatch):
    monkeypatch.setattr(old_runs, "_EVENTS", 3)  # So that a run's events are in several batches.
    shop.do("pay 1")
    shop.clock.advance(4 * DAY)
    *_, last = (shop.do(f"pay {number}", "chat") for number in (2, 3, 4))
    shop.clock.advance(2 * DAY)
    before = shop.sizes()

    assert shop.prune(keep_runs=DAY) == retention.Removed(needed_runs=4)
    foreseen = shop.prune(dry_run=True)
    assert shop.sizes() == before
    assert shop.prune(dry_run=True, keep_threads=5 * DAY, keep_checkpoints=1).removed_runs == 0
    assert shop.prune() == foreseen
    assert (foreseen.removed_runs, foreseen.removed_effects, foreseen.needed_runs) == (3, 3, 1)
    assert [run.id for run in shop.app.runs()] == [last.id]
    assert [it.key for it in shop.app.effects()] == [it.key for it in shop.app.effects(thread="chat")] == ["4"]


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_a_batch_costs_the_same_however_many_threads_there_are(shop, monkeypatch):
    """Counted in the steps of SQLite's own machine."""
    monkeypatch.setattr(old_runs, "_RUNS", 1)
    for number in range(4):
        shop.do(f"pay {number}", "chat")
    shop.prune(2, keep_checkpoints=1)

    def cost():
        steps, chat = itertools.count(), shop.thread("chat").id
        connection = shop.store.read(lambda tx: tx.connection.connection.dbapi_connection)
        connection.set_progress_handler(lambda: next(steps) and None, 1)
        assert len(shop.store.write(lambda tx: remove_runs.remove_next(tx, [chat], DAY))[0].runs) == 1
        connection.set_progress_handler(None, 1)
        return next(steps)

    few = cost()
    shop.store.write(lambda tx: [threads.create(tx, LOCAL, runs.new_id(), {"a": 1}) for _ in range(1000)])
    assert cost() < few + 1000


def test_the_command(shop, db, tmp_path):
    shop.do("pay 1")
    command = Project(tmp_path)
    command.env["COUNTERFOIL_DB"] = db
    command("prune", "--keep-runs", "6m").refuses(2, "m would be minutes")
    shown = command("prune", "--keep-threads", "0.001s", "--keep-runs", "0.001s", "--dry-run").exits(0)
    assert "Runs to remove: 1\nTheir effects, whose keys stay used: 1\n" in shown.out
    assert len(shop.app.runs()) == 1


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_the_commands_say_that_an_effects_record_is_gone(shop, db, tmp_path):
    shop.do("pay Ab1")
    shop.forget()
    repeat, respelled = shop.do("pay Ab1"), shop.do("pay aB1")
    command = Project(tmp_path)
    command.env["COUNTERFOIL_DB"] = db

    assert "Answered from the ledger. Its run is no longer kept." in command("show", repeat.id).exits(0).out
    assert "or its record has been erased or removed" in command("show", respelled.id).out


@pytest.mark.parametrize(("value", "why"), [("90", "needs a unit"), ("0d", "positive"), ("soon", "positive")])
def test_a_bad_setting_is_refused(monkeypatch, value, why):
    monkeypatch.setenv("COUNTERFOIL_KEEP_RUNS", value)
    with pytest.raises(InvalidInput, match=f"COUNTERFOIL_KEEP_RUNS.*{why}"):
        Retention.from_environment()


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
