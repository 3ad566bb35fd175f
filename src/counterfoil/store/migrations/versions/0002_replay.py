"""The changes since 0.1.0."""

import json

import ormsgpack
import sqlalchemy as sa
from alembic import op

from counterfoil.store.admin import sessions
from counterfoil.store.effects.history import loose_digest
from counterfoil.store.effects.ledger import reference_digest
from counterfoil.store.migrations import decisions_0002, schedules_0002
from counterfoil.store.schema.columns import EncryptedBinary, EncryptedJson

revision = "0002"
down_revision = "0001"

_BATCH = 2000
_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_OPEN = "'started', 'not_sent', 'accepted', 'unknown', 'unapproved', 'not_applied'"
_HOLDS_KEY = f"state IN ({_OPEN}, 'committed')"
# A part that is stored whole under its event's name is sent as it is, so only these need a new kind.
_COPY_PARTS = """
INSERT INTO cf_stream (thread_id, seq, leg_id, digest, data, kind) SELECT thread_id, seq, leg_id, digest, data,
CASE event WHEN 'metadata' THEN 'began' WHEN 'error' THEN 'failed' WHEN 'done' THEN 'ended' ELSE event END FROM cf_parts
"""
# Tokens' rows keep their ids, so the numbering goes on from where it was.
_KEEP_NUMBERING = {
    "sqlite": "UPDATE sqlite_sequence SET name = 'cf_stream' WHERE name = 'cf_tokens'",
    "postgresql": "SELECT setval('cf_stream_id_seq', nextval(pg_get_serial_sequence('cf_tokens', 'id')))",
}


def _partial_index(name: str, table: str, columns: list[str], where: str, *, unique: bool = False) -> None:
    op.create_index(name, table, columns, unique=unique, sqlite_where=sa.text(where), postgresql_where=sa.text(where))


def upgrade() -> None:
    _doubtful_calls()
    _effect_states_and_waits()
    _folded_keys()
    _forgotten_time()
    _shared_settings()
    _model_replies()
    _children()
    _merge_streams()
    _cron_schedules()
    _vectors()
    _undos()
    _edits()
    _undo_runs()
    _callbacks()
    _timers_and_signals()
    _notices()
    _sessions_and_key_expiry()
    _run_descent()
    _removal_of_runs()
    decisions_0002.upgrade()


def _removal_of_runs() -> None:
    op.add_column("cf_threads", sa.Column("oldest_at", sa.Double(), nullable=False, server_default=sa.text("0")))
    op.execute("UPDATE cf_threads SET oldest_at = created_at")
    op.create_index("cf_threads_oldest", "cf_threads", ["oldest_at"])
    op.add_column("cf_threads", sa.Column("was_copied", sa.Boolean()))
    copies = op.get_bind().scalars(sa.text("SELECT ancestors FROM cf_threads WHERE ancestors IS NOT NULL"))
    for id in {id for ancestors in copies for id in json.loads(ancestors)}:
        op.execute(sa.text("UPDATE cf_threads SET was_copied = true WHERE id = :id").bindparams(id=id))
    op.add_column("cf_undo_lists", sa.Column("run_id", sa.Text()))
    op.add_column("cf_effects", sa.Column("was_shared", sa.Boolean()))
    op.create_table(
        "cf_spent_keys",
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("at", sa.Double(), nullable=False),
        sqlite_with_rowid=False,
    )
    _partial_index("cf_runs_forks", "cf_runs", ["lineage"], "lineage != id")
    # Deleting a row has the database look for those that refer to it.
    referring = {"run": ("legs", "wait_calls", "signals"), "thread": ("labels", "waits"), "effect": ("approvals",)}
    for parent, tables in referring.items():
        for table in tables:
            op.create_index(f"cf_{table}_{parent}", f"cf_{table}", [f"{parent}_id"])


def _run_descent() -> None:
    """Add what lists show of a run, and link each fork to its parent by the event that it began with."""
    for name, kind in (("request", sa.Text()), ("parent", sa.Text()), ("retries", sa.Integer())):
        op.add_column("cf_runs", sa.Column(name, kind))
    events = sa.table("cf_events", sa.column("run_id"), sa.column("kind"), sa.column("data", EncryptedJson))
    runs = sa.table("cf_runs", *map(sa.column, ("id", "parent", "retries")))
    with sessions.decrypting(op.get_bind()) as tx:
        for event in tx.all(sa.select(events).where(events.c.kind.in_(["run.forked", "run.retried"]))):
            its_run = runs.update().where(runs.c.id == event.run_id)
            if event.kind == "run.retried":
                tx.execute(its_run.values(retries=sa.func.coalesce(runs.c.retries, 0) + 1))
            elif event.data.get("parent"):
                parent = {"run": event.data["parent"], "checkpoint": event.data["checkpoint"]}
                tx.execute(its_run.values(parent=json.dumps(parent)))


