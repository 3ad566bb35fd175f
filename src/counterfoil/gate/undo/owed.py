"""Keeps track of the undos that earlier attempts of a task made, and that its present attempt has not come back to.

A replay gets the old result of an effect that its task went on to undo. If it then takes another way, as after
`except Exception: undo(); raise` and a retry, it would go on as if that effect stood.

A caller also owes the call of a task or subgraph that undid what the caller, or another of its calls, sent. For what an
earlier step sent, it owes that call if the call used `undo()`, or if the call or the undo answers an error.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

from counterfoil.core.action import Site
from counterfoil.store.schema import UndoListRecord

Debt = UndoListRecord
"""A call of `undo()`. The direct call of an undo is given the same form, with the undo's id as its `call`."""


class OwedUndos:
    def __init__(self, read: Callable[[], Sequence[Debt]] | None) -> None:
        """`read` returns the calls of `undo()` in earlier legs. It is None if there were none."""
        self._read, self.is_in_use = read, read is not None
        self._owed: defaultdict[str, dict[str, Debt]] = defaultdict(dict)
        self._reached: defaultdict[str, set[str]] = defaultdict(set)
        self._lock = threading.Lock()

    @cached_property
    def _lists(self) -> defaultdict[str, dict[str, Debt]]:
        by_scope: defaultdict[str, dict[str, Debt]] = defaultdict(dict)
        for it in self._read() if self._read else ():
            by_scope[it.scope][it.call] = it
        return by_scope

    def begin(self, scope: str) -> None:
        """Note that a task or a tool call begins an attempt."""
        with self._lock:
            self._reached.pop(scope, None)
            self._owed.pop(scope, None)
            if lists := self._lists.get(scope):
                self._owed[scope] = dict(lists)

    def owe(self, debt: Debt) -> None:
        with self._lock:
            self.is_in_use = True
            if debt.call not in self._reached[debt.scope]:
                self._owed[debt.scope][debt.call] = debt

    def reach(self, scope: str, call: str, listed: Debt | None = None) -> None:
        """Note that the present attempt has come to an undo. Every later one has to come to a `listed` one too."""
        with self._lock:
            self.is_in_use = True
            self._reached[scope].add(call)
            self._owed.get(scope, {}).pop(call, None)
            if listed is not None:
                self._lists[scope][call] = listed

    def has_reached(self, scope: str, call: str) -> bool:
        return call in self._reached.get(scope, ())

    def forget(self, debt: Debt) -> None:
        with self._lock:
            for debts in (self._owed, self._lists):
                debts.get(debt.scope, {}).pop(debt.call, None)

    def of(self, scope: str) -> list[Debt]:
        with self._lock:
            return list(self._owed.get(scope, {}).values())

    def above(self, site: Site) -> list[Debt]:
        """Return what the site's own attempt owes, and those of the tasks that called it."""
        with self._lock:
            debts = [debt for owed in self._owed.values() for debt in owed.values()]
        return [it for it in debts if it.scope == site.scope or site.path.startswith(f"{it.path}|")]
