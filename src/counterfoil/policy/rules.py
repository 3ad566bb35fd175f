"""What a policy says of one call of an effect. Every rule that applies counts, and each can only add."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from counterfoil.core.approval import LIFETIME, Deciders
from counterfoil.core.principal import Principal
from counterfoil.policy import conditions
from counterfoil.policy.document import Policy
from counterfoil.policy.sections import Approvals, Rule


@dataclass(frozen=True)
class Ruling:
    denial: str | None = None
    """Why the effect may not be sent. The model is shown this."""
    approval_reason: str | None = None
    deciders: Deciders = field(default_factory=Deciders)
    """Who has to approve, if the policy or anything else asks for an approval."""


def matches(pattern: str, name: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def ruling(
    policy: Policy,
    name: str,
    arguments: Mapping[str, Any],
    principal: Principal,
    within: str = "",
    *,
    tools: Collection[str] = (),
    denials_only: bool = False,
) -> Ruling:
    """Apply the policy's rules to one call, whose `arguments` are JSON data.

    `denials_only` is for the current policy, in a run that began under another.

    A pattern may match `name`, or one of the `tools` through which the effect is called. Only patterns that have
    `within` in them count, and those that are exactly a tool's name.
    """
    applying: list[Rule] = []
    for pattern, rules in policy._ours.effects.items():
        is_match = pattern in tools or (within in pattern and any(matches(pattern, it) for it in (name, *tools)))
        for rule in rules if is_match else ():
            if denials_only and not rule.deny:
                continue
            try:
                if rule.when is None or conditions.holds(rule.when, conditions.variables(arguments, principal)):
                    applying.append(rule)
            except ValueError as error:
                return _denied(f"Its rule for {pattern!r} could not be evaluated: {error}.")
    if denying := next((rule for rule in applying if rule.deny), None):
        return _denied(denying.reason)
    asking = next((rule for rule in applying if rule.asks), None)
    why = None if asking is None else asking.reason or "The policy asks for approval."
    return Ruling(None, why, _deciders(policy, *applying))


def terms_of_grant(policy: Policy) -> tuple[Deciders, float]:
    """Return who may raise a spent budget, and for how many seconds that request stays open."""
    ours = policy._ours
    return replace(_deciders(policy), roles=(ours.budget.role,)), float(ours.approvals.expires or LIFETIME)


def _deciders(policy: Policy, *rules: Rule) -> Deciders:
    every: list[Approvals | Rule] = [*rules, policy._ours.approvals]
    return Deciders(
        roles=tuple(dict.fromkeys(rule.role for rule in every if rule.role)),
        approvers=max(rule.approvers for rule in every),
        self_approval=not any(rule.excludes_requester for rule in every),
    )


def _denied(reason: str | None) -> Ruling:
    return Ruling(denial=f"The policy does not allow this action, so it was not done. {reason or ''}".strip())
