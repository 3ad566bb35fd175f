"""What the engine needs of the framework whose code it runs. `runtime.graph_host` is LangGraph's side of this."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from counterfoil.core.effect import Effect
from counterfoil.core.errors import InvalidInput, Problem
from counterfoil.core.run import Run
from counterfoil.gate.declare.catalog import Catalog
from counterfoil.gate.declare.results import Codec
from counterfoil.gate.leg import Halt, Leg
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.runs.batch import Batch
from counterfoil.store.runs.queries import EffectDetails, RunRows
from counterfoil.store.runs.runs import QueuedRun
from counterfoil.store.runs.stops import Pause
from counterfoil.store.schema import QuestionRecord, RunRecord, SdkRunRecord, ThreadRecord

UNREAD: Any = object()
"""Stands for an output that has to be read from the checkpoint."""


@dataclass(frozen=True)
class Finished:
    output: Any


StopReason = Finished | Pause | Problem | Halt
"""Why a leg stopped. Its run then succeeds, waits, fails or is queued again."""


class Driver(Protocol):
    """Runs one leg."""

    def context(self) -> Any:
        """Return what `current().context` gives in the leg."""

    async def drive(self, leg: Leg, feed: Any) -> StopReason | BaseException:
        """Run the code until it stops. An exception is returned where the lease or the database is gone."""

    def drain(self) -> None:
        """Stop once the present step is over."""

    def note_stop(self, tx: Tx, run: RunRecord, stop: StopReason) -> None:
        """Add to the transaction that has recorded the stop."""


class Program(Protocol):
    """The code that carries a run on, such as one graph."""

    @property
    def version(self) -> str | None: ...

    @property
    def shape(self) -> str: ...

    def carry_over(self, run: RunRecord, thread: ThreadRecord) -> Batch:
        """Return what must be written for the run to go on under this code. Raise `Conflict` if it cannot."""

    def begin(self, tx: Tx, run: RunRecord, thread: Thread, sdk_run: SdkRunRecord | None) -> Driver:
        """Read what a leg needs, in the transaction that claims it."""


class Host(Protocol):
    catalog: Catalog
    codec: Codec
    graph_names: list[str]

    def graph_name(self, run: RunRecord | QueuedRun) -> str | None:
        """Return the name under which this process has the run's code, or None if it lacks it."""

    def at_hand(self, run: RunRecord, new_on: Thread | None = None) -> Program | None:
        """Return the run's program, if no user code has to make it. With `new_on`, if it also needs no migration."""

    def open(self, run: RunRecord, thread: str) -> AbstractAsyncContextManager[Program]:
        """Make the run's program for one leg. Raise `InvalidInput` if user code fails to."""

    def effects_of(self, run: RunRecord, thread: str) -> AbstractAsyncContextManager[Catalog | None]:
        """Make sure of the code of the run's effects, and give the catalog. Give None if this process lacks it."""

    def context_of(self, run: RunRecord) -> Any: ...

    def packed_answer(self, question: QuestionRecord, value: Any) -> bytes:
        """Check an answer against its question, and return it as it is stored."""

    def bad_answer(self, question: QuestionRecord) -> InvalidInput:
        """Return the error for an answer that the run's code would not take."""

    def view(self, rows: RunRows, output: Any = UNREAD) -> Run:
        """Return a run as callers see it."""

    def effect_view(self, row: EffectDetails) -> Effect:
        """Return an effect as callers see it."""

    def do_what_is_due(self) -> None:
        """Do the part of a sweep that has to understand the framework's state."""

    def purge(self, tx: Tx) -> None:
        """Delete what the host's own settings say has expired."""

    def close(self) -> None: ...
