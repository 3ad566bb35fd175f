"""The short-lived stream. A part is numbered by its thread. Only a token is shown before it has committed.

So a reader needs only a cursor: it holds up no run, and can go on in another process.
"""

from collections.abc import Sequence
from itertools import accumulate

from sqlalchemy import and_, bindparam, func, select

from counterfoil.core.limits import MB
from counterfoil.core.run import RunStatus
from counterfoil.core.stream import TOKENS, Part
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.runs import parents
from counterfoil.store.schema import SdkRunRecord, legs, runs, stream

# How long a closed SDK run's stream can be rejoined.
KEEP_SECONDS = 600.0
# Long enough for a slow follower. The finished message is in the thread's state for anyone later.
_TOKEN_SECONDS = 60.0
# What a reader holds at once, unless one part is larger.
_PAGE_ROWS, _PAGE_BYTES = 500, MB

_LATER = (stream.c.thread_id == bindparam("thread_id"), stream.c.seq > bindparam("after"))
_SIZES = Prepared(select(func.length(stream.c.data)).where(*_LATER).order_by(stream.c.seq).limit(_PAGE_ROWS))
_PAGE = Prepared(select(*stream.c[Part._fields]).where(*_LATER).order_by(stream.c.seq).limit(bindparam("rows")))
_DUE = Prepared(
    select(*legs.c["id", "thread_id", "part_seq"])
    .where(legs.c.parts_until <= bindparam("now"), ~parents.IS_AWAITED)
    .order_by(legs.c.parts_until)
    .limit(_PAGE_ROWS)
)
_PURGE = Prepared(stream.delete().where(*_LATER, stream.c.leg_id == bindparam("leg_id")))
# A run's tokens go all at once, and not while it is running. Or a follower who came back would find a hole in a reply.
_QUIET_RUNS = Prepared(
    select(stream.c.thread_id, stream.c.run_id)
    .outerjoin_from(stream, runs, and_(runs.c.id == stream.c.run_id, runs.c.status == RunStatus.RUNNING))
    .where(stream.c.at.is_not(None), runs.c.id.is_(None))
    .group_by(stream.c.thread_id, stream.c.run_id)
    .having(func.max(stream.c.at) < bindparam("before"))
)
_PURGE_TOKENS = Prepared(
    stream.delete().where(
        stream.c.thread_id == bindparam("thread_id"), stream.c.at.is_not(None), stream.c.run_id == bindparam("run_id")
    )
)


def subject(sdk_run_id: str) -> str:
    """Return the subject that is notified when an SDK run has new parts."""
    return f"parts:{sdk_run_id[-12:]}"


def add(tx: Tx, thread: Thread, new: Sequence[Part]) -> None:
    numbered = [part._replace(seq=seq) for seq, part in enumerate(new, thread.part_seq + 1)]
    thread.part_seq += len(new)
    tx.append(stream, [{"thread_id": thread.id, **part._asdict()} for part in numbered])
    tx.parts += numbered
    tx.notifications.update(subject(part.leg_id) for part in new)


def add_for_followers(tx: Tx, thread: Thread, run_id: str, tokens: bytes) -> None:
    place = {"thread_id": thread.id, "after_seq": thread.event_seq, "run_id": run_id, "at": tx.now}
    tx.append(stream, [{**place, "kind": TOKENS, "data": tokens}])
    tx.notifications.add(thread.id)


def page(tx: Tx, thread_id: int, after: int) -> Sequence[Part]:
    sizes = [size for (size,) in tx.all(_SIZES, thread_id=thread_id, after=after)]
    fitting = sum(total <= _PAGE_BYTES for total in accumulate(sizes))
    return tx.records(Part, _PAGE, thread_id=thread_id, after=after, rows=fitting or 1) if sizes else []


def start_of_sdk_run(tx: Tx, thread_id: int, seq: int) -> int:
    """Return the cursor from which to read, so as to have the whole of the SDK run that goes on after `seq`."""
    begun = legs.c.thread_id == thread_id, legs.c.part_seq <= seq
    return int(tx.all(select(func.max(legs.c.part_seq)).where(*begun))[0][0] or 0)


def digests(tx: Tx, sdk_run: SdkRunRecord) -> set[int]:
    query = select(stream.c.digest).where(*_LATER, stream.c.digest.is_not(None))
    return {row.digest for row in tx.all(query, thread_id=sdk_run.thread_id, after=sdk_run.part_seq)}


def purge(tx: Tx) -> None:
    for quiet in tx.all(_QUIET_RUNS, before=tx.now - _TOKEN_SECONDS):
        tx.execute(_PURGE_TOKENS, **quiet._asdict())
    for sdk_run in tx.all(_DUE, now=tx.now):
        tx.execute(_PURGE, thread_id=sdk_run.thread_id, after=sdk_run.part_seq, leg_id=sdk_run.id)
        tx.change(legs, sdk_run.id, parts_until=None)
