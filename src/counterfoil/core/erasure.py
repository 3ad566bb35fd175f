"""The record of an erasure."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

Kind = Literal["thread", "user", "tenant"]

ERASED = "erased"
"""The error code that replaces an erased one, and that refuses an action whose result has been erased."""
GONE = "Erased."
"""What stands in the place of an erased message."""


@dataclass(frozen=True)
class Erasure:
    id: str
    kind: Kind
    subject: str
    """The pseudonym that the thread or the user now has, or the tenant's name."""
    by: str
    threads: int
    started_at: datetime
    finished_at: datetime | None
    """None for one that was interrupted or held up. Asking for it again carries it on."""
