"""Checking an approver's change before it is recorded, so that a bad one costs nothing."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from counterfoil.core import edit
from counterfoil.core.action import Action, stored_arguments
from counterfoil.core.approval import ApprovalStatus
from counterfoil.core.budget import Overspent
from counterfoil.core.errors import CounterfoilError, InvalidInput, Unavailable
from counterfoil.core.principal import Principal
from counterfoil.core.run import Run
from counterfoil.engine.worker import Worker
from counterfoil.gate.call import calling_tools, edited
from counterfoil.gate.call.checks import Checks
from counterfoil.gate.concurrency import await_thread
from counterfoil.gate.current import using
from counterfoil.gate.declare.definition import Definition, Loop
from counterfoil.gate.declare.parameters import Given
from counterfoil.gate.usage.budget_meter import caps_of
from counterfoil.store.effects import approvals, budgets, edits, ledger
from counterfoil.store.runs import runs
from counterfoil.store.runs.queries import ApprovalDetails
from counterfoil.store.schema import ApprovalRecord, filled


@dataclass(frozen=True)
class Change:
    values: dict[str, Any]
    """The arguments that differ from those that the approval shows."""
    checked: Action | None = None
    """None where this process lacks the effect's code. The run then checks them, and asks again if they fail."""


async def change_of(worker: Worker[Any], seen: ApprovalDetails, by: Principal, arguments: object) -> Change | None:
    """Return what `arguments` changes in an approval, or None if nothing. Await it on the loop of the effect's code."""
    if not isinstance(arguments, Mapping) or not all(isinstance(name, str) for name in arguments):
        raise InvalidInput(f'`arguments` must be new values by name, such as {{"cents": 90}}. Got {arguments!r:.80}.')
    values = edit.changes(seen.arguments, stored_arguments(dict(arguments)))
    if not values or seen.status != ApprovalStatus.PENDING:
        return None
    edits.require_editable(seen, values)
    approvals.require_not_requester(by, seen)
    whole = stored_arguments(seen.arguments | values)
    return Change(values, await await_thread(_checked, worker, seen, whole, asyncio.get_running_loop()))


def _checked(worker: Worker[Any], seen: ApprovalDetails, arguments: dict[str, Any], loop: Loop) -> Action | None:
    effect, run = worker.db.read(lambda tx: (ledger.get(tx, filled(seen.effect_id)), runs.get(tx, seen.run_id)))
    definition = worker.host.catalog.find(effect)
    if definition is None or definition.is_transient or definition.undoes is not None:
        return None
    if (asked := _restored(definition, effect.first_arguments)) is None:
        return None
    current = worker.services.current_of(run.id)
    stated = current.policy._ours.budget
    checks = Checks(current, caps_of(stated), worker.policy, definition, loop)
    try:
        with using(current), calling_tools.only(seen.tools or ()):
            action, _ = edited.checked(checks, effect, asked, arguments)
        if stated.when_spent == "fail":
            worker.db.write(partial(budgets.Charge, run=run, caps=action.caps, size=action.size))
    except Unavailable:
        raise
    except Exception as error:
        if not isinstance(error, CounterfoilError | Overspent) and worker.host.at_hand(run) is None:
            return None  # Without its graph, an option may lack the context that it reads.
        raise edited.refusal_of(error) from None
    return action


def _restored(definition: Definition, stored: dict[str, Any]) -> Given | None:
    """Return a call's arguments from the ledger, or None if they do not come back as they were."""
    try:
        typed = definition.parameters.restore(stored)
    except InvalidInput:
        return None
    return Given(typed, {}) if stored_arguments(typed) == stored else None


def require_kept(run: Run, approval: ApprovalRecord) -> None:
    """Raise if the run's own check has taken back the change for which this approval was made."""
    for pending in run.approvals:
        if pending.replaces == approval.id and pending.why.startswith(edit.REFUSED):
            raise InvalidInput(f"{pending.why} It waits as approval {pending.id}.", code="edit_refused")
