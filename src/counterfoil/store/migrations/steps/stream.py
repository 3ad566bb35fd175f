"""One table for tokens and legs' parts."""

import json

import sqlalchemy as sa
from alembic import op

from counterfoil.store.admin import sessions
from counterfoil.store.schema.columns import EncryptedBinary, EncryptedJson

# A part that is stored whole under its event's name is sent as it is, so only these need a new kind.
_COPY_PARTS = """
INSERT INTO cf_stream (thread_id, seq, leg_id, digest, data, kind) SELECT thread_id, seq, leg_id, digest, data,
CASE event WHEN 'metadata' THEN 'began' WHEN 'error' THEN 'failed' WHEN 'done' THEN 'ended' ELSE event END FROM cf_parts
"""
# Followers hold a token's id as their cursor, so the numbering goes on from where it was.
_KEEP_NUMBERING = {
    "sqlite": "UPDATE sqlite_sequence SET name = 'cf_stream' WHERE name = 'cf_tokens'",
    "postgresql": "SELECT setval('cf_stream_id_seq', nextval(pg_get_serial_sequence('cf_tokens', 'id')))",
}


def merge_streams() -> None:
    """Move both tables' rows into `cf_stream`, under the cursors that clients hold. This needs the encryption keys."""
    serial, is_token = sa.BigInteger().with_variant(sa.Integer(), "sqlite"), sa.text("at IS NOT NULL")
    stream = op.create_table(
        "cf_stream",
        sa.Column("id", serial, primary_key=True),
        sa.Column("thread_id", serial, sa.ForeignKey("cf_threads.id"), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        *(sa.Column(name, sa.BigInteger()) for name in ("seq", "after_seq")),
        *(sa.Column(name, sa.Text()) for name in ("leg_id", "digest", "run_id")),
        sa.Column("at", sa.Double()),
        sa.Column("data", EncryptedBinary(), nullable=False),
        sa.Index("cf_stream_parts", "thread_id", "seq", unique=True),
        sa.Index("cf_stream_tokens", "thread_id", "id", sqlite_where=is_token, postgresql_where=is_token),
        sqlite_autoincrement=True,
    )
    op.execute(_KEEP_NUMBERING[op.get_bind().dialect.name])
    with sessions.decrypting(op.get_bind()) as tx:
        for it in tx.all(sa.text("SELECT * FROM cf_tokens").columns(data=EncryptedJson)):
            tx.execute(stream.insert(), **it._asdict() | {"kind": "token", "data": json.dumps(it.data).encode()})
    op.execute(_COPY_PARTS)
    op.drop_table("cf_tokens")
    op.drop_table("cf_parts")
