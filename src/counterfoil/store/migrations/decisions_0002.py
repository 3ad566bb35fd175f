"""Giving the approvals of 0.1.0 their decisions, which it kept only as events. This needs the encryption keys."""

from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

from counterfoil.core.vouching import folded
from counterfoil.store.admin import sessions
from counterfoil.store.schema.columns import EncryptedJson

_BATCH = 500
_KINDS = {"approval.signed": "approved", "approval.approved": "approved", "approval.rejected": "rejected"}
_APPROVALS = sa.table("cf_approvals", sa.column("id"), sa.column("decisions", EncryptedJson))
_THREADS = sa.text(
    f"SELECT DISTINCT thread_id FROM cf_approvals WHERE thread_id > :last ORDER BY thread_id LIMIT {_BATCH}"
)
_EVENTS = sa.text(
    "SELECT tenant, kind, data, at FROM cf_events JOIN cf_threads ON cf_threads.id = thread_id "
    "WHERE thread_id IN :threads AND kind IN :kinds ORDER BY thread_id, seq"
).bindparams(sa.bindparam("threads", expanding=True), sa.bindparam("kinds", expanding=True))


def upgrade() -> None:
    op.add_column("cf_approvals", sa.Column("decisions", sa.Text()))
    deciders = op.create_table(
        "cf_deciders",
        sa.Column("approval_id", sa.Text(), sa.ForeignKey("cf_approvals.id"), primary_key=True),
        sa.Column("person", sa.Text(), primary_key=True),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("decided_at", sa.Double(), nullable=False),
        sa.Index("cf_deciders_recent", "tenant", "person", "decided_at"),
    )
    fill = _APPROVALS.update().where(_APPROVALS.c.id == sa.bindparam("_id"))
    connection, last = op.get_bind(), -1
    with sessions.decrypting(connection) as tx:
        while threads := [row.thread_id for row in tx.all(_THREADS, last=last)]:
            decisions: dict[str, list[dict[str, Any]]] = defaultdict(list)
            listed = {}
            for event in tx.all(_EVENTS.columns(data=EncryptedJson), threads=threads, kinds=list(_KINDS)):
                id, by, reason = event.data["approval"], event.data["by"], event.data.get("reason")
                decision = {"by": by, "via": None, "kind": _KINDS[event.kind], "reason": reason, "at": event.at}
                decisions[id].append(decision)
                row = {"approval_id": id, "person": folded(by), "tenant": event.tenant, "decided_at": event.at}
                listed[id, folded(by)] = row
            if decisions:
                connection.execute(fill, [{"_id": id, "decisions": theirs} for id, theirs in decisions.items()])
                connection.execute(deciders.insert(), list(listed.values()))
            last = threads[-1]
