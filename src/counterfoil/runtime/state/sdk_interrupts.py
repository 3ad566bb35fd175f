"""What a run waits for, as the interrupts that LangGraph's clients know.

They are read from the ledger and never from the checkpoint, where only one pause of a task shows and a
question's id can come back. Each has the id of its approval, question or effect.

A timer, a signal and an accepted effect are no interrupts, since nobody answers them. Nor may their run seem to have
ended, or its caller would go on as if it had paid. So while a run waits for nothing else, its SDK run stays open.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.types import PregelTask

from counterfoil.core import edit
from counterfoil.core.effect import EffectStatus
from counterfoil.core.run import RunStatus
from counterfoil.core.sdk_run import SdkRunStatus
from counterfoil.core.stream import ASLEEP, IN_OUTCOME, Part
from counterfoil.core.values import moment
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.streaming import sdk_json
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import ledger_queries
from counterfoil.store.effects.ledger_queries import CalledEffect
from counterfoil.store.runs import queries, runs, sdk_runs, waits
from counterfoil.store.runs.queries import ApprovalDetails, QuestionDetails
from counterfoil.store.runs.sdk_runs import SdkRun
from counterfoil.store.runs.stops import Pause
from counterfoil.store.schema import RunRecord, filled
from counterfoil.store.streams import stream_parts
from counterfoil.store.waiting.asleep import is_asleep

# A run that waits only for a lookup usually goes on within seconds. Its client should not see it stop for that.
_LINGER_SECONDS = 15.0
# A stream tells of its run's waits each time that it falls asleep, which a thousand timers would make it do as often.
_WAITS_TOLD = 10
# A stream's part holds a copy of up to this many interrupts.
_COPIED = 3


@dataclass(frozen=True)
class Shown:
    path: str
    """A path that holds the ids of the task that paused and of its ancestors."""
    interrupt: dict[str, Any]
    is_approval: bool = False
    asked: Any = None
    """What the graph gave to `interrupt()`, before it was made JSON."""

    @property
    def in_state(self) -> dict[str, Any]:
        """The interrupt as part of a state, whose values have their own JSON form."""
        return self.interrupt if self.asked is None else {**self.interrupt, "value": self.asked}

    @property
    def subgraphs(self) -> list[str]:
        """The namespaces of the subgraphs that it stops. A number after a task marks that task's later subgraph."""
        parts = self.path.split("|")
        return ["|".join(parts[:end]) for end in range(1, len(parts)) if parts[0] and not parts[end].isdigit()]


def in_order(approvals: Sequence[ApprovalDetails]) -> list[ApprovalDetails]:
    """Return approvals as every reply lists them: oldest first, but those of one task together, at each depth.

    A list of decisions is matched to this order, so a stream and a state must not differ in it.
    """
    first: dict[tuple[str, ...], int] = {("",): -1}  # One that has no task is given to the first.

    def place(number: int, row: ApprovalDetails) -> list[int]:
        tasks = tuple(row.path.split("|"))
        return [first.setdefault(tasks[: depth + 1], number) for depth in range(len(tasks))]

    places = {row.id: place(number, row) for number, row in enumerate(approvals)}
    return sorted(approvals, key=lambda row: places[row.id])


def tasks_in_order(tasks: Sequence[PregelTask], shown: Sequence[Shown]) -> list[PregelTask]:
    """Put the tasks that have approvals in the order of those approvals. The others keep their places."""
    ordered = {task.id: task for it in shown if it.is_approval for task in tasks if task.id in it.path}
    following = iter(ordered.values())
    return [next(following) if task.id in ordered else task for task in tasks]


def placed(shown: Sequence[Shown], tasks: Sequence[PregelTask]) -> list[Shown]:
    """Give the first task each interrupt that has none, such as a spent budget, since clients look under tasks."""
    return [replace(it, path=it.path or tasks[0].id) for it in shown] if tasks else list(shown)


def how_to_answer_doubtful(approval: ApprovalDetails) -> str:
    return (
        f"This call of {approval.name} may already have been sent, so no resume decides it. An operator, or a holder "
        f"of its role, answers in the console or at POST /v1/approvals/{approval.id}/same, /approve or /reject."
    )


