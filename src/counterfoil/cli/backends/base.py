"""The `Backend` interface, through which a command acts on a database or on a server."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Protocol

from counterfoil.core.effect import Applied, Declined, NeverApplied
from counterfoil.core.errors import InvalidInput
from counterfoil.core.run import Checkpoint, Event, Pinned, Run, Wait
from counterfoil.core.trace import Trace
from counterfoil.core.undo import UndoPlan

Kind = Literal["run", "approval", "effect", "question"]
Outcome = Applied[Any] | NeverApplied | Declined

DB, URL, KEY = "COUNTERFOIL_DB", "COUNTERFOIL_URL", "COUNTERFOIL_API_KEY"
POLICY, MODE = "COUNTERFOIL_POLICY", "COUNTERFOIL_MODE"


@dataclass(frozen=True)
class Found:
    kind: Kind
    id: str
    run_id: str
    thread: str
    already_sent: tuple[str, ...] = ()
    """For an approval, the ids of the effects that its call may repeat."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """For an approval, those that it shows."""

    @classmethod
    def of(cls, kind: Kind, record: Any) -> "Found":
        where = record.id, record.id if kind == "run" else record.run_id, record.thread
        if kind != "approval":
            return cls(kind, *where)
        return cls(kind, *where, tuple(it["id"] for it in record.already_sent), record.arguments)


@dataclass(frozen=True)
class Start:
    input: Any
    graph: str | None
    thread: str | None
    request_id: str | None
    context: Any
    config: dict[str, Any] | None
    supersede: bool


@dataclass(frozen=True)
class Terms:
    """What goes with any answer to an approval."""

    reason: str | None
    rest_of_node: bool
    person: str | None = None
    """Who decided, if the caller only passes it on."""
    roles: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.roles and self.person is None:
            raise InvalidInput("--role says which roles a person has, so it needs --on-behalf-of.")


@dataclass(frozen=True)
class Suggest:
    """Builds a command line to suggest, with the options that point it at the same database or server."""

    options: tuple[str, ...]
    tenant: str = "default"
    is_server: bool = False
    policy: tuple[str, ...] = ()
    """`--policy` and `--mode`. On a database, every command that is suggested drives a run, and so takes them."""

    def __call__(self, *words: str) -> str:
        tenant = ("--tenant", self.tenant) if self.tenant != "default" and words[0] != "recover" else ()
        return " ".join(["counterfoil", *words, *map(shlex.quote, (*self.options, *tenant, *self.policy))])

    def with_text(self, command: str, *arguments: str, options: tuple[str, ...] = ()) -> str:
        """Suggest a command whose arguments are users' text, which neither a shell nor the command may act on."""
        quoted = map(shlex.quote, arguments)
        if any(it.startswith("-") for it in arguments):
            return " ".join([self(command, *options), "--", *quoted])
        return self(command, *quoted, *options)


class Backend(Protocol):
    """A database or a server, as the commands use it.

    A call that returns a run takes it to its next stop first. Only `find` and `checkpoint` expand ids.
    """

    @property
    def suggest(self) -> Suggest: ...

    def find(self, kind: Kind, prefix: str) -> Found: ...

    def thread(self, name: str) -> str: ...

    def checkpoint(self, thread: str, prefix: str) -> str: ...

    def listing(self, kind: Kind, status: str | None, thread: str | None, limit: int) -> list[Any]:
        """Return records of one kind, newest first. `thread` may be a prefix."""

    def waits(self, kind: str | None, thread: str | None, limit: int) -> list[Wait]: ...

    def timeline(self, run: Found) -> tuple[Run, list[Event]]: ...

    def trace(self, run: Found) -> Trace: ...

    def history(self, thread: str, before: str | None, limit: int) -> list[Checkpoint]: ...

    def mermaid(self, graph: str | None) -> tuple[str, str]:
        """Return the graph's name and its Mermaid drawing."""

    def policy(self, prefix: str) -> Pinned:
        """Return a policy that a run has had, by the start of its hash."""

    def audit(
        self, format: Literal["jsonl", "csv"], since: datetime | None, until: datetime | None
    ) -> AbstractContextManager[tuple[str, Iterator[bytes]]]:
        """Open the audit export. Give the tenant's name, and the export in pieces."""

    def start(self, request: Start) -> Run: ...

    def approve(self, approval: Found, arguments: dict[str, Any] | None, terms: Terms) -> Run: ...

    def reject(self, approval: Found, terms: Terms) -> Run: ...

    def same(self, approval: Found, effect: str | None, terms: Terms) -> Run: ...

    def answer(self, question: Found, value: Any) -> Run: ...

    def resolve(self, effect: Found, outcome: Outcome, attempt: int | None, reason: str | None) -> Run: ...

    def signal(self, thread: str, name: str, value: Any, request_id: str | None) -> str:
        """Send a signal, and return its thread's whole name."""

    def complete(self, reference: str, outcome: Applied[Any] | Declined, effect: str | None) -> None: ...

    def undo_plan(self, target: Found) -> UndoPlan: ...

    def undo(self, target: Found, plan: str | None, reason: str | None) -> Run: ...

    def dismiss(self, effect: Found, reason: str | None) -> None: ...

    def cancel(self, run: Found, *, undo: bool) -> Run: ...

    def retry(self, run: Found) -> Run: ...

    def fork(self, thread: str, checkpoint: str, update: Any, as_node: str | None) -> Run: ...

    def recover(self) -> tuple[list[Run], bool]:
        """Return the runs that moved, and whether there was a project whose graphs could move them."""
