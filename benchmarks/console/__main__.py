"""python -m benchmarks.console. Exits with 1 if a list takes a second to open in Chromium beside 100,000 runs."""

import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from playwright.sync_api import Browser, sync_playwright

from benchmarks.cluster.rig import graph, said
from benchmarks.copies import LISTED, copy_thread, list_decisions
from counterfoil import App
from counterfoil.core.principal import superuser
from counterfoil.runtime.project.manifest import os_user
from tests.support.postgres import Postgres
from tests.support.server import Server

_FINISHED, _WAITING = 99_000, 1_000
_START = "inbox, with the page's own start"
_IS_THERE = "it => !!document.querySelector(it)"
# Each address, and what shows that its list is on the page.
_LISTS = {
    "runs": "tbody tr",
    "runs?status=failed": ".empty",
    "runs?search=nothing": ".empty",
    "ledger": ".entries li",
    "ledger?search=nothing": ".empty",
    "decided": ".entries li",
    "decided?search=nothing": ".empty",
}


def _measure(browser: Browser, folder: Path, db: str) -> dict[str, float]:
    with App({"agent": graph()}, db) as app:
        app.approve(app.start(said("refund")).approvals[0].id, by=superuser(os_user()))
        app.start(said("refund"))
    with Server(folder, db, graph) as server:
        server.kill()
        server.write(partial(copy_thread, thread_id=1, count=_FINISHED - 1, first=1_000_000, tables=LISTED))
        server.write(partial(copy_thread, thread_id=2, count=_WAITING - 1, first=2_000_000, tables=LISTED))
        server.write(list_decisions)
        if db.startswith("postgres"):  # As autovacuum would have.
            server.write(lambda tx: tx.connection.exec_driver_sql("ANALYZE"))
        server.start()
        page, times = browser.new_page(), {name: [] for name in (_START, *_LISTS)}
        for name, selector in [*_LISTS.items()] * 3:
            page.goto("about:blank")
            began = time.perf_counter()
            page.goto(f"{server.url}/console/#/inbox", wait_until="commit")
            page.wait_for_function(_IS_THERE, arg=".queue li")
            times[_START].append(time.perf_counter() - began)
            page.wait_for_function(_IS_THERE, arg=".connection.open")
            page.wait_for_timeout(500)
            began = time.perf_counter()
            page.evaluate("it => location.hash = it", f"/{name}")
            page.wait_for_function(_IS_THERE, arg=selector)
            times[name].append(time.perf_counter() - began)
        page.close()
    return {name: median(found) for name, found in times.items()}


def main() -> int:
    with Postgres() as postgres, tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser, slowest = playwright.chromium.launch(executable_path=shutil.which("chromium")), 0.0
        for name, db in (("SQLite", f"sqlite:///{folder}/runs.db"), ("PostgreSQL", postgres.url(postgres.create()))):
            times = _measure(browser, Path(folder, name), db)
            print(f"{name}: " + ", ".join(f"{address} {it * 1000:.0f} ms" for address, it in times.items()), flush=True)
            slowest = max(slowest, *times.values())
    return int(slowest >= 1)


if __name__ == "__main__":
    sys.exit(main())
