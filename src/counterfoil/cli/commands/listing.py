"""What `runs`, `approvals` and `effects` have in common."""

import sys

from counterfoil.cli.backends.base import Kind
from counterfoil.cli.options import Scope
from counterfoil.cli.output import display, documents, terminal
from counterfoil.core.approval import ApprovalStatus
from counterfoil.core.effect import EffectStatus
from counterfoil.core.errors import InvalidInput
from counterfoil.core.run import RunStatus

_STATUSES: dict[Kind, list[str]] = {
    "run": list(RunStatus),
    "approval": list(ApprovalStatus),
    "effect": list(EffectStatus),
}


def print_rows(scope: Scope, kind: Kind, status: str, thread: str | None, limit: int, *, as_json: bool) -> None:
    known, wanted = [*_STATUSES[kind], "all"], None if status == "all" else status
    if status not in known:
        raise InvalidInput(f"--status must be one of {', '.join(known)}. Got {status!r:.80}.")
    backend = scope.backend()
    rows = backend.listing(kind, wanted, thread, limit)
    if as_json:
        documents.emit(documents.document(rows))
    elif not rows:
        terminal.line(f"No {wanted} {kind}s." if wanted else f"No {kind}s.")
    else:
        if kind == "approval":
            display.approvals(rows, backend.suggest)
        else:
            (display.runs if kind == "run" else display.effects)(rows)
        note_if_cut(len(rows), limit)


def note_if_cut(count: int, limit: int) -> None:
    if count == limit:
        print(f"These are the newest {limit}. Raise --limit to see any others.", file=sys.stderr)
