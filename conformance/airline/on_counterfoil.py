"""The agent on Counterfoil, through the public API alone."""

import time
import uuid
from dataclasses import dataclass
from typing import Any

from langchain.tools import ToolRuntime

from conformance.airline import tools
from conformance.airline.desk import Record
from conformance.airline.recordings import Turn, is_decline
from conformance.airline.replay import Replay, transcript
from counterfoil import App, Applied, Declined, NeverApplied, Principal, current, effect

# On PostgreSQL every restart waits this long for the dead worker's lease. There is no rival to lose it to.
_LEASE = 0.5
# For a run that waits on an unknown effect. The lookup comes round several times in this long.
_PATIENCE = 20


@dataclass(frozen=True)
class Options:
    db: str
    tenant: str
    """New for each replay, so that a database can be used again."""
    effects: bool = True


class CounterfoilDesk:
    def __init__(self, options: Options, replay: Replay) -> None:
        self._replay = replay
        self._customer = Principal("customer", tenant=options.tenant)
        self._supervisor = Principal("supervisor", tenant=options.tenant, roles={"supervisor"})
        if options.effects:
            gate = effect(key=None, approve=True, role="supervisor", lookup=self._look_up)
            writing = [gate(function) for function in tools.writing(self._send)]
        else:
            writing = tools.writing(self._send_ungated)
        self._app = App(replay.agent(writing), options.db, lease=_LEASE)

    def _send(self, runtime: ToolRuntime, tool: str, **arguments: Any) -> str:
        return _unless_declined(self._replay.send(runtime, tool, arguments, current().idempotency_key))

    def _send_ungated(self, runtime: ToolRuntime, tool: str, **arguments: Any) -> str:
        return self._replay.send(runtime, tool, arguments, uuid.uuid4().hex)

    def _look_up(self) -> Applied[str] | NeverApplied:
        result = self._replay.airline.outcome(current().idempotency_key)
        return NeverApplied() if result is None else Applied(_unless_declined(result))

    def serve(self, turn: Turn) -> None:
        # This is all the recovery there is: the same request id carries on the run of a dead process.
        run = self._app.start(turn.input, by=self._customer, thread=turn.conversation, request_id=turn.id)
        deadline = time.monotonic() + _PATIENCE
        while run.status == "waiting" and (run.approvals or time.monotonic() < deadline):
            if run.approvals:
                self._replay.before_approving(run.output["messages"])
                self._app.approve(run.approvals[0].id, by=self._supervisor)
            else:
                time.sleep(0.1)
                self._app.recover()
            run = self._app.run(run.id, by=self._customer)
        if run.status != "succeeded":
            raise RuntimeError(f"The run of {turn.id} is {run.status}. {run.error or ''}")

    def record(self, conversation: str) -> Record:
        app, by = self._app, self._customer
        runs = app.runs(by=by, thread=conversation)
        approvals = app.approvals(by=by, thread=conversation)
        effects = app.effects(by=by, thread=conversation)
        return Record(
            transcript(runs[0].output["messages"]),
            [(a.effect, a.arguments) for a in reversed(approvals) if a.status == "used"],
            [f"a run is {run.status}" for run in runs if run.status != "succeeded"]
            + [f"an approval is {a.status}" for a in approvals if a.status != "used"]
            + [f"an effect is {e.status}" for e in effects if e.status not in ("committed", "failed")],
        )

    def close(self) -> None:
        self._app.close()


def _unless_declined(result: str) -> str:
    if is_decline(result):
        raise Declined(result)
    return result
