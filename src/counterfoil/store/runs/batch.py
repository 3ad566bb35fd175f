"""`Batch`: the writes of a leg that commit together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Protocol, TypeVar

from counterfoil.core.run import Usage
from counterfoil.core.stream import TOKENS, Part
from counterfoil.core.tokens import Token, packed
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.effects import budgets
from counterfoil.store.runs import runs
from counterfoil.store.state import checkpoints, replies
from counterfoil.store.streams import spans as traces
from counterfoil.store.streams import stream_parts

T = TypeVar("T")


class Recordable(Protocol):
    id: str

    def record(self) -> list[Any]: ...


@dataclass
class Batch:
    checkpoints: list[dict[str, Any]] = field(default_factory=list)
    blobs: list[dict[str, Any]] = field(default_factory=list)
    writes: list[dict[str, Any]] = field(default_factory=list)
    events: list[tuple[str, dict[str, Any]] | Token] = field(default_factory=list)
    parts: list[Part | Token] = field(default_factory=list)
    sdk_run_id: str = ""
    """The SDK run of the tokens among `parts`."""
    holds_input: bool = False
    usage: Usage | None = None
    models: dict[str, list[str]] | None = None
    spans: dict[str, Recordable] = field(default_factory=dict)
    """Spans by id. They cause no commit, and wait for the next: at the latest, the lease's renewal."""
    replies: dict[str, bytes | None] = field(default_factory=dict)
    """Models' replies by id, with None for one to delete. They too wait for another commit."""
    drafts: dict[str, bytes | None] = field(default_factory=dict)
    """The same for the notes of messages that have been shown, which are stored with the replies."""
    has_unseen_parts: bool = False
    """Whether any of `parts` will be shown only once it has committed."""
    tried_at: int | None = None
    """The thread's `part_seq` when a transaction last tried to save this."""

    def __len__(self) -> int:
        state = len(self.checkpoints) + len(self.writes)
        return state + len(self.events) + len(self.parts) + len(self.drafts) + bool(self.usage)

    def __add__(self, later: "Batch") -> "Batch":
        return Batch(
            self.checkpoints + later.checkpoints,
            self.blobs + later.blobs,
            self.writes + later.writes,
            self.events + later.events,
            self.parts + later.parts,
            self.sdk_run_id or later.sdk_run_id,
            self.holds_input or later.holds_input,
            later.usage or self.usage,
            later.models or self.models,
            self.spans | later.spans,
            self.replies | later.replies,
            self.drafts | later.drafts,
            self.has_unseen_parts or later.has_unseen_parts,
        )

    def save_state(self, tx: Tx, thread: Thread, run_id: str | None) -> None:
        stamped = [{**row, "run_id": run_id} for row in self.checkpoints]
        checkpoints.save(tx, thread, stamped, self.blobs, self.writes)

    def drop_what_landed(self, thread: Thread) -> None:
        """Drop the parts, if the connection was cut during a commit that stored them."""
        if self.tried_at not in (None, thread.part_seq):
            self.parts = []

    def save(self, tx: Tx, thread: Thread, run_id: str) -> None:
        self.drop_what_landed(thread)
        self.tried_at = thread.part_seq
        self.save_state(tx, thread, run_id)
        parts = _in_rows(self.parts)
        stream_parts.add(
            tx, thread, [Part(self.sdk_run_id, TOKENS, it) if isinstance(it, bytes) else it for it in parts]
        )
        replies.save(tx, thread.id, self.replies | self.drafts)
        traces.add(tx, thread, run_id, [span.record() for span in self.spans.values()])
        if self.holds_input:
            runs.note_input_stored(tx, run_id)
        if self.usage:
            budgets.record(tx, thread, run_id, self.usage, self.models)
        for entry in _in_rows(self.events):
            if isinstance(entry, bytes):
                stream_parts.add_for_followers(tx, thread, run_id, entry)
                continue
            kind, data = entry
            tx.emit(thread.id, run_id, kind, **data)
            if kind.startswith("gate.") and kind != "gate.passed":
                budgets.count_gate_failure(tx, thread.tenant, data["contract"])


def _in_rows(queued: Sequence[T | Token]) -> Iterator[T | bytes]:
    """Pack each stretch of tokens as one row, and pass on what lies between them."""
    for are_tokens, stretch in groupby(queued, lambda it: isinstance(it, Token)):
        items: list[Any] = list(stretch)
        yield from [packed(items)] if are_tokens else items
