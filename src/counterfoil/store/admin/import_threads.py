"""Recording a thread that another saver had. It gets one run, to which all its checkpoints belong."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from counterfoil.core.erasure import ERASED
from counterfoil.core.errors import Conflict, Problem
from counterfoil.core.run import RunStatus
from counterfoil.core.values import digest
from counterfoil.store import schema
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import questions
from counterfoil.store.effects.questions import Asked
from counterfoil.store.runs import runs, stops
from counterfoil.store.runs.batch import Batch
from counterfoil.store.runs.runs import Request
from counterfoil.store.state import checkpoints

_MIDWAY = Problem(
    "imported_midway",
    "When it was imported, this thread had steps left and was waiting for no answer. Whatever its open step had "
    "done by then is not in the ledger. Retry the run to carry on from there.",
)


@dataclass(frozen=True)
class ImportedState:
    """The state in which the other saver left a thread."""

    tasks: Sequence[str]
    """The ids of the tasks of its open step."""
    begun: Sequence[str]
    """The ids of the tasks, at any depth, that are known to have begun and not finished."""
    asked: Sequence[Asked]
    answered: Sequence[tuple[Asked, bytes]]
    """The earlier questions of the tasks that are still open, each with its answer."""

    @property
    def status(self) -> RunStatus:
        return RunStatus.WAITING if self.asked else RunStatus.FAILED if self.tasks else RunStatus.SUCCEEDED


def identified(request: Request, progress: str) -> Request:
    """Give an import its request id. That outlasts the thread, so a deleted thread does not come back paused."""
    return replace(request, request_id=f"import-{digest(request.thread)[:32]}", digest=progress)


def has_arrived(tx: Tx, request: Request) -> bool:
    """Return whether the thread has been imported. Raises `Conflict` if it has not, and cannot be."""
    try:
        if runs.find_request(tx, request):
            return True
    except Conflict as error:
        if runs.was_removed(tx, request.by.tenant, schema.filled(request.request_id)):
            raise Conflict("It was imported before, and retention has removed the record of that since.") from None
        since = "been erased here" if error.code == ERASED else "gone on in the source"
        raise Conflict(f"It was imported before, and has {since} since.") from None
    if runs.find_thread(tx, request.by.tenant, str(request.thread)):
        raise Conflict("Another thread of that name exists here.")
    return False


def record(tx: Tx, request: Request, state: Batch, imported: ImportedState, by: str) -> bool:
    """Store the thread, or return False if another import has. No webhook is sent: nothing happened to the run."""
    if has_arrived(tx, request):
        return False
    thread = runs.new_thread(tx, request.by, str(request.thread))
    tx.emit(thread.id, None, "thread.imported", by=by, checkpoints=len(state.checkpoints))
    run = runs.accept(tx, thread, request)
    saved, blobs, writes = (
        [{**row, "thread_id": thread.id} for row in rows] for rows in (state.checkpoints, state.blobs, state.writes)
    )
    Batch(saved, blobs, writes).save_state(tx, thread, run.id)
    for asked, answer in imported.answered:  # A task gets its answers from these rows, in order.
        questions.insert(tx, run, asked, answer)
    for asked in imported.asked:
        questions.ask(tx, run, asked)
    head, error = checkpoints.head_id(tx, thread.id), _MIDWAY if imported.status == RunStatus.FAILED else None
    tx.change(schema.runs, run.id, status=imported.status, checkpoint_id=head, error=error and asdict(error))
    begun = {"paused": imported.begun, "midway": imported.tasks if error else []}
    tx.change(schema.runs, run.id, begun_elsewhere={**begun, "checkpoint_seq": thread.checkpoint_seq})
    stops.note_shown(tx, run.id, head)
    tx.emit(
        thread.id, run.id, f"run.{imported.status}", **({"code": error.code, "message": error.message} if error else {})
    )
    return True
