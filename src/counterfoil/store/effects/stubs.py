"""What the ledger keeps of effects whose runs retention has removed.

A stub is the effect's own row without its text, its run or its tenant. So no list shows it, while admission finds it
by the same query as any effect, under the same unique indexes, and treats it as one that was erased. Only stubs that
can still decide something are kept:

- For a key, one that says whether it is held and how many idempotency keys it has used up. Beside a key that is not
  held, one rejection or edit, after which the key needs an approval.
- For a keyless effect, the last that each thread sent under that name, so that a `goto` back to it is doubtful. These
  alone stay with their thread, and go with it.
- An undo, until its original is a stub too and so cannot be undone again.
- Any that a call or a service's reference still points to.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, exists, or_, select

from counterfoil.core.effect import Ending
from counterfoil.core.effect_state import State
from counterfoil.core.erasure import ERASED, GONE
from counterfoil.core.run import MCP_KEYED_SCOPE, RunStatus
from counterfoil.core.values import digest
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import NO_RUN, NO_THREAD, calls, effects, references, runs, threads

_STRONGEST_LAST = (State.FAILED, State.UNDONE, State.COMMITTED)
_NAMELESS = dict.fromkeys(("tenant", "origin", "policy_hash", "scope", "path", "node"), "")


@dataclass(frozen=True)
class Outline:
    """An effect without its text."""

    id: str
    thread_id: int
    run_id: str
    name: str
    state: State
    ending: Ending | None
    identity: str
    undoes: str | None
    skipped_keys: int | None
    arguments_digest: str
    shares_folded: bool | None
    checkpoint_seq: int
    erased_at: float | None
    was_edited: bool
    has_key: bool


_OUTLINES = select(
    *effects.c["id", "thread_id", "run_id", "name", "state", "ending", "identity", "undoes", "skipped_keys"],
    *effects.c["arguments_digest", "shares_folded", "checkpoint_seq", "erased_at"],
    effects.c.asked.is_not(None).label("was_edited"),
    # An erased effect may have had a key. An MCP client's key names its thread, and so is part of the identity.
    or_(effects.c.key.is_not(None), effects.c.erased_at.is_not(None), effects.c.scope == MCP_KEYED_SCOPE).label(
        "has_key"
    ),
).order_by(effects.c.created_at, effects.c.id)
_IS_STUB = effects.c.run_id.concat("") == NO_RUN  # Or SQLite would walk all stubs by the index of runs.
_IS_POINTED_TO = or_(*(exists().where(it.c.effect_id == effects.c.id) for it in (calls, references)))


def outlines(tx: Tx, where: ColumnElement[bool], *, lock: bool = True) -> list[Outline]:
    """Return effects, oldest first. Admission locks the rows of its key too, so it sees all of a change or none."""
    query = _OUTLINES.where(where)
    return tx.records(Outline, query.with_for_update() if lock else query)


def undo_identity(tx: Tx, tenant: str, original_id: str) -> str:
    """Return the identity under which an effect's undos are found. `undoes` has no index."""
    return tx.encryption.digest(digest(tenant, original_id))


def without_text(ending: Ending | None, erased_at: float) -> dict[str, Any]:
    """Return the columns of an erased effect. Its `identity` and its state stay, and with them its hold on its key."""
    return {
        **dict.fromkeys(("key", "literal_key", "idempotency_key", "reference")),
        **dict.fromkeys(("facts", "amount", "charge", "result", "packed_result")),
        **dict.fromkeys(("summary", "asked", "edited_digest")),
        "arguments": {},
        "arguments_digest": ERASED,
        "error": ending and {"code": ending, "message": GONE},
        "erased_at": erased_at,
    }


def make_home(tx: Tx) -> None:
    """Make the thread and the run to which stubs refer. They are in no tenant."""
    times = {"created_at": 0, "updated_at": 0, "tenant": ""}
    counters = dict.fromkeys(("epoch", "event_seq", "checkpoint_seq", "part_seq", "deleted_at"), 0)
    thread = {"id": NO_THREAD, "name": "", "starter": "", "is_temporary": False, "oldest_at": 1e18}
    tx.append_if_absent(threads, thread | counters | times)
    names = dict.fromkeys(("requester", "graph", "shape", "policy_hash", "lineage"), "")
    run = {"id": NO_RUN, "thread_id": NO_THREAD, "status": RunStatus.SUCCEEDED, "settings": b"", "recoveries": 0}
    tx.append_if_absent(runs, run | names | times)


