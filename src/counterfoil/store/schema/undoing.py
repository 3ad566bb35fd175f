"""The table of what each call of `undo()` set out to reverse."""

from dataclasses import dataclass

from counterfoil.store.schema.columns import AsJson, Key, ThreadId, table


@dataclass(frozen=True)
class UndoListRecord:
    thread_id: Key[ThreadId]
    scope: Key[str]
    call: Key[str]  # The effects that the call names, and which of its scope's like calls it is.
    path: str
    effect_ids: AsJson[list[str]]  # Newest first.
    run_id: str | None = None  # The run that made it. It is set when the list is stored.


undo_lists = table("cf_undo_lists", UndoListRecord)