def _sessions_and_key_expiry() -> None:
    op.add_column("cf_keys", sa.Column("expires_at", sa.Double()))
    op.create_table(
        "cf_sessions",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("sign_in", sa.Text(), nullable=False, unique=True),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("tenant", "user", "roles", "subject")),
        sa.Column("provider_session", sa.Text()),
        sa.Column("id_token", sa.Text(), nullable=False),
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("created_at", "ends_at")),
    )


def _undo_runs() -> None:
    op.add_column("cf_runs", sa.Column("undo_on", sa.Text()))
    op.add_column("cf_runs", sa.Column("undoing", sa.Text()))
    op.add_column("cf_threads", sa.Column("undone_at", sa.Double()))
    op.add_column("cf_calls", sa.Column("checkpoint_seq", sa.BigInteger()))


def _doubtful_calls() -> None:
    op.add_column("cf_effects", sa.Column("same_as", sa.Text()))
    op.add_column("cf_effects", sa.Column("voided", sa.Integer()))
    op.add_column("cf_calls", sa.Column("reworded", sa.Boolean()))
    checks = {
        "cf_approvals_status": "status IN ('pending', 'approved', 'rejected', 'expired', 'void', 'used', 'same')",
        "cf_approvals_decided": "decided_by IS NOT NULL OR status NOT IN ('approved', 'used', 'rejected', 'same')",
    }
    with op.batch_alter_table("cf_approvals") as table:
        table.add_column(sa.Column("doubt", sa.Text()))
        table.add_column(sa.Column("rest_of_node", sa.Text()))
        for name, condition in checks.items():
            table.drop_constraint(name, type_="check")
            table.create_check_constraint(name, condition)
    repeats = "kind IN ('effect.repeated', 'effect.conflict', 'effect.withheld', 'effect.reworded')"
    findings = (
        "kind IN ('approval.signed', 'approval.approved', 'approval.rejected', 'approval.expired', 'approval.void', "
        "'approval.same', "
        "'effect.unknown', 'effect.not_applied', 'effect.committed', 'effect.failed', 'effect.contradicted', "
        "'approval.edited', 'effect.accepted', 'effect.undone', 'undo.requested', 'undo.dismissed')"
    )
    for name, column, condition in (("cf_events_repeats", "at", repeats), ("cf_events_findings", "run_id", findings)):
        op.drop_index(name, "cf_events")
        _partial_index(name, "cf_events", [column], condition)
    _partial_index("cf_events_signals", "cf_events", ["at"], "kind = 'signal.received'")


def _effect_states_and_waits() -> None:
    """Fold an effect's flags into its state, and move what runs wait for into a table of its own."""
    _waits()
    op.add_column("cf_effects", sa.Column("state", sa.Text()))
    op.add_column("cf_effects", sa.Column("undone_by", sa.Text()))
    op.execute(
        """UPDATE cf_effects SET state = CASE
            WHEN status = 'proposed' AND cleared THEN 'reproposed'
            WHEN status = 'started' AND cleared THEN 'not_sent'
            WHEN status = 'unknown' AND lacks_approval THEN 'unapproved'
            WHEN status = 'unknown' AND cleared THEN 'not_applied'
            ELSE status END"""
    )
    for index in ("one_per_key", "open", "unknown", "run"):
        op.drop_index(f"cf_effects_{index}", "cf_effects")
    checks = {
        "state": f"state IN ('proposed', 'reproposed', {_OPEN}, 'committed', 'undone', 'failed', 'abandoned')",
        "undone": "(undone_by IS NOT NULL) = (state = 'undone')",
        "sent": "(attempts = 0) = (state IN ('proposed', 'reproposed', 'abandoned'))",
        "ending": "(ending IS NOT NULL) = (state IN ('failed', 'abandoned'))",
    }
    # SQLite drops the table and puts a copy in its place. Ending the deferral forgets the drop's broken references.
    if is_sqlite := op.get_bind().dialect.name == "sqlite":
        op.execute("PRAGMA defer_foreign_keys = ON")
    with op.batch_alter_table("cf_effects") as table:
        for name in ("status", "sent", "ending"):
            table.drop_constraint(f"cf_effects_{name}", type_="check")
        for column in ("status", "cleared", "lacks_approval", "due_at"):
            table.drop_column(column)
        table.alter_column("state", nullable=False)
        for name, condition in checks.items():
            table.create_check_constraint(f"cf_effects_{name}", condition)
    if is_sqlite:
        op.execute("PRAGMA defer_foreign_keys = OFF")
    _partial_index("cf_effects_one_per_key", "cf_effects", ["identity"], _HOLDS_KEY, unique=True)
    _partial_index("cf_effects_open", "cf_effects", ["sender_until"], f"state IN ({_OPEN})")
    op.create_index("cf_effects_run", "cf_effects", ["run_id", "state"])


