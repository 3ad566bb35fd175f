"""The runs of 0.1.0 have their steps, and their forks and retries are known."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from counterfoil import App
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.state import run_steps
from counterfoil.store.runs import runs
from tests.keeping.released.desk import STAFF
from tests.keeping.released.load import loaded
from tests.store.marked import opened

RELEASE = Path(__file__).parents[2] / "keeping/released/0.1.0"


def test_a_released_run_has_its_steps_its_parent_and_its_attempts(request):
    db, _ = loaded(request, RELEASE, "sqlite.db")
    with closing(sqlite3.connect(db.removeprefix("sqlite:///"))) as file, file:  # The set has no fork and no retry.
        [(id, thread_id)] = file.execute("SELECT id, thread_id FROM cf_runs WHERE status = 'succeeded' LIMIT 1")
        forked = json.dumps({"checkpoint": "there", "parent": "earlier"})
        for seq, (kind, data) in enumerate([("run.forked", forked), *[("run.retried", "{}")] * 2], 10**6):
            values = thread_id, seq, id, kind, data
            file.execute("INSERT INTO cf_events (thread_id, seq, run_id, kind, data, at) VALUES (?,?,?,?,?,0)", values)

    with App({}, db) as app:
        run = app.run(id, by=STAFF)
    with opened(db) as database:
        steps = database.read(lambda tx: run_steps.of_run(tx, runs.get(tx, id), CODEC))

    assert (run.parent.run_id, run.parent.checkpoint, run.attempts, run.request) == ("earlier", "there", 3, None)
    assert (steps.is_whole, steps.is_finished, steps.steps[-1].tasks[0].node) == (True, True, "reply")
