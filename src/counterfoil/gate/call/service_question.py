"""A service's own question about a call. The call is made again once a person has answered.

The answer is found by an id that the caller derives from the question's content, never by position. So it counts
only for the question that was shown.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Asking(Exception):
    """Raised by an attempt that did nothing, for want of an answer."""

    id: str
    value: Any
    response_schema: dict[str, Any] | None = None
    covers_earlier_attempts: bool = False
    """The service has also said that nothing was ever done under this key."""

    def __str__(self) -> str:
        return "The service asked a question."
