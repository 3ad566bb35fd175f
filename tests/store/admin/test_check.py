"""`db check`, on each kind of damage."""

import shutil
from pathlib import Path

from counterfoil import App
from counterfoil.store.db import engines
from tests.keeping.whole import APPROVAL, findings
from tests.store.desk import by_hand, desk, order
from tests.support.agents import FINANCE

DAMAGE = [
    ("schema", "newer release", "UPDATE cf_version SET version_num = '9999'"),
    ("schema", "cf_effects_one_per_key is missing", "DROP INDEX cf_effects_one_per_key"),
    ("schema", "cf_stream is missing", "DROP TABLE cf_stream"),
    ("schema", "cf_workers.pid is missing", "ALTER TABLE cf_workers DROP COLUMN pid"),
    ("references", "cf_calls refers", "DELETE FROM cf_effects WHERE state = 'committed'"),
    ("events", "'done' should have", "DELETE FROM cf_events WHERE seq = 2"),
    ("events", "'done' should have", "UPDATE cf_threads SET event_seq = event_seq - 1"),
    ("counters", "cf_checkpoints", "UPDATE cf_threads SET checkpoint_seq = 1"),
    ("runs", "last run of thread", "UPDATE cf_threads SET last_run_id = 'gone' WHERE name = 'done'"),
    ("runs", "not the last", "UPDATE cf_threads SET last_run_id = NULL"),
    ("runs", "waits at a checkpoint", "DELETE FROM cf_checkpoints"),
    ("runs", "pending row", "UPDATE cf_runs SET status = 'failed'"),
    ("ledger", "still proposed", "UPDATE cf_runs SET status = 'failed'"),
    ("ledger", "was not used", "UPDATE cf_approvals SET status = 'approved' WHERE status = 'used'"),
    ("ledger", "never sent", "UPDATE cf_approvals SET status = 'used', decided_by = 'x'"),
    ("ledger", "no time of sending", "UPDATE cf_effects SET state = 'unknown', attempts = 1, sent_at = NULL"),
    ("ledger", "no business key", "DELETE FROM cf_vault"),
    ("ledger", "disagrees with cf_waits", "DELETE FROM cf_waits"),
    ("payloads", "cf_effects cannot be read", "UPDATE cf_effects SET arguments = '{'"),
    ("checkpoints", "lost the value of 'log'", "DELETE FROM cf_blobs WHERE id != chain"),
    ("checkpoints", "lost the value of 'log'", "DELETE FROM cf_blobs WHERE id = chain"),
    ("checkpoints", "stored value that cannot be read", "UPDATE cf_blobs SET data = substr(data, 1, 5)"),
    ("checkpoints", "cannot be read", "UPDATE cf_checkpoints SET body = substr(body, 1, 5)"),
]
ONLY_POSTGRES = [
    ("counters", "sequence of cf_threads", "ALTER SEQUENCE cf_threads_id_seq RESTART"),
    ("storage", "not valid", "UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'cf_runs_one_live'::regclass"),
]


def test_each_check_fails_on_its_damage(request, db, service, command, tmp_path):
    with App(desk(service, **APPROVAL), db) as app:
        app.approve(app.start(order(), thread="done").approvals[0].id, by=FINANCE)
        app.start(order("B2"))
    assert "passed every check." in command("db", "check", "--db", db).exits(0).out
    name, is_sqlite = engines.parse(db).database, db.startswith("sqlite")
    postgres = None if is_sqlite else request.getfixturevalue("postgres")
    for number, (check, words, statement) in enumerate(DAMAGE if is_sqlite else DAMAGE + ONLY_POSTGRES):
        twin = shutil.copy(name, tmp_path / f"{number}.db") if is_sqlite else postgres.create(name)
        damaged = f"sqlite:///{twin}" if is_sqlite else postgres.url(twin)
        with by_hand(damaged) as run:
            run(statement)
        assert words in findings(damaged).get(check, ""), statement
        if postgres:
            postgres.drop(twin)
    if is_sqlite:  # An index no longer agrees with its table.
        Path(name).write_bytes(Path(name).read_bytes().replace(b"defaultdone", b"defaultdune", 1))
    else:
        with by_hand(db) as run:
            run("CREATE EXTENSION amcheck")
            run("UPDATE pg_index SET indkey = '2 4' WHERE indexrelid = 'cf_threads_name'::regclass")
    report = command("db", "check", "--json", "--db", db).json(1)
    assert (report["ok"], report["checks"][1]["check"], report["checks"][1]["status"]) == (False, "storage", "failed")
