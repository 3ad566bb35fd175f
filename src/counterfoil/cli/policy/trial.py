"""`policy try`: each effect in the ledger, decided again under another policy.

The rules are evaluated as the gate evaluates them, on the stored arguments and requester. What the code asked for
is read off the ledger, since its `approve` and `authorize` functions need a run. Budgets are not replayed.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal

from counterfoil.cli.policy import declared
from counterfoil.cli.workspace import Workspace
from counterfoil.core import budget, principal
from counterfoil.core.approval import Deciders
from counterfoil.core.effect import EffectStatus, Ending
from counterfoil.core.errors import InvalidInput
from counterfoil.gate.definition import Definition
from counterfoil.policy import rules
from counterfoil.policy.document import Policy
from counterfoil.policy.source import restored
from counterfoil.store import ledger, policies
from counterfoil.store.database import Database
from counterfoil.store.transaction import Row

log = logging.getLogger("counterfoil")

# Each page is a short transaction of its own, and all that is held in memory.
PAGE = 200

Kind = Literal["free", "approval", "denied"]
Change = Literal["stricter", "looser", "other_approvers"]

_STRICTNESS: list[Kind] = ["free", "approval", "denied"]


@dataclass(frozen=True)
class Decision:
    kind: Kind
    why: str | None = None
    deciders: Deciders | None = None
    by_code: bool = False
    """It is the code's doing, so no policy takes it away."""
    code_may_ask: bool = False
    """The call was denied before the code's `approve` had a say."""


@dataclass(frozen=True)
class Case:
    effect: Row
    approval: Row | None
    was: Decision
    would: Decision

    @property
    def change(self) -> Change | None:
        old, new = self.was.deciders, self.would.deciders
        if rise := _STRICTNESS.index(self.would.kind) - _STRICTNESS.index(self.was.kind):
            return "stricter" if rise > 0 else "looser"
        if old is None or new is None or (_covers(old, new) and _covers(new, old)):
            return None
        return "stricter" if _covers(new, old) else "looser" if _covers(old, new) else "other_approvers"


def _covers(one: Deciders, other: Deciders) -> bool:
    """It asks for all that the other does."""
    has_roles = set(one.roles) >= set(other.roles)
    return has_roles and one.approvers >= other.approvers and one.self_approval <= other.self_approval


@contextmanager
def held(space: Workspace, policy: Policy) -> Iterator[Iterator[Case]]:
    """Newest first."""
    if space.is_new_project:
        yield iter(())
        return
    with space.database() as db:
        # As a run would have it, since the order of its rules decides which reason is given.
        yield _cases(db, space.by.tenant, restored(policy._pinned), _declared(space))


def _declared(space: Workspace) -> Mapping[str, Definition]:
    try:
        return declared.effects_of(space.required_project())
    except InvalidInput as error:
        log.warning("A role that the code names is shown only where the ledger has it. %s", error)
        return {}


def _cases(db: Database, tenant: str, policy: Policy, code: Mapping[str, Definition]) -> Iterator[Case]:
    @lru_cache(maxsize=64)
    def pinned(hash: str) -> Policy:
        return restored(db.read(lambda tx: policies.find(tx, tenant, hash)))

    last = None
    while page := db.read(partial(policies.ruled_on, tenant=tenant, after=last, limit=PAGE)):
        approvals, last = db.read(partial(policies.first_approvals, of=page)), page[-1]
        for effect in page:
            approval = approvals.get(effect.id)
            was = _as_it_was(effect, approval)
            yield Case(effect, approval, was, _under(policy, effect, approval, was, code.get(effect.name), pinned))


def _as_it_was(effect: Row, approval: Row | None) -> Decision:
    if (effect.status, effect.ending) == (EffectStatus.ABANDONED, Ending.DENIED):
        return Decision("denied", effect.error["message"], by_code=effect.error["message"] == ledger.DENIAL)
    if approval is None:
        return Decision("free")
    deciders = Deciders(tuple(approval.roles), approval.approvers, approval.self_approval)
    return Decision("approval", approval.why, deciders)


def _under(
    policy: Policy,
    effect: Row,
    approval: Row | None,
    was: Decision,
    definition: Definition | None,
    pinned: Callable[[str], Policy],
) -> Decision:
    if was.by_code:
        return was
    requester = principal.restored(effect.requester, effect.tenant, effect.roles)
    call = effect.name, effect.arguments if effect.facts is None else effect.facts, requester
    ruled = rules.ruling(policy, *call)
    if denial := ruled.denial or _unmeasured(policy, effect, definition):
        return Decision("denied", denial)
    role, asked = definition.role if definition else None, None
    if approval is not None:
        # The gate gives the code's reason ahead of the policy's, and the code's role first.
        old = rules.ruling(pinned(effect.policy_hash), *call)
        asked = None if approval.why == old.approval_reason else approval.why
        role = approval.role if approval.role == role or approval.role not in old.deciders.roles else None
    is_untold = was.kind == "denied" and approval is None
    if is_untold and definition and definition._approve is True:
        asked = definition.approval_reason({}, None)
    if why := asked or ruled.approval_reason:
        return Decision("approval", why, ruled.deciders.with_role(role), by_code=asked is not None)
    return Decision("free", code_may_ask=is_untold and not (definition and definition._approve is False))


def _unmeasured(policy: Policy, effect: Row, definition: Definition | None) -> str | None:
    """The one denial that comes from a budget."""
    limits = policy._ours.budget.amount, policy._ours.budget.tenant_per_day.amount
    has_amount = effect.amount is not None or (definition is not None and definition.has_amount)
    if has_amount and limits != (None, None) and budget.size_of(effect.amount) is None:
        return f"Spending is limited, and the amount {effect.amount!r:.80} is not a number."
    return None
