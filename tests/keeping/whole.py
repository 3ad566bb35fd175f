"""What the `db` commands do, as functions."""

from contextlib import closing

import pytest

from counterfoil.graph.checkpoint import integrity
from counterfoil.runtime.admin import retention
from counterfoil.runtime.environment import Retention
from counterfoil.store.admin import backups, check
from counterfoil.store.admin import restore as restoring
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database

APPROVAL = {"approve": True, "role": "finance"}
ONLY_IN_FULL = pytest.mark.skipif("not config.getoption('--full')", reason="It runs with --full.")


def back_up(db, file, report=str):
    backups.take(engines.parse(db), file, report)
    return file


def restore(file, db, report=str):
    return restoring.restore(file, engines.parse(db), None, report)


def prune(db, later, **rules):
    """Prune as if it were that many seconds later."""
    with closing(Database(engines.parse(db), 10)) as store:
        store.clock_offset = engines.ClockOffset(later)
        return retention.apply_to_all(store, Retention(**rules), dry_run=False)


def findings(db):
    found = check.examine(engines.parse(db), {"checkpoints": integrity.missing_values}, str)
    return {it.check: " ".join(it.details) for it in found if it.status != "ok"}
