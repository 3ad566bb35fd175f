"""Removing old runs: the database stops growing."""

import itertools

import pytest

from counterfoil import (
    InvalidInput,
    Principal,
)
from counterfoil.core.run import THREAD_CREATED
from counterfoil.runtime.admin import retention
from counterfoil.runtime.environment import Retention
from counterfoil.store import schema
from counterfoil.store.admin import old_runs, remove_runs
from counterfoil.store.runs import runs, threads
from tests.cli.command import Project
from tests.store.admin.shop import DAY

LOCAL = Principal("local")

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


@pytest.mark.parametrize("has_run", [True, False])
def test_the_event_of_a_threads_creation_does_not_go_alone(shop, has_run):
    def create(tx):
        tx.emit(threads.create(tx, LOCAL, "new", {}).id, None, THREAD_CREATED, by=LOCAL.id)

    shop.store.write(create)
    has_run and shop.do("pay Ab1", "new")

    assert shop.prune(2, keep_runs=DAY).removed_events == 0
    assert "removed" not in {it.outcome for it in shop.audit()}


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_the_commands_say_that_an_effects_record_is_gone(shop, db, tmp_path):
    shop.do("pay Ab1")
    shop.forget()
    repeat, respelled, failed = shop.do("pay Ab1"), shop.do("pay aB1"), shop.do("insist Ab1")
    command = Project(tmp_path)
    command.env["COUNTERFOIL_DB"] = db

    assert "Answered from the ledger. Its run is no longer kept." in command("show", repeat.id).exits(0).out
    assert "or its record has been erased or removed" in command("show", respelled.id).out
    assert (failed.error.code, "counterfoil retry" in command("show", failed.id).out) == ("erased", False)


@pytest.mark.parametrize(("value", "why"), [("90", "needs a unit"), ("0d", "positive"), ("soon", "positive")])
def test_a_bad_setting_is_refused(monkeypatch, value, why):
    monkeypatch.setenv("COUNTERFOIL_KEEP_RUNS", value)
    with pytest.raises(InvalidInput, match=f"COUNTERFOIL_KEEP_RUNS.*{why}"):
        Retention.from_environment()
