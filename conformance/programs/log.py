"""Keeps the one log of a case, to which the service, the person and the program append."""

import json
from pathlib import Path
from typing import Any

Entry = dict[str, Any]


class Log:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "log.jsonl"

    def add(self, event: str, **facts: Any) -> None:
        """Append a line with one system call, so that SIGKILL leaves all of it or none."""
        with self._path.open("ab", buffering=0) as file:
            file.write(json.dumps({"event": event, **facts}).encode() + b"\n")

    def read(self, *events: str, **facts: Any) -> list[Entry]:
        """Return the entries of these events, or of all, that have these facts."""
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        return [
            entry
            for entry in map(json.loads, lines)
            if (not events or entry["event"] in events) and facts.items() <= entry.items()
        ]
