"""Writes the effects of a trip, and the function that takes one."""

from conformance.programs.model import Trip, TripEffects

_CANCEL = {
    "undo()": ["{await_}{a}undo()"],
    "undo(effects)": ["{await_}{a}undo(charge, book_hotel)", "{await_}{a}undo(book_flight)"],
    "direct": ["for cancel in reversed([cancel_flight, cancel_hotel][: len(held)]):", "    {await_}cancel(trip)"],
}
_WAITS = {
    "sleep": ["agency.note_waiting({site})", '{await_}{a}sleep("1h")', "agency.note_outcome({site}, None)"],
    "signal": [
        "agency.note_waiting({site})",
        "with agency.noting_timeout({site}):",
        '    agency.note_outcome({site}, {await_}{a}wait_for("passport", type=str, timeout="2h"))',
    ],
    "question": ['interrupt("Go on?")'],
    "hiccup": ["service.hiccup(trip)"],
}


def effects(given: TripEffects, is_async: bool) -> list[str]:
    shared = ['key="{trip}"']
    shared += {None: [], "lookup": ["lookup=agency.lookup"], "dedupe": ['dedupe_window="1d"']}[given.recovery]

    def block(signature: str, request: str, *options: str) -> str:
        method, arguments = request.split(" ", 1)
        call = f"await asyncio.to_thread(agency.{method}, {arguments})" if is_async else f"agency.{method}({arguments})"
        head = f"@effect({', '.join([*shared, *options])})\n{'async ' * is_async}def {signature} -> str:"
        return f"{head}\n    return {call}"

    approved = ["approve=True"] * given.undos_need_approval
    reverse = "reverse current().undoing.result"
    blocks = []
    for what in ("flight", "hotel"):
        blocks.append(block(f"book_{what}(trip: str)", f'book "{what}", trip'))
        blocks.append(block(f"cancel_{what}(trip: str)", reverse, f"undoes=book_{what}", *approved))
    editable = ["approve=True", 'editable=["cents"]'] * given.charge_needs_approval
    return [
        *blocks,
        block("charge(trip: str, card: str, cents: int)", "charge trip, card, cents", *editable),
        block("refund(trip: str, cents: int)", f"{reverse}, cents", "undoes=charge", *approved),
    ]


def body(trip: Trip, is_async: bool) -> list[str]:
    """Return the lines of a function of `trip`, which tries each card until one pays."""
    words = {"await_": "await " * is_async, "a": "a" * is_async}
    book = "{await_}book(trip)"
    if trip.books_in_tasks:
        book = "await in_task(book)(trip)" if is_async else "in_task(book)(trip).result()"
    attempt = ["for book in (book_flight, book_hotel):", f"    held.append({book})"]
    attempt.append("    agency.note_held(trip, attempt, held[-1])")
    for number, wait in enumerate(trip.waits):
        site = f'f"{{{{trip}}}}, attempt {{{{attempt}}}}, wait {number}"'
        attempt += [line.replace("{site}", site) for line in _WAITS[wait]]
    attempt.append("held.append({await_}charge(trip, card, 120))")
    handler = [f"agency.note_undoing(trip, attempt, error, whole_run={trip.undoes_whole_run})", *_CANCEL[trip.cancel]]
    handler += ["if not isinstance(error, Declined | TimedOut):", "    raise"] * trip.catches_everything
    lines = [
        f"for attempt, card in enumerate({list(trip.cards)}):",
        "    held = []",
        "    try:",
        *(f"        {line}" for line in attempt),
        f"    except {'Exception' if trip.catches_everything else '(Declined, TimedOut)'} as error:",
        *(f"        {line}" for line in handler),
        "        agency.note_cancelled(trip, attempt)",
        "    else:",
        "        return agency.note_confirmed(trip, held)",
    ]
    return [line.format(**words) for line in lines]


def in_task(is_async: bool) -> str:
    keyword, awaiting = ("async def", "await ") if is_async else ("def", "")
    booking = f"    {keyword} booking(trip):\n        return {awaiting}book(trip)"
    return f"def in_task(book):\n{booking}\n\n    return task(booking)"
