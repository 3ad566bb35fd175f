"""Checks a call against its effect's options and the policy. User code runs here, so no transaction is open."""

import math
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from counterfoil.core import budget
from counterfoil.core.action import Action, digest_of, facts_in
from counterfoil.core.budget import Caps
from counterfoil.core.keys import Key
from counterfoil.gate.call import calling_tools, disabled_effects
from counterfoil.gate.current import Current
from counterfoil.gate.declare.definition import Definition, Loop
from counterfoil.gate.declare.parameters import Given
from counterfoil.gate.undo.original import Original
from counterfoil.policy import rules
from counterfoil.policy.source import Source


@dataclass(frozen=True)
class Checks:
    current: Current
    caps: Caps
    policies: Source
    definition: Definition
    loop: Loop
    original: Original | None = None
    """Set if the effect is an undo."""

    def action(self, key: Key | None, given: Given, stored: dict[str, Any]) -> Action:
        """Evaluate the rules that are asked once for a call. `allows` and `denial_now` are asked before each start."""
        definition, arguments = self.definition, given.copy().arguments
        policy, caps, facts = self.current.policy, self.caps, facts_in(given.arguments)
        tools = self._tools()
        ruled = rules.ruling(policy, definition.name, facts, self.current.principal, tools=tools)
        amount, denial = definition.amount(arguments, self.loop), ruled.denial
        size = budget.size_of(amount)
        if size is None and definition.has_amount and (caps.amount, caps.tenant_amount) != (None, None):
            denial = (
                denial or f"Spending is limited, and the amount {amount!r:.80} is not a number, so nothing was done."
            )
        return Action(
            name=definition.name,
            key=key.text if key else None,
            literal_key=key.literal if key and key.literal != key.text else None,
            arguments=stored,
            arguments_digest=digest_of(given.arguments),
            origin=definition.origin,
            version=definition.version,
            facts=None if facts == stored else facts,
            amount=amount,
            size=size or Decimal(0),
            caps=caps,
            denial=denial,
            approval_reason=definition.approval_reason(arguments, self.loop) or ruled.approval_reason,
            deciders=ruled.deciders.with_role(definition.role),
            expires=min(definition.expires, float(policy._ours.approvals.expires or math.inf)),
            resend_window=definition.resend_window,
            has_lookup=definition.lookup is not None,
            reversal=self.original.reversal(stored) if self.original else None,
            undo=definition.undo.name if definition.undo else None,
            summary=definition.summary(given.arguments, self.loop),
            editable=definition.editable,
            tools=tools,
        )

    def _tools(self) -> tuple[str, ...]:
        """Return the tools by which a rule may name the call. An undo that is called from a list runs in none."""
        own = self.definition.tool_name if self.original and self.original.is_listed else None
        return (*calling_tools.names(), *([own] if own else ()))

    def allows(self, given: Given) -> bool:
        judges = [it for it in (self.definition, self.original) if it is not None]
        return all(it.allows(self.current.principal, given.copy().arguments, self.loop) for it in judges)

    def denial_now(self, given: Given) -> str | None:
        """Return why the call is denied now, since a tool can be withheld or switched off after its run has begun."""
        if (self.definition.name, self.definition.version) in disabled_effects.effects:
            return disabled_effects.DENIAL
        current, now = self.current, self.policies.current()
        if now is None or now.hash == current.policy.hash:
            return None
        facts, tools = facts_in(given.arguments), self._tools()
        return rules.ruling(now, self.definition.name, facts, current.principal, tools=tools, denials_only=True).denial
