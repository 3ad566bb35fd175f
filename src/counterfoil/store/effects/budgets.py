"""What has been used of the budgets, and what people have granted.

A run's own counters are on its row. Only its leg writes them, and as totals, so a commit that is made twice adds
nothing. What several threads draw on is in an account, which is locked while it is checked and charged.
"""

from dataclasses import asdict
from decimal import Decimal
from typing import Any

from sqlalchemy import bindparam, select

from counterfoil.core import budget
from counterfoil.core.budget import Caps, Number, Spent
from counterfoil.core.run import Usage
from counterfoil.core.values import moment
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.schema import EffectRecord, RunRecord, runs, spending

GATE_FAILURES = "gate_failures"
"""The name of the account that counts gate failures, by contract."""

_IS_IT = (spending.c.tenant == bindparam("of"), spending.c.account == bindparam("name"))
_READ = Prepared(select(spending).where(*_IS_IT))
_LOCK = Prepared(_READ.statement.with_for_update(key_share=True))
_SAVE = Prepared(spending.update().where(*_IS_IT))
_OF_LINEAGE = select(runs.c.usage).where(
    runs.c.thread_id.in_(bindparam("family", expanding=True)), runs.c.lineage == bindparam("lineage")
)


class Account:
    def __init__(self, tx: Tx, tenant: str, name: str, *, lock: bool = True) -> None:
        self._tx, self._tenant, self.name = tx, tenant, name
        row = tx.first(_LOCK if lock else _READ, of=tenant, name=name)
        self._is_new = row is None
        self._used: dict[str, Any] = row.used if row else {}
        self._raised: dict[str, Any] = row.raised if row else {}

    def used(self, name: str) -> Decimal:
        return Decimal(self._used.get(name, 0))

    def limit(self, name: str, stated: Number | None) -> Decimal | None:
        return None if stated is None else max(Decimal(stated), Decimal(self._raised.get(name, 0)))

    def require_room(self, name: str, stated: Number | None, wanted: Number = 0) -> None:
        date = self.name if name.startswith("tenant_") else None
        budget.require_room(name, self.limit(name, stated), self.used(name), wanted, date)

    def add(self, /, **amounts: int | Decimal) -> None:
        self._used |= {name: budget.plain(budget.total(self.used(name), amount)) for name, amount in amounts.items()}
        self._save()

    def raise_limit(self, name: str, to: Any) -> None:
        """Raise a limit to a level, not by a step, so that ten runs which ask for one day's limit raise it once."""
        self._raised[name] = str(self.limit(name, to))
        self._save()

    def _save(self) -> None:
        values = {"used": self._used, "raised": self._raised}
        if self._is_new:  # Whoever loses the race for this key runs their transaction again.
            self._tx.append(spending, [{"tenant": self._tenant, "account": self.name, **values}])
        else:
            self._tx.execute(_SAVE, of=self._tenant, name=self.name, **values)
        self._is_new = False


def day(tx: Tx) -> str:
    return moment(tx.now).date().isoformat()


def today(tx: Tx, tenant: str, *, lock: bool = True) -> Account:
    return Account(tx, tenant, day(tx), lock=lock)


def count_gate_failure(tx: Tx, tenant: str, contract: str) -> None:
    Account(tx, tenant, GATE_FAILURES).add(**{contract: 1})


class Charge:
    """One effect's claim on its budgets. Raises `Overspent` if there is no room for it."""

    def __init__(self, tx: Tx, run: RunRecord, caps: Caps, size: Decimal) -> None:
        self._size, self._ours = size, Account(tx, run.tenant, run.lineage)
        self._ours.require_room("effects", caps.effects, 1)
        self._day = today(tx, run.tenant) if size else None
        if self._day is not None:
            self._ours.require_room("amount", caps.amount, size)
            self._day.require_room("tenant_amount", caps.tenant_amount, size)

    def make(self) -> list[str] | None:
        """Charge the accounts, and return what `release` needs to undo that."""
        self._ours.add(effects=1, amount=self._size)
        if self._day is None:
            return None
        self._day.add(tenant_amount=self._size)
        return [self._ours.name, self._day.name, str(self._size)]


def expect_charge(tx: Tx, run: RunRecord) -> None:
    """Say that a `Charge` is to come. The name of the day's account depends on a time that is yet to be read."""
    tx.expect(_LOCK, of=run.tenant, name=run.lineage)


def release(tx: Tx, effect: EffectRecord) -> None:
    """Give back the amount of an effect that certainly did not happen.

    It still counts as an effect, or a loop of refusals would never end.
    """
    if effect.charge is not None:
        lineage, date, size = effect.charge
        Account(tx, effect.tenant, lineage).add(amount=Decimal(size).copy_negate())
        Account(tx, effect.tenant, date).add(tenant_amount=Decimal(size).copy_negate())


def grant(tx: Tx, run: RunRecord, request: dict[str, Any]) -> None:
    Account(tx, run.tenant, request.get("day", run.lineage)).raise_limit(request["budget"], request["new_limit"])


def was_raised(tx: Tx, run: RunRecord, spent: Spent) -> bool:
    """Return whether a limit has been raised since it was met. A leg goes by the limits with which it began."""
    return Account(tx, run.tenant, spent.day or run.lineage, lock=False).limit(spent.name, spent.limit) != spent.limit


def usage_in(stored: dict[str, Any] | None) -> Usage:
    return Usage(**{**stored, "cost": Decimal(stored["cost"])}) if stored else Usage()


def _stored(usage: Usage) -> dict[str, Any]:
    return {**vars(usage), "cost": budget.plain(usage.cost)}


def record(tx: Tx, thread: Thread, run_id: str, usage: Usage, models: dict[str, list[str]] | None) -> None:
    if usage.cost and (more := budget.total(usage.cost, usage_in(tx.get(runs, run_id).usage).cost.copy_negate())):
        today(tx, thread.tenant).add(tenant_cost=more)
    tx.change(runs, run_id, usage=_stored(usage), **({} if models is None else {"models": models}))


def carried(tx: Tx, thread: Thread, lineage: str) -> dict[str, Any]:
    """Return what a lineage has used so far, for a run that joins it."""
    rows = tx.all(_OF_LINEAGE, family=thread.family, lineage=lineage)
    earlier = [asdict(usage_in(row.usage)) for row in rows]
    with budget.exactly():
        totals: dict[str, Any] = {name: sum(usage[name] for usage in earlier) for name in asdict(Usage())}
    return _stored(Usage(**totals))
