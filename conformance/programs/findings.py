"""The faults that a checker can find."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    TWICE = "sent twice"
    UNAPPROVED = "sent without its approval"
    FALSELY_DONE = "reported done, but not sent"
    UNDONE_TWICE = "undone twice"
    UNDONE_WRONGLY = "undone wrongly"
    LEFT_STANDING = "left standing, with nobody told"
    AS_IF_IT_STOOD = "went on as if an undone effect stood"
    SIGNAL_TWICE = "signal used twice"
    BAD_WAIT = "wait ended wrongly"
    REFUSED = "refused, though nobody said no"
    BLIND = "asked about a repeat without being shown its original"
    FAILED = "failed without cause"
    STUCK = "stuck with nobody asked"
    ASKING = "asked without end"
    CRASHED = "process crashed or hung"


class Finding(NamedTuple):
    kind: Kind
    detail: str
