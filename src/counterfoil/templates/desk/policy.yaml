# What the desk may do, and how much. A run keeps the policy that it began with. New runs follow this file as it
# changes, and a `deny` also stops the runs that are under way. Rules only add to what desk/agent.py asks for: a
# refund over 100.00 waits for finance in every mode. Amounts are in cents, as `refund` counts them.
#
#   counterfoil policy check                # after each edit
#   counterfoil policy try --mode strict    # how that mode would have decided the effects so far

mode: moderate  # --mode and $COUNTERFOIL_MODE override this.

# Parts that several modes share. Nothing here counts until a mode refers to it.
shared:
  no_links:
    when: text.matches("(?i)https?://|www[.]")
    deny: true
    reason: A mail from the desk must not hold a link.  # The model is told this.

policies:
  # For a new model or prompt, or after an incident. Nobody approves their own request.
  strict:
    budget:
      model_calls: 10
      effects: 2  # One refund and its mail.
      tokens: 50000
      active_time: 2m  # Waiting for a person does not count.
      amount: 50000
      tenant_per_day: {amount: 200000}
    approvals: {self_approval: false, expires: 4h}
    effects:
      refund:
        - {approve: true, reason: Every refund is checked.}
        - {when: amount_cents > 20000, approvers: 2}
      mail_customer: ${shared.no_links}

  # For every day.
  moderate:
    budget:
      model_calls: 25
      effects: 6
      tokens: 200000
      # cost: 0.50  # US dollars a run. A model that has no known price, such as the scripted one, is then refused.
      active_time: 10m
      amount: 100000
      tenant_per_day: {amount: 1000000}
      when_spent: ask  # Wait for an operator to grant more, in place of failing the run.
    effects:
      refund:
        - when: amount_cents > 50000
          approvers: 2  # Two people with the role finance, neither of them the requester.
      mail_customer: ${shared.no_links}

  # For development: only the code's own approval, and a stop for a model in a loop.
  lenient:
    budget:
      model_calls: 100
