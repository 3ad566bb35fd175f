"""python -m benchmarks.console.search. The CPU time of one page of a search among 100,000 runs, on SQLite."""

import os
import tempfile
import time
from contextlib import closing
from functools import partial
from statistics import median

from benchmarks.copies import LISTED, copy_thread
from counterfoil import App
from counterfoil.core.principal import superuser
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Tx
from counterfoil.store.encryption import cipher
from counterfoil.store.runs import queries, run_lists
from counterfoil.store.runs.queries import RunDetails
from tests.support import nested

_SUCCEEDED, _FAILED = 95_000, 5_000
_SEARCHES = {"no search": None, "a recent request": "broken shade", "nothing": "no such text"}


def _seconds(tx: Tx, search: str | None) -> float:
    began = time.process_time()
    rows = queries.listing(tx, RunDetails, superuser("olga"), status=None, thread=None, limit=51, search=search)
    run_lists.with_rows(tx, rows)
    return time.process_time() - began


def _measure(url: str) -> dict[str, float]:
    with App(nested.as_node(), url) as app:
        for word in ("fine", "fail"):
            app.start({"log": [word, "The lamp that I ordered last week came with a broken shade. Please refund it."]})
    with closing(Database(engines.parse(url), 10)) as db:
        db.write(partial(copy_thread, thread_id=1, count=_SUCCEEDED - 1, first=1_000_000, tables=LISTED))
        db.write(partial(copy_thread, thread_id=2, count=_FAILED - 1, first=2_000_000, tables=LISTED))
        return {
            name: median(db.read(partial(_seconds, search=search)) for _ in range(3))
            for name, search in _SEARCHES.items()
        }


if __name__ == "__main__":
    for label, key in (("Plain", ""), ("Encrypted", cipher.new_key())):
        os.environ[cipher.VARIABLE] = key
        with tempfile.TemporaryDirectory() as folder:
            times = _measure(f"sqlite:///{folder}/runs.db")
        print(f"{label}: " + ", ".join(f"{name} {it * 1000:.0f} ms" for name, it in times.items()), flush=True)
