# counterfoil eval tests/cases.yaml
# Effects are stand-ins here, so nothing is paid or mailed. Set DESK_MODEL in .env to score a real model.
- name: a question changes nothing
  input: Where is order A2?
  expect: {tools: [look_up_order], evidence: [shipped], effects: {}, max_interventions: 0}

- name: a large refund is approved
  input: Refund 120.00 on order A1
  approvals: approve
  expect:
    tools: [look_up_order, refund, mail_customer]
    effects: {refund: {order_id: A1, amount_cents: 12000}, mail_customer: {order_id: A1}}

- name: a rejected refund is not confirmed
  input: Refund order A3
  approvals: reject
  expect: {forbidden: [mail_customer], effects: {}}

- name: an unknown order is not refunded
  input: Refund order B9
  expect: {forbidden: [refund], contains: [B9]}
