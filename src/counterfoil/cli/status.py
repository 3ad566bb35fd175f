"""`counterfoil status`."""

from datetime import timedelta
from typing import Any

from counterfoil.cli.options import Config, Db, Json

_LABELS = {
    "running": "Running",
    "held": "Waiting for their thread or their time",
    "approvals": "Approvals pending",
    "unknown_effects": "Effects unknown",
}


def status(db: Db = None, config: Config = None, as_json: Json = False) -> None:
    """Show a database's workers, and what is waiting for them or for a person, in all tenants."""
    from counterfoil.cli import documents, terminal
    from counterfoil.cli.workspace import Workspace
    from counterfoil.store import workers

    found = Workspace(db, config).read(workers.status)
    if as_json:
        documents.emit(found)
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
    rows = {
        f"Queued for {name}{'' if name in served else ', which no worker has'}": it
        for name, it in found["queued"].items()
    }
    rows = (rows or {"Queued": {"count": 0, "oldest": None}}) | {label: found[key] for key, label in _LABELS.items()}
    terminal.table(("", "COUNT", "OLDEST"), ([what, str(it["count"]), _age(it["oldest"])] for what, it in rows.items()))


def _age(seconds: float | None) -> str:
    return "" if seconds is None else str(timedelta(seconds=round(seconds)))
