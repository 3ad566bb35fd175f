"""Judges each trip by the suppliers' logs and the inbox, and nothing else."""

from collections import Counter
from collections.abc import Iterator

PARTS = ("flight", "hotel", "charge")
BOOKED, NOTHING, INBOX, BROKEN = "booked and charged once", "nothing standing", "in the inbox", "half done"


def standing(log) -> Counter:
    cancelled = {entry.number for entry in log if entry.what.endswith(" cancelled")}
    return Counter(entry.what for entry in log if entry.what in PARTS and entry.number not in cancelled)


def outcome(log, items) -> str:
    """`items` are the trip's entries in the inbox."""
    if items:
        return INBOX
    return BOOKED if standing(log) == Counter(PARTS) else BROKEN if standing(log) else NOTHING


def findings(log, items) -> Iterator[str]:
    """Yield what is wrong with a trip. The inbox excuses an unfinished one, but no second send or lost message."""
    did, stands, ended = Counter(entry.what for entry in log), standing(log), outcome(log, items)
    if ended == BROKEN:
        yield f"is half done, with {dict(stands)} standing and nothing in the inbox"
    if did["charge"] > 1 or did["transfer"] > did["order"]:
        yield f"was sent to the bank {did['transfer']} times, and charged {did['charge']} times"
    for part in PARTS:
        if stands[part] > 1 or did[part] > did["order"]:
            yield f"got its {part} {did[part]} times"
        made = Counter(entry.number for entry in log if entry.what == part)
        if Counter(entry.number for entry in log if entry.what == f"{part} cancelled") - made:
            yield f"had a {part} cancelled twice, or one that it never got"
    if did["gave up"]:
        yield "kept its traveller waiting for minutes"
    if did["callback refused"]:
        yield "had a true callback refused"
    taken = {str(entry.number) for entry in log if entry.what == "callback taken"}
    if any(item["kind"] == "unknown" and item["reference"] in taken for item in items):
        yield "lost a callback that had been taken"
    if ended == BOOKED and did["undo taken"]:
        yield "still stands, though its undo was taken"
    last_order = log[max((at for at, entry in enumerate(log) if entry.what == "order"), default=0) :]
    was_due = did["hotel"] == did["order"] and any(entry.what == "passport in time" for entry in last_order)
    if ended == NOTHING and was_due and did["transfer"] == 0 and not did["cancelling"]:
        yield "lost a passport that had come in time"
