"""A leg's count of what its run has used, against the run's budget. The ledger counts effects and amounts.

A model call counts from the moment that it is let through, and not when its reply is replayed. Steps and tool
calls are *held* until their task is over: a task that pauses or is killed comes back, and must count only once.

What this cannot see: the tokens of a call that is cut short, and the requests that a client repeats by itself.

A fork begins with what its earlier runs have used. Copies of a thread share `effects` and `amount`, but do not see each
other's later calls. `active_time` stops the step in progress, though a sync node's thread runs on to its end.
"""

import threading
import time
from decimal import Decimal
from typing import Any

from counterfoil.core import budget, limits
from counterfoil.core.budget import Caps, Number
from counterfoil.core.run import Usage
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
        own, self._carried = budgets.usage_in(run.usage), budgets.usage_in(run.carried)
        self._own = dict(vars(own))
        """The fields of the run's `Usage`, which may be ahead of the journal."""
        self._held = {"steps": 0, "tool_calls": 0}
        self._has_new_models = False
        self._models: dict[str, list[str]] = run.models or {}
        self._began = time.monotonic() - own.active_time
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

    def _used(self, name: str) -> Any:
        return self._own[name] + getattr(self._carried, name) + self._held.get(name, 0)

    def _require_one_more(self, name: str) -> None:
        budget.require_room(name, self._limits[name], self._used(name), 1)

    def _require_tokens_and_money(self) -> None:
        if (limit := self._limits["tokens"]) is not None:
            budget.require_room("tokens", limit, self._used("input_tokens") + self._used("output_tokens"))
        if (limit := self._limits["cost"]) is not None:
            budget.require_room("cost", limit, budget.total(self._own["cost"], self._carried.cost))

    def hold(self, name: str, *, regardless: bool) -> None:
        """Reserve one of `steps` or `tool_calls` until its task is over. Raises `Overspent`."""
        with self._lock:
            if not regardless:
                self._require_one_more(name)
            self._held[name] += 1

    def settle(self, **counts: int) -> None:
        with self._lock:
            for name, count in counts.items():
                self._held[name] -= count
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
                self._require_tokens_and_money()
                self._require_one_more("model_calls")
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
        for name, amount in more.items():
            self._own[name] += amount
        if self.budget.model_fields_set:  # The defaults are not worth a write with every commit.
            self._publish()

    def _publish(self) -> None:
        self._own["active_time"] = round(time.monotonic() - self._began, 3)
        with self._journal.adding() as batch:
            batch.usage, batch.models = Usage(**self._own), self._models if self._has_new_models else batch.models
        self._has_new_models = False
