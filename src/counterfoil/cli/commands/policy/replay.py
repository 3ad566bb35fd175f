"""`policy try`: each effect in the ledger, decided again under another policy.

The rules are evaluated as the gate evaluates them, on the stored arguments and requester. What the code asked for
is read off the ledger, since its `approve` and `authorize` functions need a run. Budgets are not replayed.
The ledger does not say through which tool an effect was called, so the rules of each tool that calls it count.
"""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal

from counterfoil.cli.backends.workspace import Workspace
from counterfoil.cli.commands.policy import declared_effects
from counterfoil.core import budget, principal
from counterfoil.core.approval import Deciders
from counterfoil.core.effect import EffectStatus, Ending
from counterfoil.core.errors import InvalidInput
from counterfoil.gate.declare.definition import Definition
from counterfoil.policy import rules
from counterfoil.policy.document import Policy
from counterfoil.policy.source import restored
from counterfoil.runtime.declared import Declared
from counterfoil.store.db.database import Database
from counterfoil.store.effects import ledger
from counterfoil.store.runs import policies
from counterfoil.store.runs.policies import RuledEffect
from counterfoil.store.schema import ApprovalRecord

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
    """Whether the effect's code made the decision, so that no policy can take it away."""
    code_may_ask: bool = False
    """Whether the call was denied before the code's `approve` had a say."""


@dataclass(frozen=True)
class Case:
    effect: RuledEffect
    approval: ApprovalRecord | None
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
    """Return whether `one` requires at least all that `other` does."""
    has_roles = set(one.roles) >= set(other.roles)
    return has_roles and one.approvers >= other.approvers and one.self_approval <= other.self_approval


@contextmanager
def held(space: Workspace, policy: Policy) -> Iterator[Iterator[Case]]:
    """Open the ledger and yield its effects, newest first, each decided again under `policy`."""
    if space.is_new_project:
        yield iter(())
        return
    with space.database() as db:
        # As a run would have it, since the order of its rules decides which reason is given.
        yield _cases(db, space.by.tenant, restored(policy._pinned), _declared(space))


def _declared(space: Workspace) -> Declared:
    try:
        return declared_effects.effects_of(space.required_project())
    except InvalidInput as error:
        log.warning("A role that the code names is shown only where the ledger has it. %s", error)
        log.warning("Rules that name a tool in place of its effect are left out.")
        return Declared({})


def _cases(db: Database, tenant: str, policy: Policy, code: Declared) -> Iterator[Case]:
    @lru_cache(maxsize=64)
    def pinned(hash: str) -> Policy:
        return restored(db.read(lambda tx: policies.find(tx, tenant, hash)))

    last, tools_of = None, lru_cache(code.tools_of)
    while page := db.read(partial(policies.ruled_on, tenant=tenant, after=last, limit=PAGE)):
        approvals, last = db.read(partial(policies.first_approvals, of=page)), page[-1]
        for effect in page:
            approval = approvals.get(effect.id)
            was = _as_it_was(effect, approval)
            definition, tools = code.effects.get(effect.name), tools_of(effect.name)
            yield Case(effect, approval, was, _under(policy, effect, approval, was, definition, tools, pinned))


def _as_it_was(effect: RuledEffect, approval: ApprovalRecord | None) -> Decision:
    if (effect.status, effect.ending) == (EffectStatus.ABANDONED, Ending.DENIED):
        return Decision("denied", effect.problem.message, by_code=effect.problem.message == ledger.DENIAL)
    if approval is None:
        return Decision("free")
    deciders = Deciders(tuple(approval.roles), approval.approvers, approval.self_approval)
    return Decision("approval", approval.why, deciders)


def _under(
    policy: Policy,
    effect: RuledEffect,
    approval: ApprovalRecord | None,
    was: Decision,
    definition: Definition | None,
    tools: Collection[str],
    pinned: Callable[[str], Policy],
) -> Decision:
    if was.by_code:
        return was
    requester = principal.restored(effect.requester, effect.tenant, effect.roles)
    call = effect.name, effect.arguments if effect.facts is None else effect.facts, requester
    ruled = rules.ruling(policy, *call, tools=tools)
    if denial := ruled.denial or _unmeasured(policy, effect, definition):
        return Decision("denied", denial)
    role, asked = definition.role if definition else None, None
    if approval is not None:
        # The gate gives the code's reason ahead of the policy's, and the code's role first.
        old = rules.ruling(pinned(effect.policy_hash), *call, tools=tools)
        asked = None if approval.why == old.approval_reason else approval.why
        role = approval.role if approval.role == role or approval.role not in old.deciders.roles else None
    is_untold = was.kind == "denied" and approval is None
    if is_untold and definition and definition._approve is True:
        asked = definition.approval_reason({}, None)
    if why := asked or ruled.approval_reason:
        return Decision("approval", why, ruled.deciders.with_role(role), by_code=asked is not None)
    return Decision("free", code_may_ask=is_untold and not (definition and definition._approve is False))


def _unmeasured(policy: Policy, effect: RuledEffect, definition: Definition | None) -> str | None:
    """Return the denial for an amount that is not a number, which is the only denial that comes from a budget."""
    limits = policy._ours.budget.amount, policy._ours.budget.tenant_per_day.amount
    has_amount = effect.amount is not None or (definition is not None and definition.has_amount)
    if has_amount and limits != (None, None) and budget.size_of(effect.amount) is None:
        return f"Spending is limited, and the amount {effect.amount!r:.80} is not a number."
    return None
