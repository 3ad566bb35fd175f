"""What the `db` commands do, as functions."""

import pytest

from counterfoil.graph.checkpoint import integrity
from counterfoil.store.admin import backups, check
from counterfoil.store.admin import restore as restoring
from counterfoil.store.db import engines

APPROVAL = {"approve": True, "role": "finance"}
ONLY_IN_FULL = pytest.mark.skipif("not config.getoption('--full')", reason="It runs with --full.")


def back_up(db, file, report=str):
    backups.take(engines.parse(db), file, report)
    return file


def restore(file, db, report=str):
    return restoring.restore(file, engines.parse(db), None, report)


def findings(db):
    found = check.examine(engines.parse(db), {"checkpoints": integrity.missing_values}, str)
    return {it.check: " ".join(it.details) for it in found if it.status != "ok"}
