"""`counterfoil status`."""

from datetime import timedelta
from typing import Any

from counterfoil.cli.options import Json, OnDatabase
from counterfoil.cli.output import documents, terminal

_LABELS = {
    "running": "Running",
    "held": "Waiting for their thread or their time",
    "approvals": "Approvals pending",
    "doubtful_calls": "Of those, doubtful calls",
    "unknown_effects": "Effects unknown",
    "stuck_undos": "Undos stuck",
    "accepted_effects": "Effects accepted, awaiting their service",
    "signals": "Signals awaited",
    "timers": "Timers",
    "overdue": "Timers and timeouts overdue",
}


def status(scope: OnDatabase, as_json: Json = False) -> None:
    """Show a database's workers, and what its runs are waiting for, in all tenants."""
    from counterfoil.store.resources import metrics

    found = scope.database().read(metrics.status)
    if as_json:
        documents.emit(documents.plain(found))
        return

    def cells(it: dict[str, Any]) -> list[terminal.Part]:
        load = f"{it['running']} of {it['concurrency']}"
        return [it["id"][:8], f"{it['host']} ({it['pid']})", _age(it["age"]), load, ", ".join(it["graphs"])]

    if found["workers"]:
        terminal.table(("ID", "HOST", "UP", "RUNNING", "GRAPHS"), map(cells, found["workers"]))
    else:
        terminal.line("No server or worker is driving runs.")
    terminal.line()
    served = {graph for it in found["workers"] for graph in it["graphs"]}
    rows = {_queue(name, served): it for name, it in found["queued"].items()}
    rows = (rows or {"Queued": {"count": 0, "oldest": None}}) | {label: found[key] for key, label in _LABELS.items()}
    terminal.table(("", "COUNT", "OLDEST"), ([what, str(it["count"]), _age(it["oldest"])] for what, it in rows.items()))
    _notices(**found["notices"])
    if gap := found["gap"]:
        terminal.line()
        terminal.line(
            f"A restore has forgotten what was sent between {terminal.when(gap['since'])} and "
            f"{terminal.when(gap['until'])}. Until you run `counterfoil db reconciled`, a key that the ledger lacks is "
            "looked up first, or needs an operator."
        )


def _notices(channels: list[dict[str, Any]], untold_tenants: list[str]) -> None:
    def cells(it: dict[str, Any]) -> list[terminal.Part]:
        return [
            it["name"],
            str(it["count"]),
            _age(it["oldest"]),
            "never" if it["sent"] is None else f"{_age(it['sent'])} ago",
        ]

    if channels:
        terminal.line()
        terminal.table(("NOTICES TO", "UNSENT", "OLDEST", "LAST SENT"), map(cells, channels))
    for it in (it for it in channels if it["problem"]):
        how = (
            "do not reach everyone" if it["failing_for"] is None else f"have been failing for {_age(it['failing_for'])}"
        )
        terminal.line((f"Notices to {it['name']} {how}. {it['problem']}", "red"))
    if untold_tenants:
        terminal.line(f"No channel is told of what waits in these tenants: {', '.join(untold_tenants)}.")


def _queue(graph: str, served: set[str]) -> str:
    """Label a graph's queue. Any worker may have an unnamed graph, since workers do not report graphs' shapes."""
    from counterfoil.runtime.project import UNNAMED

    may_be_had = graph in served or (graph == UNNAMED and bool(served))
    name = "an App's unnamed graph" if graph == UNNAMED and graph not in served else graph
    return f"Queued for {name}{'' if may_be_had else ', which no worker has'}"


def _age(seconds: float | None) -> str:
    return "" if seconds is None else str(timedelta(seconds=round(seconds)))
