"""What `runs`, `approvals` and `effects` have in common."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from counterfoil.cli import documents, terminal
from counterfoil.cli.workspace import Workspace
from counterfoil.core.approval import ApprovalStatus
from counterfoil.core.effect import EffectStatus
from counterfoil.core.errors import InvalidInput
from counterfoil.core.run import RunStatus
from counterfoil.runtime.blocking import App

T = TypeVar("T")

_STATUSES: dict[str, list[str]] = {
    "runs": list(RunStatus),
    "approvals": list(ApprovalStatus),
    "effects": list(EffectStatus),
}


@dataclass(frozen=True)
class Query:
    noun: str
    status: str
    thread: str | None
    limit: int

    def __post_init__(self) -> None:
        known = [*_STATUSES[self.noun], "all"]
        if self.status not in known:
            raise InvalidInput(f"--status must be one of {', '.join(known)}. Got {self.status!r:.80}.")


def print_rows(
    place: Workspace,
    query: Query,
    method: Callable[[App], Callable[..., list[T]]],
    draw: Callable[[list[T]], None],
    *,
    as_json: bool,
) -> None:
    status, rows = None if query.status == "all" else query.status, []
    if not place.is_new_project:
        thread = None if query.thread is None else place.thread(query.thread).name
        with place.app(graphs=False) as app:
            rows = method(app)(by=place.by, status=status, thread=thread, limit=query.limit)
    if as_json:
        documents.emit(documents.document(rows))
    elif rows:
        draw(rows)
        note_if_cut(len(rows), query.limit)
    else:
        terminal.line(f"No {status} {query.noun}." if status else f"No {query.noun}.")


def note_if_cut(count: int, limit: int) -> None:
    if count == limit:
        print(f"These are the newest {limit}. Raise --limit to see any others.", file=sys.stderr)
