"""Standing in for the people whom a run waits for, in a crash test or an eval."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from counterfoil.core.approval import Approval
from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import superuser
from counterfoil.core.run import Question, Run, RunStatus
from counterfoil.runtime.async_app import AsyncApp


class Unanswered(InvalidInput):
    code = "unanswered"


@dataclass(frozen=True)
class People:
    approves: Callable[[Approval], bool]
    approves_call: Callable[[str], bool]
    """Decides for LangChain's own approval middleware, given the tool's name."""
    answers: Sequence[Any] = ()
    """The answers to the graph's other questions, in order."""

    async def carry_on(self, app: AsyncApp, run: Run) -> Run:
        """Take the run to its end, or to what only a real person can judge: an unknown effect or a doubtful call."""
        while run.status == RunStatus.WAITING:
            if approval := next((it for it in run.approvals if not it.doubtful), None):
                by = superuser(f"approver-{len(approval.approved_by) + 1}", run.tenant)
                run = await (app.approve if self.approves(approval) else app.reject)(approval.id, by=by)
            elif run.questions:
                run = await self._answer(app, run, run.questions[0])
            else:
                break
        return run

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