def _of_approval(row: ApprovalDetails) -> Shown:
    """Return an approval as an interrupt.

    Agent Inbox reads `arguments`, and the other front ends `args`.
    A doubtful call has no `action_requests`, or a stock front end would offer to approve it and hide the doubt.
    """
    allowed = ["approve", "edit", "reject"] if row.editable else ["approve", "reject"]
    asked: dict[str, Any] = {
        "action_requests": [
            {"name": row.name, "args": row.arguments, "arguments": row.arguments, "description": _described(row)}
        ],
        "review_configs": [{"action_name": row.name, "allowed_decisions": allowed}],
    }
    if row.doubt is not None:
        asked = {
            "doubtful_call": row.name,
            "args": row.arguments,
            "message": f"{row.why} {how_to_answer_doubtful(row)}",
        }
    value = {
        **asked,
        "approval": {
            **{name: getattr(row, name) for name in ("role", "roles", "approvers", "approved_by", "already_sent")},
            "expires_at": moment(row.expires_at),
            "summary": row.summary,
            "editable": row.editable or [],
            "asked": row.asked if row.asked != row.arguments else None,
        },
    }
    return Shown(row.path, {"id": row.id, "value": sdk_json.plain(value)}, is_approval=True)


def _described(row: ApprovalDetails) -> str:
    """Return all that a stock front end shows of an approval besides its arguments."""
    text = row.why if row.summary is None else f"{row.summary}\n\n{row.why}"
    if row.asked is not None and (changed := edit.described(row.asked, row.arguments)):
        text += f" An approver changed {changed}."
    return f"{text} You can change {', '.join(row.editable)}." if row.editable else text


def _of_question(row: QuestionDetails) -> Shown:
    schema = {} if row.response_schema is None else {"response_schema": row.response_schema}
    asked = CODEC.unpack(row.value)
    return Shown(f"{row.ns}|{row.task_id}", {"id": row.id, "value": sdk_json.plain(asked), **schema}, asked=asked)


def _of_doubt(row: CalledEffect) -> Shown:
    message = (
        f"{row.name} was sent, and nobody knows yet whether it took effect. The run goes on once the service says "
        f"so, or an operator does at POST /v1/effects/{row.id}/resolve."
    )
    value = {"unknown_outcome": row.name, "attempt": row.attempts, "message": message}
    return Shown(row.call_path, {"id": row.id, "value": value})


def _of_rows(approvals: Sequence[ApprovalDetails], questions: Sequence[QuestionDetails]) -> list[Shown]:
    """Return approvals and questions as interrupts. Like LangGraph, show none for a breakpoint, which has no task."""
    return [
        *map(_of_approval, in_order(approvals)),
        *(_of_question(row) for row in questions if row.task_id is not None),
    ]


def pending(tx: Tx, run_id: str | None) -> list[Shown]:
    if run_id is None or runs.get(tx, run_id).status != RunStatus.WAITING:
        return []
    asked = _of_rows(queries.pending_approvals(tx, run_id), queries.pending_questions(tx, run_id))
    return [*asked, *map(_of_doubt, in_doubt(tx, run_id))]


def in_doubt(tx: Tx, run_id: str) -> list[CalledEffect]:
    """Return the effects that a run waits for, and of which no service has promised an outcome."""
    return [effect for effect in ledger_queries.awaited_by(tx, run_id) if effect.status != EffectStatus.ACCEPTED]


def past(tx: Tx, thread_id: int, checkpoint_ids: Collection[str]) -> dict[str, list[Shown]]:
    approvals = queries.shown_at(tx, ApprovalDetails, thread_id, checkpoint_ids)
    questions = queries.shown_at(tx, QuestionDetails, thread_id, checkpoint_ids)
    return {
        id: _of_rows([row for row in approvals if row.shown_at == id], [row for row in questions if row.shown_at == id])
        for id in checkpoint_ids
    }


