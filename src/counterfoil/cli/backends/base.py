"""The `Backend` interface, through which a command acts on a database or on a server."""

import shlex
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from counterfoil.core.effect import Applied, Declined, NeverApplied
from counterfoil.core.run import Checkpoint, Event, Pinned, Run
from counterfoil.core.trace import Trace

Kind = Literal["run", "approval", "effect", "question"]
Outcome = Applied[Any] | NeverApplied | Declined

DB, URL, KEY = "COUNTERFOIL_DB", "COUNTERFOIL_URL", "COUNTERFOIL_API_KEY"
POLICY, MODE = "COUNTERFOIL_POLICY", "COUNTERFOIL_MODE"


@dataclass(frozen=True)
class Found:
    id: str
    run_id: str
    thread: str
    already_sent: tuple[str, ...] = ()
    """For an approval, the ids of the effects that its call may repeat."""

    @classmethod
    def of(cls, kind: Kind, record: Any) -> "Found":
        sent = tuple(it["id"] for it in record.already_sent) if kind == "approval" else ()
        return cls(record.id, record.id if kind == "run" else record.run_id, record.thread, sent)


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


class Backend(Protocol):
    """A database or a server, as the commands use it.

    A call that returns a run takes it to its next stop first. Only `find`, `thread` and `checkpoint` expand ids.
    """

    @property
    def suggest(self) -> Suggest: ...

    def find(self, kind: Kind, prefix: str) -> Found: ...

    def thread(self, name: str) -> str: ...

    def checkpoint(self, thread: str, prefix: str) -> str: ...

    def listing(self, kind: Kind, status: str | None, thread: str | None, limit: int) -> list[Any]:
        """Return records of one kind, newest first. `thread` may be a prefix."""

    def timeline(self, run: Found) -> tuple[Run, list[Event]]: ...

    def trace(self, run: Found) -> Trace: ...

    def history(self, thread: str, before: str | None, limit: int) -> list[Checkpoint]: ...

    def mermaid(self, graph: str | None) -> tuple[str, str]:
        """Return the graph's name and its Mermaid drawing."""

    def policy(self, prefix: str) -> Pinned:
        """Return a policy that a run has had, by the start of its hash."""

    def start(self, request: Start) -> Run: ...

    def decide(self, approval: Found, reason: str | None, *, approve: bool, rest_of_node: bool) -> Run: ...

    def same(self, approval: Found, effect: str | None, reason: str | None, *, rest_of_node: bool) -> Run: ...

    def answer(self, question: Found, value: Any) -> Run: ...

    def resolve(self, effect: Found, outcome: Outcome, attempt: int | None, reason: str | None) -> Run: ...

    def cancel(self, run: Found) -> Run: ...

    def retry(self, run: Found) -> Run: ...

    def fork(self, thread: str, checkpoint: str, update: Any, as_node: str | None) -> Run: ...

    def recover(self) -> tuple[list[Run], bool]:
        """Return the runs that moved, and whether there was a project whose graphs could move them."""
