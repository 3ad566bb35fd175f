"""The commands that undo from outside a run: `undo`, and `dismiss` for one that is stuck."""

from contextlib import suppress
from typing import Annotated

from typer import Argument, Option

from counterfoil.cli.backends.base import Backend, Found
from counterfoil.cli.commands.run_actions import report
from counterfoil.cli.exits import Code
from counterfoil.cli.options import Anywhere, Driving, EffectId, Json, Reason
from counterfoil.cli.output import documents, effects, terminal
from counterfoil.cli.output.wording import short
from counterfoil.core.errors import InvalidInput, NotFound


def undo(
    id: Annotated[str, Argument(metavar="ID", help="A run's or an effect's id, or the start of it.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be sent, and change nothing.")] = False,
    plan: Annotated[
        str | None, Option(metavar="ID", help="The plan that --dry-run showed. Refused if it has changed.")
    ] = None,
    reason: Reason = None,
    *,
    scope: Driving,
    as_json: Json = False,
) -> Code:
    """Undo one effect, or all of a run's, newest first."""
    backend = scope.backend()
    target = _run_or_effect(backend, id)
    if not dry_run:
        return report(backend, backend.undo(target, plan, reason), as_json)
    planned = backend.undo_plan(target)
    if as_json:
        documents.emit(documents.document(planned))
    else:
        effects.plan(planned, target.id, backend.suggest)
    return Code.DONE


def _run_or_effect(backend: Backend, prefix: str) -> Found:
    found = []
    for kind in ("run", "effect"):
        with suppress(NotFound):
            found.append(backend.find(kind, prefix))
    if len(found) > 1:
        fits = " and ".join(f"the {it.kind} {it.id}" for it in found)
        raise InvalidInput(f"{prefix!r} fits {fits}. Give more of the id.", code="ambiguous_id")
    if not found:
        raise NotFound(f"There is no run or effect {prefix!r:.80}. Check the id, the tenant and the database.")
    return found[0]


def dismiss(id: EffectId, reason: Reason = None, *, scope: Anywhere, as_json: Json = False) -> None:
    """Take a stuck undo out of the inbox. Its effect still stands."""
    backend = scope.backend()
    effect = backend.find("effect", id)
    backend.dismiss(effect, reason)
    if as_json:
        documents.emit({"effect_id": effect.id})
    else:
        terminal.line(f"Dismissed. Effect {short(effect.id)} still stands.")
