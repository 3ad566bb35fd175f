"""Driving an undo's own run, whose leg passes over a list of effects and runs no graph."""

from dataclasses import dataclass
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config

from counterfoil.core.effect import OPEN, Declined
from counterfoil.core.errors import LegClosed, Problem, Unavailable
from counterfoil.core.run import QuestionStatus
from counterfoil.engine.host import Finished, Host, StopReason
from counterfoil.gate.call import calling_tools
from counterfoil.gate.concurrency import await_thread, setting
from counterfoil.gate.current import using
from counterfoil.gate.host import GraphlessHost, Paused
from counterfoil.gate.leg import Halt, Leg, activated
from counterfoil.gate.undo import steps
from counterfoil.graph.execution import graph_questions
from counterfoil.graph.loading.run_config import Settings
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.effects import ledger, questions
from counterfoil.store.runs.batch import Batch
from counterfoil.store.runs.stops import Pause
from counterfoil.store.schema import QuestionRecord, RunRecord, SdkRunRecord, ThreadRecord, filled
from counterfoil.store.undoing import stuck_undos, undo_runs

_LANDS_LATE = Problem("no_undo", "It had no outcome yet when its run was undone, and nothing is declared to undo it.")


@dataclass(frozen=True)
class UndoProgram:
    host: Host
    version: str | None
    shape: str

    def carry_over(self, run: RunRecord, thread: ThreadRecord) -> Batch:
        return Batch()  # It reads no state, so it goes on under any version of the graph.

    def begin(self, tx: Tx, run: RunRecord, thread: Thread, sdk_run: SdkRunRecord | None) -> "_Driver":
        return _Driver(self.host, run, [q for q in questions.of_run(tx, run.id) if q.status == QuestionStatus.ANSWERED])


@dataclass(frozen=True)
class _Driver:
    host: Host
    run: RunRecord
    answered: list[QuestionRecord]
    """An MCP server can ask a question before it carries out an undo."""

    def context(self) -> Any:
        return self.host.context_of(self.run)

    async def drive(self, leg: Leg, feed: Any) -> StopReason | BaseException:
        leg.host, leg.answers = GraphlessHost(self.run.id), graph_questions.answers_for_services(self.answered)
        config: Any = Settings.unpack(self.run.settings).config_for(leg.current.thread, None)
        with (
            activated(leg),
            using(leg.current),
            leg.tracer.leg.running(),
            calling_tools.only(()),
            setting(var_child_runnable_config, config),  # An undo's body may read `get_config()`, as in the graph.
        ):
            stop = await await_thread(self._undo, leg)
        leg.close(Halt.OVER)
        return leg.closure if isinstance(leg.closure, Problem | BaseException) else stop

    def _undo(self, leg: Leg) -> StopReason | BaseException:
        try:
            steps.Undoing(leg, leg.loop).run(self._with_undos(leg))
            return Finished(None)
        except Declined as refusal:
            return Problem(refusal.code, refusal.message)
        except Unavailable as error:
            return error
        except LegClosed:
            return Halt.HANDED_BACK
        except Paused:
            calls = leg.paused_calls.values()
            asked = [graph_questions.of_service(call.asking, call.site) for call in calls if call.asking]
            return Pause({call.effect_id for call in calls if call.effect_id}, asked, {q.id for q in self.answered})

    def _with_undos(self, leg: Leg) -> list[str]:
        """Return the listed effects that have an undo, and drop the rest. Whoever listed them may have had no code."""
        listed = filled(self.run.undoing)["effects"]
        rows = leg.journal.db.read(lambda tx: [ledger.get(tx, id) for id in listed])
        ids = [step.original.id for step in steps.plan(leg.services.catalog, rows, self.run.id) if step.has_undo]

        def narrow(tx: Tx) -> None:
            for row in rows:
                if row.id not in ids and row.status in OPEN:  # If it fails after all, that takes it out of the inbox.
                    stuck_undos.add(tx, row.id, self.run.id, _LANDS_LATE)
            undo_runs.narrow(tx, self.run, ids)

        if ids != listed:
            leg.transact(narrow)
        return ids

    def drain(self) -> None:
        """Let the leg finish, since its list is one step."""

    def note_stop(self, tx: Tx, run: RunRecord, stop: StopReason) -> None:
        """Add nothing, since it has no SDK run."""