def reduce(tx: Tx, rows: Iterable[Outline]) -> None:
    """Turn effects that have ended into stubs."""
    for row in rows:
        columns = without_text(row.ending, tx.now) | _NAMELESS | dict.fromkeys(("version", "unsettled_under"))
        columns |= {"run_id": NO_RUN, "thread_id": NO_THREAD if row.has_key else row.thread_id, "same_as": None}
        if row.shares_folded:  # As all keys of 0.1.0 do. Their other spellings are recognised by their arguments.
            columns["arguments_digest"] = tx.encryption.digest(row.arguments_digest)
        tx.change(effects, row.id, **columns | {"asked": {} if row.was_edited else None})


def tidy(tx: Tx, tenant: str, changed: Collection[str]) -> None:
    """Delete the stubs that decide nothing, now that these effects have become stubs or lost their calls."""
    rows = outlines(tx, effects.c.id.in_(changed) & _IS_STUB) if changed else []
    if originals := {row.undoes or row.id for row in rows if row.thread_id == NO_THREAD}:
        _tidy_keyed(tx, tenant, originals)
    if keyless := [row for row in rows if row.thread_id != NO_THREAD]:
        _tidy_keyless(tx, keyless)


def _tidy_keyed(tx: Tx, tenant: str, ids: Collection[str]) -> None:
    asked = effects.alias()
    identities = select(asked.c.identity).where(asked.c.id.in_(ids))
    rows = outlines(tx, effects.c.identity.in_(identities) & _IS_STUB)
    is_undo = effects.c.identity.in_([undo_identity(tx, tenant, row.id) for row in rows])
    _delete_unused(tx, is_undo & _IS_STUB)
    with_undo = {row.undoes for row in tx.all(select(effects.c.undoes).where(is_undo))}
    unused = select(effects.c.id).where(effects.c.id.in_([row.id for row in rows]), ~_IS_POINTED_TO)
    free = {row.id for row in tx.all(unused)} - with_undo
    by_identity = defaultdict(list)
    for row in rows:
        by_identity[row.identity].append(row)
    _delete_unused(tx, effects.c.id.in_([id for same in by_identity.values() for id in _merge(tx, same, free)]))


def _tidy_keyless(tx: Tx, changed: Sequence[Outline]) -> None:
    is_early = effects.c.checkpoint_seq <= max(row.checkpoint_seq for row in changed)
    rows = outlines(tx, effects.c.thread_id.in_({row.thread_id for row in changed}) & is_early & _IS_STUB)
    last_sent = {(row.thread_id, row.name): row.id for row in rows if row.state == State.COMMITTED}
    _delete_unused(tx, effects.c.id.in_({row.id for row in rows} - set(last_sent.values())))


def _merge(tx: Tx, same: Sequence[Outline], free: set[str]) -> Iterator[str]:
    """Yield the ids of one key's stubs that can go, having added what they say to the one that stays."""
    sent = [row for row in same if row.state in _STRONGEST_LAST]
    heir = max(sent, key=lambda row: _STRONGEST_LAST.index(row.state), default=None)
    warnings = [row for row in same if row.ending == Ending.REJECTED or row.was_edited]
    is_held = heir is not None and heir.state == State.COMMITTED
    warning = None if is_held or heir in warnings else next(iter(warnings), None)
    going = [row for row in same if row.id in free and row not in (heir, warning)]
    if heir is not None and (used := sum(1 + (row.skipped_keys or 0) for row in going if row in sent)):
        tx.change(effects, heir.id, skipped_keys=(heir.skipped_keys or 0) + used)
    yield from (row.id for row in going)


def _delete_unused(tx: Tx, where: ColumnElement[bool]) -> None:
    tx.execute(effects.delete().where(where, ~_IS_POINTED_TO))


def leave(tx: Tx, thread_ids: Collection[int]) -> None:
    """Take their stubs from threads that are about to go, and have no calls left."""
    _delete_unused(tx, effects.c.thread_id.in_(thread_ids))
    tx.execute(effects.update().where(effects.c.thread_id.in_(thread_ids)).values(thread_id=NO_THREAD))
