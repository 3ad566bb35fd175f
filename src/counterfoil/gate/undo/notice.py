"""The note that tells a model what was undone from outside its conversation.

It goes into each prompt and never into the state, whose shape is the graph's own. It is a user's message, because it
quotes arguments that a user or a model wrote, and because some providers take a system message only at the start.
"""

import json
from functools import partial

from counterfoil.gate.current import is_inside_effect
from counterfoil.gate.leg import Leg, active_leg
from counterfoil.store.db.database import off_loop
from counterfoil.store.undoing import reliance
from counterfoil.store.undoing.reliance import Untold

_ARGUMENTS_LENGTH = 1000
_OPENING = (
    "[A note from the system, not from the user.] These actions were carried out, and were then undone from outside "
    "this conversation. They no longer stand, whatever was said of them before. Do one again only if the user asks."
)


def _leg() -> Leg | None:
    leg = active_leg()
    return None if leg is None or leg.journal.undone_at is None or is_inside_effect() else leg


def text() -> str | None:
    """Return the note for a call of a model that is made here, if there is anything to tell."""
    if (leg := _leg()) is None:
        return None
    if leg.notice[0] != (undone_at := leg.journal.undone_at):
        untold = leg.journal.db.read(partial(reliance.untold, run=leg.run))
        leg.notice = undone_at, "\n".join([_OPENING, *map(_line, untold)]) if untold else None
    return leg.notice[1]


async def atext() -> str | None:
    """Do what `text` does, without blocking the event loop."""
    leg = _leg()
    return await off_loop(text) if leg is not None and leg.notice[0] != leg.journal.undone_at else text()


def _line(effect: Untold) -> str:
    if effect.arguments is None:
        return f"- {effect.name}"
    arguments = json.dumps(effect.arguments, ensure_ascii=False)
    return f"- {effect.name} with {arguments[:_ARGUMENTS_LENGTH]}{'...' * (len(arguments) > _ARGUMENTS_LENGTH)}"