def after_parking(tx: Tx, run: RunRecord, pause: Pause) -> None:
    sdk_run = sdk_runs.open_of(tx, run) if run.status == RunStatus.WAITING else None
    if sdk_run is None:
        return
    doubts = in_doubt(tx, run.id)
    if pause.refused:
        message = f"The graph would not take that answer ({pause.refused[0][1]}). The question is still pending."
        sdk_runs.close(tx, sdk_run, SdkRunStatus.ERROR, {"error": {"error": "bad_answer", "message": message}})
    elif not doubts and is_asleep(tx, run.id):
        _tell_of_sleep(tx, sdk_run)
        _stay_open(tx, sdk_run)
    elif doubts and len(doubts) == len(pending(tx, run.id)) and all(it.due_at or it.sender for it in doubts):
        sdk_runs.linger(tx, sdk_run, _LINGER_SECONDS)
    else:
        _close(tx, sdk_run)


def stop_lingering(tx: Tx, seen: SdkRun) -> None:
    tx.lock(seen.thread_id)
    sdk_run = sdk_runs.find(tx, seen.id)
    if sdk_run is None or sdk_run.status != SdkRunStatus.OPEN or sdk_run.due_at != seen.due_at:
        return
    if is_asleep(tx, sdk_run.run_id) and not in_doubt(tx, filled(sdk_run.run_id)):
        _stay_open(tx, sdk_run)
    else:
        _close(tx, sdk_run)


def _stay_open(tx: Tx, sdk_run: SdkRun) -> None:
    """Keep a sleeping run's SDK run open. Look again when an accepted effect becomes unknown, which wakes no run."""
    deadlines = [it.accepted_until for it in ledger_queries.awaited_by(tx, filled(sdk_run.run_id)) if it.accepted_until]
    sdk_runs.linger(tx, sdk_run, max(min(deadlines) - tx.now, 0) + _LINGER_SECONDS if deadlines else None)


def _tell_of_sleep(tx: Tx, sdk_run: SdkRun) -> None:
    told = [
        {"kind": it.kind, "name": it.name, "node": it.node, "until": it.until and moment(it.until)}
        for it in waits.details_of_run(tx, filled(sdk_run.run_id))[:_WAITS_TOLD]
    ]
    stream_parts.add(tx, tx.lock(sdk_run.thread_id), [Part(sdk_run.id, ASLEEP, sdk_json.dumps({"waits": told}))])


def page_of_stream(tx: Tx, thread_id: int, after: int) -> list[Part]:
    """Return a page of a thread's stream, with the interrupts that only their SDK run's outcome holds."""
    page = list(stream_parts.page(tx, thread_id, after))
    for at, part in enumerate(page):
        if part.data == IN_OUTCOME:  # They can fill a page by themselves.
            outcome = filled(sdk_runs.find(tx, part.leg_id)).outcome or {}
            return [*page[:at], part._replace(data=_told(outcome.get("interrupts", [])))]
    return page


def _told(interrupts: list[Any]) -> bytes:
    return sdk_json.dumps({INTERRUPT: interrupts})


def _close(tx: Tx, sdk_run: SdkRun) -> None:
    """End an SDK run that waits. Each graph that stops tells its interrupts, the innermost first."""
    shown = pending(tx, sdk_run.run_id)
    inner: dict[str, list[Any]] = {}
    for it in shown if sdk_run.options["subgraphs"] else ():
        for ns in it.subgraphs:
            inner.setdefault(f"|{ns}", []).append(it.interrupt)
    interrupts = [it.interrupt for it in shown]
    last = [
        Part(sdk_run.id, f"waiting.{mode}{ns}", IN_OUTCOME if len(some) == len(shown) > _COPIED else _told(some))
        for ns, some in [*sorted(inner.items(), key=lambda it: -it[0].count("|")), ("", interrupts)]
        for mode in (("updates", "values") if some else ("updates",))
        if mode in sdk_run.options["stream_mode"]
    ]
    sdk_runs.close(tx, sdk_run, SdkRunStatus.SUCCESS, {"interrupts": interrupts}, last)
