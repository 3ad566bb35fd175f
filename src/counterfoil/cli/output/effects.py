"""Effects as text for people."""

from collections.abc import Sequence

from counterfoil.cli.backends.base import Suggest
from counterfoil.cli.output.terminal import Part, exact, line, quote, status, table, when
from counterfoil.cli.output.wording import hint, policy_name, short
from counterfoil.core.effect import Effect, EffectStatus


def show(effect: Effect, suggest: Suggest) -> None:
    line(f"Effect {short(effect.id)} ", _status(effect), f"  {effect.name} {exact(effect.arguments)}")
    if effect.error:
        quote(effect.error.message)
    if effect.status == EffectStatus.UNKNOWN:
        _advise_on_unknown(effect, suggest)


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
        call = f"{it.name} {exact(it.arguments)}"
        return short(it.id), _status(it), when(it.created_at), policy_name(it.policy_hash), short(it.run_id), call

    table(("ID", "STATUS", "TIME", "POLICY", "RUN", "EFFECT"), map(cells, rows))