def _waits() -> None:
    op.create_table(
        "cf_waits",
        sa.Column("subject_id", sa.Text(), primary_key=True),
        sa.Column("run_id", sa.Text(), sa.ForeignKey("cf_runs.id"), primary_key=True),
        sa.Column("thread_id", _SERIAL, sa.ForeignKey("cf_threads.id"), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("due_at", sa.Double()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("woken_at", sa.Double()),
    )
    op.execute(
        """INSERT INTO cf_waits (subject_id, run_id, thread_id, tenant, kind, due_at, created_at)
        SELECT id, run_id, thread_id, tenant, 'approval', expires_at, created_at FROM cf_approvals
            WHERE status = 'pending'
        UNION SELECT id, run_id, thread_id, tenant, 'effect', due_at, created_at FROM cf_effects
            WHERE status = 'unknown'
        UNION SELECT id, run_id, thread_id, tenant, 'question', NULL, created_at FROM cf_questions
            WHERE status = 'pending'
        UNION SELECT e.id, r.id, r.thread_id, r.tenant, 'shared_effect', NULL, e.created_at
            FROM cf_effects e JOIN cf_calls c ON c.effect_id = e.id JOIN cf_runs r ON r.id = c.run_id
            WHERE e.status IN ('started', 'unknown') AND r.id != e.run_id
            AND r.status IN ('queued', 'running', 'waiting')"""
    )
    op.create_index("cf_waits_run", "cf_waits", ["run_id"])
    op.create_index("cf_waits_inbox", "cf_waits", ["tenant", "kind", "created_at"])
    op.create_index("cf_waits_due", "cf_waits", ["kind", "due_at", "tenant"])
    for index in ("cf_approvals_expiring", "cf_approvals_pending", "cf_questions_pending"):
        op.drop_index(index)


def _folded_keys() -> None:
    """Give each stored key a digest that other spellings of its value share. This needs the encryption keys."""
    op.add_column("cf_effects", sa.Column("folded", sa.Text()))
    op.add_column("cf_effects", sa.Column("shares_folded", sa.Boolean()))
    names = ("id", "tenant", "name", "folded", "shares_folded")
    effects = sa.table("cf_effects", *map(sa.column, names), sa.column("key", EncryptedJson))
    keyed = sa.select(*effects.c["id", "tenant", "name", "key"]).where(effects.c.key.is_not(None))
    # Several may hold one value already, each under its own spelling.
    fill = effects.update().where(effects.c.id == sa.bindparam("_id")).values(shares_folded=sa.true())
    connection, last = op.get_bind(), ""
    with sessions.decrypting(connection) as tx:
        while rows := tx.all(keyed.where(effects.c.id > last).order_by(effects.c.id).limit(_BATCH)):
            digests = [{"_id": row.id, "folded": loose_digest(tx, row.tenant, row.name, row.key)} for row in rows]
            connection.execute(fill, digests)
            last = rows[-1].id
    holds = f"{_HOLDS_KEY} AND folded IS NOT NULL AND shares_folded IS NULL"
    _partial_index("cf_effects_one_per_folded", "cf_effects", ["folded"], holds, unique=True)
    _partial_index("cf_effects_folded", "cf_effects", ["folded"], "folded IS NOT NULL")


def _forgotten_time() -> None:
    op.create_table(
        "cf_gaps",
        sa.Column("id", _SERIAL, primary_key=True),
        sa.Column("since", sa.Double(), nullable=False),
        sa.Column("until", sa.Double(), nullable=False),
        sa.Column("reconciled_at", sa.Double()),
    )
    op.add_column("cf_effects", sa.Column("literal_key", sa.Text()))
    op.add_column("cf_runs", sa.Column("begun_elsewhere", sa.Text()))
    op.add_column("cf_keys", sa.Column("suspended_at", sa.Double()))


def _shared_settings() -> None:
    op.create_table(
        "cf_settings", sa.Column("name", sa.Text(), primary_key=True), sa.Column("value", sa.Double(), nullable=False)
    )


def _model_replies() -> None:
    op.create_table(
        "cf_replies",
        sa.Column("thread_id", _SERIAL, sa.ForeignKey("cf_threads.id"), primary_key=True),
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("value", sa.LargeBinary(), nullable=False),
    )


def _children() -> None:
    op.create_table(
        "cf_children",
        sa.Column("thread_id", _SERIAL, sa.ForeignKey("cf_threads.id"), primary_key=True),
        sa.Column("scope", sa.Text(), primary_key=True),
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("slot", sa.Integer(), primary_key=True),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("checkpoint_seq", sa.BigInteger(), nullable=False),
        sa.Column("is_orphan", sa.Boolean(), nullable=False),
    )
    op.create_index("cf_children_id", "cf_children", ["id"])


def _merge_streams() -> None:
    """Move both tables' rows into `cf_stream`, under the cursors that clients hold. This needs the encryption keys."""
    stream = op.create_table(
        "cf_stream",
        sa.Column("id", _SERIAL, primary_key=True),
        sa.Column("thread_id", _SERIAL, sa.ForeignKey("cf_threads.id"), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        *(sa.Column(name, sa.BigInteger()) for name in ("seq", "after_seq")),
        *(sa.Column(name, sa.Text()) for name in ("leg_id", "digest", "run_id")),
        sa.Column("at", sa.Double()),
        sa.Column("data", EncryptedBinary(), nullable=False),
        sa.Index("cf_stream_parts", "thread_id", "seq", unique=True),
        sqlite_autoincrement=True,
    )
    _partial_index("cf_stream_tokens", "cf_stream", ["thread_id", "id"], "at IS NOT NULL")
    op.execute(_KEEP_NUMBERING[op.get_bind().dialect.name])
    with sessions.decrypting(op.get_bind()) as tx:
        for it in tx.all(sa.text("SELECT * FROM cf_tokens").columns(data=EncryptedJson)):
            row = ormsgpack.packb([(it.id, "token", json.dumps(it.data).encode())])  # Followers know it by its id.
            tx.execute(stream.insert(), **it._asdict() | {"kind": "tokens", "data": row})
    op.execute(_COPY_PARTS)
    op.drop_table("cf_tokens")
    op.drop_table("cf_parts")


def _cron_schedules() -> None:
    crons, connection = sa.table("cf_crons", sa.column("id"), sa.column("schedule")), op.get_bind()
    for id, schedule in connection.execute(sa.select(crons)).all():
        if (rewritten := schedules_0002.rewritten(schedule)) != schedule:
            connection.execute(crons.update().where(crons.c.id == id).values(schedule=rewritten))


def _callbacks() -> None:
    """Add what a callback needs, and let one name an effect that is open already. This needs the encryption keys."""
    op.add_column("cf_effects", sa.Column("key_digest", sa.Text()))
    op.add_column("cf_effects", sa.Column("reference", sa.Text()))
    op.add_column("cf_effects", sa.Column("accepted_until", sa.Double()))
    op.add_column("cf_effects", sa.Column("unverified", sa.Boolean()))
    query = sa.text(f"SELECT id, tenant, idempotency_key FROM cf_effects WHERE state IN ({_OPEN})")
    fill = sa.text("UPDATE cf_effects SET key_digest = :digest WHERE id = :id")
    with sessions.decrypting(op.get_bind()) as tx:
        for row in tx.all(query.columns(idempotency_key=EncryptedJson)):
            tx.execute(fill, id=row.id, digest=reference_digest(tx, row.tenant, row.idempotency_key))
    _partial_index("cf_effects_key_digest", "cf_effects", ["key_digest"], "key_digest IS NOT NULL")
    op.create_table(
        "cf_references",
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("effect_id", sa.Text(), sa.ForeignKey("cf_effects.id"), primary_key=True),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("is_applied", sa.Boolean(), nullable=False),
        sa.Index("cf_references_effect", "effect_id"),
    )
    op.create_table(
        "cf_early_completions",
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("content", sa.Text(), primary_key=True),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("effect", sa.Text()),
        sa.Column("completed_by", sa.Text(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("packed_result", sa.LargeBinary()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Index("cf_early_completions_age", "created_at"),
        sa.Index("cf_early_completions_tenant", "tenant"),
    )


def _edits() -> None:
    for name in ("summary", "asked", "edited_digest"):
        op.add_column("cf_effects", sa.Column(name, sa.Text()))
    for name in ("editable", "tools", "former_arguments", "former_summary", "void_reason", "void_cause"):
        op.add_column("cf_approvals", sa.Column(name, sa.Text()))


def _vectors() -> None:
    op.add_column("cf_memories", sa.Column("paths", sa.Text()))
    op.add_column("cf_memories", sa.Column("embedder", sa.Text()))
    op.add_column("cf_memories", sa.Column("vectors", sa.LargeBinary()))
    op.add_column("cf_memories", sa.Column("floats", sa.LargeBinary().with_variant(sa.ARRAY(sa.REAL), "postgresql")))
    op.create_table(
        "cf_embedders",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("number", sa.Integer(), primary_key=True),
        sa.Column("sample", sa.LargeBinary(), nullable=False),
    )


def _timers_and_signals() -> None:
    op.create_table(
        "cf_wait_calls",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("thread_id", _SERIAL, sa.ForeignKey("cf_threads.id"), nullable=False),
        sa.Column("run_id", sa.Text(), sa.ForeignKey("cf_runs.id"), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("tenant", "kind", "status")),
        sa.Column("name", sa.Text()),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("callers", "asked", "path", "node")),
        sa.Column("checkpoint_seq", sa.BigInteger(), nullable=False),
        sa.Column("deadline", sa.Double()),
        sa.Column("signal_id", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.CheckConstraint("status IN ('pending', 'received', 'elapsed')", name="cf_wait_calls_status"),
        sa.CheckConstraint("(status = 'received') = (signal_id IS NOT NULL)", name="cf_wait_calls_signal"),
        sa.Index("cf_wait_calls_scope", "thread_id", "scope"),
    )
    op.create_table(
        "cf_signals",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("thread_id", _SERIAL, sa.ForeignKey("cf_threads.id"), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("run_id", sa.Text(), sa.ForeignKey("cf_runs.id")),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("request_id", sa.Text()),
        sa.Column("value", sa.Text()),
        sa.Column("received_at", sa.Double(), nullable=False),
        sa.Column("spent_at", sa.Double()),
        sa.Index("cf_signals_request", "thread_id", "name", "request_id", unique=True),
    )
    _partial_index("cf_signals_unused", "cf_signals", ["thread_id", "seq"], "spent_at IS NULL")
    op.drop_index("cf_threads_mortal", "cf_threads")
    mortal = "ttl IS NOT NULL AND (kept IS NOT NULL OR pruned_at != updated_at)"
    _partial_index("cf_threads_mortal", "cf_threads", ["ttl", "updated_at"], mortal)


def _notices() -> None:
    op.add_column("cf_outbox", sa.Column("subject_id", sa.Text()))
    op.create_table(
        "cf_channels",
        sa.Column("id", sa.Text(), primary_key=True),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("name", "route")),
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("next_at", "rest")),
        *(sa.Column(name, sa.Double()) for name in ("sent_at", "failing_since")),
        sa.Column("problem", sa.Text()),
    )


def _undos() -> None:
    op.add_column("cf_effects", sa.Column("undoes", sa.Text()))
    op.add_column("cf_effects", sa.Column("had_undo", sa.Boolean()))
    op.add_column("cf_effects", sa.Column("is_listed", sa.Boolean()))
    op.add_column("cf_effects", sa.Column("skipped_keys", sa.Integer()))
    op.add_column("cf_runs", sa.Column("forked_from", sa.Text()))
    op.add_column("cf_runs", sa.Column("has_undone", sa.Boolean()))
    op.create_table(
        "cf_undo_lists",
        sa.Column("thread_id", _SERIAL, sa.ForeignKey("cf_threads.id"), primary_key=True),
        *(sa.Column(name, sa.Text(), primary_key=True) for name in ("scope", "call")),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("path", "effect_ids")),
    )
