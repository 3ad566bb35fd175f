"""Standing in for the services and the time that a run waits for, in a crash test or an eval.

What has been sent is counted from the record, so that a new process goes on where a killed one stopped.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from counterfoil.core.effect import Applied, Declined, Effect, EffectStatus
from counterfoil.core.principal import superuser
from counterfoil.core.run import Run, WaitKind
from counterfoil.runtime.async_app import AsyncApp
from counterfoil.runtime.sync_app import worker_of
from counterfoil.store.db.database import off_loop

Completion = Applied[Any] | Declined

_TIMED = (WaitKind.TIMER, WaitKind.SIGNAL, WaitKind.ACCEPTED_EFFECT)


def declined() -> Declined:
    """Return a refusal that gives no reason, for which the engine has its own words."""
    return Declined("")


@dataclass(frozen=True)
class World:
    signals: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """By name, the values to send, each when the run waits for one."""
    completions: Mapping[str, Sequence[Completion]] = field(default_factory=dict)
    """By the effect's name, how each accepted one ends. The last repeats."""
    on_skip: Callable[[float], None] = lambda _: None
    """This is told how far ahead the database's clock is about to be."""

    async def move(self, app: AsyncApp, run: Run) -> bool:
        """Send something that the run waits for, or else skip to its next deadline. Return whether either could be."""
        by = superuser("service", run.tenant)
        events = await app.events(run.thread, by=by)
        for name in (str(it.name) for it in run.waits if it.kind == WaitKind.SIGNAL and it.name in self.signals):
            sent = sum(it.kind == "signal.received" and it.data["signal"] == name for it in events)
            if sent < len(self.signals[name]):
                await app.signal(run.thread, name, self.signals[name][sent], by=by)
                return True
        for effect in (it for it in run.effects if it.status == EffectStatus.ACCEPTED and it.name in self.completions):
            await app.complete(str(effect.idempotency_key), self._completion_of(effect, run), by=by)
            return True
        if deadlines := [it.until for it in run.waits if it.kind in _TIMED and it.until]:
            await self._skip_to(app, min(deadlines))
        return bool(deadlines)

    def _completion_of(self, effect: Effect, run: Run) -> Completion:
        script = self.completions[effect.name]
        accepted = [it.id for it in run.effects if it.name == effect.name and it.reference is not None]
        return script[min(accepted.index(effect.id), len(script) - 1)]

    async def _skip_to(self, app: AsyncApp, deadline: datetime) -> None:
        db = worker_of(app).db
        skipped = db.clock_offset.seconds + max(deadline.timestamp() - await off_loop(db.read, lambda tx: tx.now), 0)
        self.on_skip(skipped)
        db.clock_offset.seconds = skipped
        await app.recover()
