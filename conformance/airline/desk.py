"""What the harness asks of a runtime."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from conformance.airline.recordings import Message, Turn


@dataclass(frozen=True)
class Record:
    """What a runtime's database says of one conversation."""

    messages: tuple[Message, ...]
    approved: list[tuple[str, dict[str, Any]]] | None = None
    """The tool and arguments of each approval that was used. None if the runtime keeps no such record."""
    loose_ends: list[str] = field(default_factory=list)


class Desk(Protocol):
    def serve(self, turn: Turn) -> None:
        """See a turn through, approving every write. A process that died may have done any part of it."""

    def record(self, conversation: str) -> Record: ...

    def close(self) -> None: ...
