"""The rules by which the first few characters of an id may stand for all of it."""

import re
from collections.abc import Sequence

from counterfoil.core.errors import InvalidInput, NotFound
from counterfoil.core.values import checked_name

# As in git. With fewer, an empty shell variable or a slip of the finger could approve something.
SHORTEST = 4
SHOWN = 5
_WHOLE = re.compile(r"[0-9a-f]{32}")
_GENERATED = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def is_whole(id: str) -> bool:
    """Return whether `id` has the form of a run's, an approval's, an effect's, a question's or a trace's id."""
    return _WHOLE.fullmatch(id) is not None


def is_generated(thread: str) -> bool:
    return _GENERATED.fullmatch(thread) is not None


def checked_prefix(prefix: str, kind: str) -> str:
    if len(prefix) < SHORTEST:
        raise InvalidInput(f"Give at least {SHORTEST} characters of the {kind}'s id. Got {prefix!r}.")
    return checked_name(prefix, f"The {kind}'s id").lower()


def only(found: Sequence[str], kind: str, prefix: str) -> str:
    if not found:
        raise NotFound(f"There is no {kind} {prefix!r}. Check the id, the tenant and the database.")
    if len(found) > 1:
        listed = ", ".join(found[:SHOWN]) + (" and more" if len(found) > SHOWN else "")
        raise InvalidInput(f"{prefix!r} fits more than one {kind}: {listed}. Give more of the id.", code="ambiguous_id")
    return found[0]
