"""What a run waits for, as the interrupts that LangGraph's clients know.

They are read from the ledger and never from the checkpoint, where only one pause of a task shows and a
question's id can come back. Each has the id of its approval, question or effect.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.types import PregelTask
from pydantic_core import from_json

from counterfoil.core.leg import LegStatus, Part
from counterfoil.core.run import RunStatus
from counterfoil.core.values import moment
from counterfoil.graph import wire
from counterfoil.graph.codec import CODEC
from counterfoil.store import ledger, legs, parts, records, runs
from counterfoil.store.stops import Pause
from counterfoil.store.transaction import Row, Tx

# A run that waits only for a lookup usually goes on within seconds. Its client should not see it stop for that.
_LINGER_SECONDS = 15.0


@dataclass(frozen=True)
class Shown:
    path: str
    """Holds the ids of the task that paused and of its ancestors."""
    interrupt: dict[str, Any]


def placed(shown: Sequence[Shown], tasks: Sequence[PregelTask]) -> list[Shown]:
    """Clients look for interrupts under tasks. One that has none, such as a spent budget, goes to the first."""
    return [replace(it, path=it.path or tasks[0].id) for it in shown] if tasks else list(shown)


def _of_approval(row: Row) -> Shown:
    value = {
        "action_requests": [{"name": row.name, "args": row.arguments, "description": row.why}],
        "review_configs": [{"action_name": row.name, "allowed_decisions": ["approve", "reject"]}],
        "approval": {
            **{name: getattr(row, name) for name in ("role", "roles", "approvers", "approved_by", "already_sent")},
            "expires_at": moment(row.expires_at),
        },
    }
    return Shown(row.path, {"id": row.id, "value": wire.plain(value)})


def _of_question(row: Row) -> Shown:
    schema = {} if row.response_schema is None else {"response_schema": row.response_schema}
    return Shown(f"{row.ns}|{row.task_id}", {"id": row.id, "value": wire.plain(CODEC.unpack(row.value)), **schema})


def _of_doubt(row: Row) -> Shown:
    message = (
        f"{row.name} was sent, and nobody knows yet whether it took effect. The run goes on once the service says "
        f"so, or an operator does at POST /v1/effects/{row.id}/resolve."
    )
    return Shown(row.call_path, {"id": row.id, "value": {"unknown_outcome": row.name, "message": message}})


def _of_rows(approvals: Sequence[Row], questions: Sequence[Row]) -> list[Shown]:
    """A breakpoint has no task, and LangGraph shows no interrupt for one."""
    return [*map(_of_approval, approvals), *(_of_question(row) for row in questions if row.task_id is not None)]


def pending(tx: Tx, run_id: str | None) -> list[Shown]:
    if run_id is None or runs.get(tx, run_id).status != RunStatus.WAITING:
        return []
    asked = _of_rows(records.pending_approvals(tx, run_id), records.pending_questions(tx, run_id))
    return [*asked, *map(_of_doubt, ledger.awaited_by(tx, run_id))]


def past(tx: Tx, thread_id: int, checkpoint_ids: Collection[str]) -> dict[str, list[Shown]]:
    approvals, questions = (records.shown_at(tx, kind, thread_id, checkpoint_ids) for kind in records.DECISIONS)
    return {
        id: _of_rows([row for row in approvals if row.shown_at == id], [row for row in questions if row.shown_at == id])
        for id in {row.shown_at for row in (*approvals, *questions)}
    }


def after_parking(tx: Tx, run: Row, pause: Pause) -> None:
    leg = legs.open_of(tx, run) if run.status == RunStatus.WAITING else None
    if leg is None:
        return
    doubts = ledger.awaited_by(tx, run.id)
    if pause.refused:
        message = f"The graph would not take that answer ({pause.refused[0][1]}). The question is still pending."
        legs.close(tx, leg, LegStatus.ERROR, {"error": {"error": "bad_answer", "message": message}})
    elif len(doubts) == len(pending(tx, run.id)) > 0 and all(it.due_at or it.sender for it in doubts):
        legs.linger(tx, leg, _LINGER_SECONDS)
    else:
        _close(tx, leg)


def stop_lingering(tx: Tx, seen: Row) -> None:
    tx.lock(seen.thread_id)
    leg = legs.find(tx, seen.id)
    if leg is not None and leg.status == LegStatus.OPEN and leg.due_at == seen.due_at:
        _close(tx, leg)


def _close(tx: Tx, leg: Row) -> None:
    shown = {INTERRUPT: [it.interrupt for it in pending(tx, leg.run_id)]}
    modes, last = leg.options["stream_mode"], []
    if "updates" in modes:
        last.append(Part(leg.id, "updates", wire.dumps(shown)))
    if "values" in modes and shown[INTERRUPT]:
        state = from_json(parts.latest(tx, leg, "values") or b"{}")
        last.append(Part(leg.id, "values", wire.dumps({**state, **shown} if isinstance(state, dict) else shown)))
    legs.close(tx, leg, LegStatus.SUCCESS, {"interrupts": shown[INTERRUPT]}, last)
