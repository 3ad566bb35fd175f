"""A leg's count of what its run has used, against the run's budget. The ledger counts effects and amounts.

A model call counts from the moment that it is let through, and not when its reply is replayed. Steps and tool
calls are *held* until their task is over: a task that pauses or is killed comes back, and must count only once.

What this cannot see: the tokens of a call that is cut short, and the requests that a client repeats by itself.
"""

import threading
import time
from collections import Counter
from dataclasses import replace
from decimal import Decimal

from counterfoil.core import budget, limits
from counterfoil.core.budget import Caps, Number
from counterfoil.policy.prices import Tokens
from counterfoil.policy.sections import Budget
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import budgets
from counterfoil.store.effects.budgets import Account
from counterfoil.store.runs.journal import Journal
from counterfoil.store.schema import RunRecord


def grants_of(tx: Tx, run: RunRecord, stated: Budget) -> Account | None:
    """Read a run's budget increases for `Meter`, as the run is claimed. Only a budget that asks can have any."""
    return Account(tx, run.tenant, run.lineage, lock=False) if stated.when_spent == "ask" else None


def caps_of(stated: Budget) -> Caps:
    return Caps(stated.effects, stated.amount, stated.tenant_per_day.amount)


class Meter:
    def __init__(self, run: RunRecord, stated: Budget, granted: Account | None, journal: Journal) -> None:
        self.budget, self._journal = stated, journal
        self.caps = caps_of(stated)
        self._limits: dict[str, Number | None] = {
            name: granted.limit(name, getattr(stated, name)) if granted else getattr(stated, name)
            for name in ("model_calls", "tool_calls", "steps", "tokens", "cost", "active_time")
        }
        self._own, self._carried = budgets.usage_in(run.usage), budgets.usage_in(run.carried)
        self._held: Counter[str] = Counter()
        self._more: Counter[str] = Counter()
        """What has been used and is not yet in the journal."""
        self._has_new_models = False
        self._models: dict[str, list[str]] = run.models or {}
        self._began = time.monotonic() - self._own.active_time
        self._lock = threading.Lock()
        journal.queue_usage = self.record  # So active time stays current while a node blocks the event loop.

    @property
    def limits_cost(self) -> bool:
        return self.budget.cost is not None or self.budget.tenant_per_day.cost is not None

    @property
    def states_model_calls(self) -> bool:
        """Return whether the policy limits model calls. The default only stops a loop, and is not worth a commit."""
        return "model_calls" in self.budget.model_fields_set and self.budget.model_calls is not None

    def seconds_left(self) -> float | None:
        limit = self._limits["active_time"]
        return None if limit is None else float(limit) - self._active_time()

    def _active_time(self) -> float:
        return self._carried.active_time + time.monotonic() - self._began

    def require_time(self) -> None:
        if (limit := self._limits["active_time"]) is not None:
            budget.require_room("active_time", limit, Decimal(f"{self._active_time():.3f}"))

    def _require_room(self, name: str, *fields: str, wanted: int = 0) -> None:
        if (limit := self._limits[name]) is None:
            return
        with budget.exactly():
            used = sum(getattr(usage, field) for usage in (self._own, self._carried) for field in fields or [name])
            budget.require_room(name, limit, used + self._held[name] + self._more[name], wanted)

    def hold(self, name: str, *, regardless: bool) -> None:
        """Reserve one of `steps` or `tool_calls` until its task is over. Raises `Overspent`."""
        with self._lock:
            if not regardless:
                self._require_room(name, wanted=1)
            self._held[name] += 1

    def settle(self, **counts: int) -> None:
        with self._lock:
            self._held.subtract(counts)
            self._add(**counts)

    def finish(self, *, settle: bool) -> None:
        """Record the leg's last totals. `settle` counts what is still held too, since it will not be replayed."""
        self.settle(**(self._held if settle else {}))
        self.record()

    def record(self) -> None:
        with self._lock:
            self._publish()

    def reserve_model_call(self, model: str, prompt_hash: str | None, *, regardless: bool) -> None:
        """Count a model call before it is made. Raises `Overspent`."""
        with self._lock:
            if not regardless:
                self._require_room("tokens", "input_tokens", "output_tokens")
                self._require_room("cost")
                self._require_room("model_calls", wanted=1)
            known = self._models.get(model, [])
            is_news = model not in self._models or prompt_hash not in (None, *known)
            if is_news and len(self._models) + sum(map(len, self._models.values())) < limits.PROMPTS:
                self._models = {**self._models, model: [*known, prompt_hash] if prompt_hash else known}
                self._has_new_models = True
            self._add(model_calls=1)

    def add_tokens(self, tokens: Tokens, cost: Decimal) -> None:
        with self._lock, budget.exactly():
            self._add(input_tokens=tokens.input_tokens, output_tokens=tokens.output_tokens, cost=cost)

    def _add(self, **more: int | Decimal) -> None:
        """Add to the counts. The caller holds the lock, so that totals reach the journal in order."""
        self._more.update(more)
        if self.budget.model_fields_set:  # The defaults are not worth a write with every commit.
            self._publish()

    def _publish(self) -> None:
        with budget.exactly():
            totals = {name: getattr(self._own, name) + amount for name, amount in self._more.items()}
        self._own = replace(self._own, **totals, active_time=round(time.monotonic() - self._began, 3))
        self._more.clear()
        with self._journal.adding() as batch:
            batch.usage, batch.models = self._own, self._models if self._has_new_models else batch.models
        self._has_new_models = False
