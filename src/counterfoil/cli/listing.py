"""What `runs`, `approvals` and `effects` have in common."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from counterfoil.cli import documents, terminal
from counterfoil.cli.place import Kind, Place
from counterfoil.core.approval import ApprovalStatus
from counterfoil.core.effect import EffectStatus
from counterfoil.core.errors import InvalidInput
from counterfoil.core.run import RunStatus

_STATUSES: dict[Kind, list[str]] = {
    "run": list(RunStatus),
    "approval": list(ApprovalStatus),
    "effect": list(EffectStatus),
}


@dataclass(frozen=True)
class Query:
    kind: Kind
    status: str
    thread: str | None
    limit: int

    def __post_init__(self) -> None:
        known = [*_STATUSES[self.kind], "all"]
        if self.status not in known:
            raise InvalidInput(f"--status must be one of {', '.join(known)}. Got {self.status!r:.80}.")


def print_rows(place: Place, query: Query, draw: Callable[[list[Any]], None], *, as_json: bool) -> None:
    status = None if query.status == "all" else query.status
    rows = place.listing(query.kind, status, query.thread, query.limit)
    if as_json:
        documents.emit(documents.document(rows))
    elif rows:
        draw(rows)
        note_if_cut(len(rows), query.limit)
    else:
        terminal.line(f"No {status} {query.kind}s." if status else f"No {query.kind}s.")


def note_if_cut(count: int, limit: int) -> None:
    if count == limit:
        print(f"These are the newest {limit}. Raise --limit to see any others.", file=sys.stderr)
