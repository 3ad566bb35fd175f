"""Effects as text for people."""

import shlex
from collections.abc import Sequence

from counterfoil.cli.backends.base import Suggest
from counterfoil.cli.output.terminal import Part, exact, line, quote, status, table, when
from counterfoil.cli.output.wording import hint, policy_name, short
from counterfoil.core.effect import Effect, EffectStatus
from counterfoil.core.run import Run
from counterfoil.core.undo import UndoPlan


def show(effect: Effect, suggest: Suggest) -> None:
    line(f"Effect {short(effect.id)} ", _status(effect), f"  {_call(effect)}")
    if effect.summary:
        quote(effect.summary)
    if effect.error:
        quote(effect.error.message)
    if effect.status == EffectStatus.UNKNOWN:
        _advise_on_unknown(effect, suggest)
    elif effect.status == EffectStatus.ACCEPTED and effect.reference:
        completing = suggest.with_text("complete", effect.reference, "applied", options=("--result", "JSON"))
        hint("If it has happened, and no callback came", completing)


def _call(effect: Effect) -> str:
    """Return the effect's name and arguments, with any edit, its reference, and its link to an undo."""
    asked = effect.asked or {}
    changed = {name: value for name, value in asked.items() if effect.arguments.get(name) != value}
    notes = [
        changed and f"changed from {exact(changed)}",
        effect.reference and f"reference {exact(effect.reference)}",
        effect.undoes and f"undoes {short(effect.undoes)}",
        effect.undone_by and f"undone by {short(effect.undone_by)}",
    ]
    return "  ".join([f"{effect.name} {exact(effect.arguments)}", *(f"({note})" for note in notes if note)])


def standing(run: Run, suggest: Suggest) -> None:
    """Print which effects of a run that has come to a bad end have happened, and have not been undone."""
    own = (it for it in run.effects if it.run_id == run.id and not it.undoes)
    if stand := [it for it in own if it.status == EffectStatus.COMMITTED]:
        line()
        line(("Still standing: ", "bold"), ", ".join(f"{it.name} ({short(it.id)})" for it in stand))
        hint("To see what can be undone", suggest("undo", short(run.id), "--dry-run"))


def plan(it: UndoPlan, id: str, suggest: Suggest) -> None:
    """Print what undoing the run or the effect `id` would do."""
    for step in it.steps:
        line((f"Would send {step.undo} ", "bold"), (exact(step.arguments), "cyan"))
        line(f"  to undo effect {short(step.effect.id)}  {_call(step.effect)}")
        if step.needs_operator:
            line("  Another run was given that effect as a repeat, so this needs an operator.")
    if not it.steps:
        line("Nothing would be undone.")
    for effect in it.without_undo:
        line(("Would still stand: ", "yellow"), f"effect {short(effect.id)}  {_call(effect)}")
    for run_id in it.ends:
        line(("Would fail: ", "yellow"), f"run {short(run_id)}, which relies on what is undone")
    if it.obstacle:
        line((f"It would be refused ({it.obstacle.code}):", "red"))
        quote(it.obstacle.message)
    elif it.steps:
        hint("To do exactly this", suggest("undo", short(id), "--plan", shlex.quote(it.id)))


def _advise_on_unknown(effect: Effect, suggest: Suggest) -> None:
    def resolve(outcome: str, *options: str) -> str:
        return suggest("resolve", short(effect.id), outcome, "--attempt", str(effect.attempts), *options)

    line(f"  It may or may not have happened. Ask the service about the key {effect.idempotency_key}.")
    hint("If it happened", resolve("applied", "--result", "JSON"))
    hint("If not, to send it", resolve("never-applied"))
    hint("If not, to leave it", resolve("declined"))


def _status(effect: Effect) -> Part:
    is_resent = effect.status == EffectStatus.UNKNOWN and effect.attempts > 1
    return (f"unknown (attempt {effect.attempts})", "red") if is_resent else status(effect.status)


def listing(rows: Sequence[Effect]) -> None:
    def cells(it: Effect) -> tuple[Part, ...]:
        policy = policy_name(it.policy_hash)
        return short(it.id), _status(it), when(it.created_at), policy, short(it.run_id), _call(it)

    table(("ID", "STATUS", "TIME", "POLICY", "RUN", "EFFECT"), map(cells, rows))
