"""The streams that 0.1.0 stored can be rejoined after the upgrade, from the cursors that clients hold."""

from pathlib import Path

import pytest
import sqlalchemy as sa

from counterfoil.core.tokens import Token, TokenCursor, number_of, packed
from counterfoil.server.sdk.frames import Cursor, Frames, event
from counterfoil.store.admin import sessions
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.schema.columns import EncryptedBinary, EncryptedJson
from counterfoil.store.streams import events, stream_parts
from tests.keeping.released.load import DATABASES, loaded
from tests.keeping.whole import findings

SENT = [
    ("metadata", b'{"run_id": "leg", "attempt": 1}'),
    ("messages/metadata", b'{"m":{"metadata":{}}}'),
    ("messages/partial|inner:1", b'[{"content":"One two"}]'),
    ("values", b'{"log":[],"__interrupt__":[]}'),
    ("error", b'{"error": "ValueError", "message": "No"}'),
    ("done", b'{"status": "run_done", "run_id": "leg"}'),
]


def insert(tx, table, data_type, **row):
    columns = (sa.column(name, data_type if name == "data" else None) for name in row)
    tx.execute(sa.table(table, *columns).insert().values(row))


def store_as_released(url):
    """Give the first thread a leg's parts and two tokens, of which the later is purged."""
    engine = sa.create_engine(engines.parse(url), poolclass=sa.NullPool)
    with engine.begin() as connection, sessions.decrypting(connection) as tx:
        for seq, (name, data) in enumerate(SENT, 1):
            insert(tx, "cf_parts", EncryptedBinary, thread_id=1, seq=seq, leg_id="leg", event=name, data=data)
        tx.execute(sa.text("UPDATE cf_threads SET part_seq = :last WHERE id = 1"), last=len(SENT))
        for text in ("One", "purged"):
            insert(tx, "cf_tokens", EncryptedJson, thread_id=1, after_seq=1, run_id="r", at=1.0, data={"text": text})
        tx.execute(sa.text("DELETE FROM cf_tokens WHERE id = 2"))


@pytest.mark.parametrize("name", DATABASES)
def test_parts_and_tokens_keep_their_bytes_and_cursors(request, name):
    url, _ = loaded(request, Path(__file__).parents[2] / "keeping/released/0.1.0", name)
    store_as_released(url)

    db = Database(engines.parse(url), 10)
    request.addfinalizer(db.close)
    new = Token(number_of(2, 1), "token", b'{"text": "New"}')
    db.write(lambda tx: stream_parts.add_for_followers(tx, tx.lock(1), "r", packed([new])))
    parts = db.read(lambda tx: stream_parts.page(tx, 1, 0))
    followed, _ = db.read(lambda tx: events.with_tokens(tx, 1, seq=0, row_id=0))

    sent = [event("metadata" if name == "done" else name, data, seq) for seq, (name, data) in enumerate(SENT, 1)]
    assert b"".join(Frames(Cursor(0), lambda _: True).of(parts)) == b"".join(sent)
    cursor, rows = TokenCursor(), [it.data for it in followed if isinstance(it, events.TokenRow)]
    assert [token for row in rows for token in cursor.from_row(row)] == [(1, "token", b'{"text": "One"}'), new]
    assert findings(url) == {}
