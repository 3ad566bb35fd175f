"""Standing in for the people whom a run waits for, in a crash test or an eval."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from counterfoil.core.approval import Approval
from counterfoil.core.effect import EffectStatus
from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import superuser
from counterfoil.core.run import Question, Run, RunStatus
from counterfoil.runtime.async_app import AsyncApp
from counterfoil.testing.world import World


class Unanswered(InvalidInput):
    code = "unanswered"


@dataclass(frozen=True)
class People:
    approves: Callable[[Approval], bool]
    approves_call: Callable[[str], bool]
    """Decides for LangChain's own approval middleware, given the tool's name."""
    answers: Sequence[Any] = ()
    """The answers to the graph's other questions, in order."""
    edits: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By the effect's name, the arguments that its approvers change."""

    async def carry_on(self, app: AsyncApp, run: Run, world: World) -> Run:
        """Take the run to its end, or as far as it goes without a real person or a signal that `world` lacks."""
        while run.status == RunStatus.WAITING:
            if approval := next((it for it in run.approvals if not it.doubtful), None):
                run = await self._decide(app, run, approval)
            elif run.questions:
                run = await self._answer(app, run, run.questions[0])
            elif _is_in_doubt(run) or not await world.move(app, run):
                break
            else:
                run = await app.run(run.id, by=superuser("observer", run.tenant))
        return run

    async def _decide(self, app: AsyncApp, run: Run, approval: Approval) -> Run:
        by = superuser(f"approver-{len(approval.approved_by) + 1}", run.tenant)
        if not self.approves(approval):
            return await app.reject(approval.id, by=by)
        edit = self.edits.get(approval.effect) if approval.asked is None else None
        return await app.approve(approval.id, by=by, arguments=edit and dict(edit))

    async def _answer(self, app: AsyncApp, run: Run, question: Question) -> Run:
        value, given = question.value if isinstance(question.value, dict) else {}, superuser("answerer", run.tenant)
        if "action_requests" in value:
            kinds = ("approve" if self.approves_call(it["name"]) else "reject" for it in value["action_requests"])
            answer = {"decisions": [{"type": kind} for kind in kinds]}
            return await app.answer(question.id, answer, by=superuser("approver-1", run.tenant))
        if value and value.keys() <= {"before", "after"}:
            return await app.answer(question.id, by=superuser("approver-1", run.tenant))
        # Counted from the record, so that a new process goes on where a killed one stopped.
        events = await app.events(run.thread, by=given)
        used = sum(it.kind == "question.answered" and it.data["by"] == given.id for it in events)
        if used >= len(self.answers):
            raise Unanswered(f"The node {question.node!r} asks {question.value!r:.200}, and no answer is left for it.")
        return await app.answer(question.id, self.answers[used], by=given)


def _is_in_doubt(run: Run) -> bool:
    """Return whether the run needs a real person. Skipping time would then expire what they are to decide."""
    return bool(run.approvals) or any(it.status == EffectStatus.UNKNOWN for it in run.effects)
