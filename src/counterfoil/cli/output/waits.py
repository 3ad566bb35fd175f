"""What runs wait for, as text for people."""

from collections.abc import Sequence

from counterfoil.cli.backends.base import Suggest
from counterfoil.cli.output.terminal import Part, line, table, when
from counterfoil.cli.output.wording import hint, short, short_thread
from counterfoil.core.run import Wait, WaitKind

_NOUNS = {
    WaitKind.UNKNOWN_EFFECT: "unknown effect",
    WaitKind.SHARED_EFFECT: "another run's effect",
}
_ON_THE_CLOCK = (WaitKind.TIMER, WaitKind.SIGNAL, WaitKind.ACCEPTED_EFFECT)
# These are shown whole, from their own records.
_SHOWN_APART = (WaitKind.APPROVAL, WaitKind.QUESTION, WaitKind.UNKNOWN_EFFECT)


def others(waits: Sequence[Wait]) -> list[Wait]:
    """Return the waits that are for no approval, question or unknown effect."""
    return [it for it in waits if it.kind not in _SHOWN_APART]


def _noun(wait: Wait) -> str:
    return _NOUNS.get(wait.kind, wait.kind.replace("_", " "))


def brief(wait: Wait) -> str:
    which = {WaitKind.TIMER: None, WaitKind.SIGNAL: wait.name}.get(wait.kind, short(wait.id))
    return " ".join(filter(None, [_noun(wait), which, f"until {when(wait.until)}" if wait.until else None]))


def show(waits: Sequence[Wait], suggest: Suggest) -> None:
    """Print each wait, with what would end it."""
    for it in waits:
        line()
        if it.kind == WaitKind.STUCK_UNDO:
            line((f"The undo of effect {short(it.id)} is stuck, ", "red"), f"so that {it.name} still stands.")
            hint("To try again", suggest("undo", short(it.id)))
            hint("To leave it", suggest("dismiss", short(it.id), "--reason", "TEXT"))
            continue
        line((f"Waiting in {it.node}: " if it.node else "Waiting: ", "bold"), brief(it))
        if it.kind == WaitKind.SIGNAL:
            hint("To send it", suggest.with_text("signal", it.thread, it.name or "", "JSON"))
    if not suggest.is_server and any(it.until and it.kind in _ON_THE_CLOCK for it in waits):
        line("  A server on this database wakes the run when its time has come.")
        hint("If there is none, after that time", suggest("recover"))


def listing(rows: Sequence[Wait]) -> None:
    def cells(it: Wait) -> tuple[Part, ...]:
        times = when(it.created_at), when(it.until) if it.until else ""
        return short(it.id), it.kind, *times, short(it.run_id), short_thread(it.thread), it.node, it.name or ""

    table(("ID", "KIND", "TIME", "UNTIL", "RUN", "THREAD", "NODE", "NAME"), map(cells, rows))
