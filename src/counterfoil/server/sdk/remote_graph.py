"""A `RemoteGraph` that is a node of another graph, when that graph is resumed.

The node runs again, so it sends its input again, and passes on its caller's answers only in `configurable`. This
turns that into the request that is meant, which is then checked like any other. A bare answer is not passed on.
"""

from counterfoil.core.approval import ApprovalStatus
from counterfoil.core.ids import is_whole
from counterfoil.core.run import QuestionStatus, RunStatus
from counterfoil.graph.langgraph_internals import RESUME_MAP, RESUMING
from counterfoil.server.sdk.requests import Command, RunCreate
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import queries, runs
from counterfoil.store.runs.queries import ApprovalDetails, QuestionDetails
from counterfoil.store.schema import ThreadRecord

_PENDING = (ApprovalStatus.PENDING, QuestionStatus.PENDING)


def is_resuming(body: RunCreate) -> bool:
    return body.input is not None and body.command is None and body.config.configurable.get(RESUMING) is True


def meant(tx: Tx, body: RunCreate, thread: ThreadRecord) -> RunCreate | None:
    """Return the request that is meant, or None if the calling graph had not paused for this thread."""
    given = body.config.configurable.get(RESUME_MAP)
    answers = given if isinstance(given, dict) else {}
    named = [
        row
        for id in filter(is_whole, answers)
        if (
            row := queries.in_thread(tx, ApprovalDetails, thread.id, id)
            or queries.in_thread(tx, QuestionDetails, thread.id, id)
        )
    ]
    if not (named or (thread.last_run_id and runs.get(tx, thread.last_run_id).status == RunStatus.WAITING)):
        return None
    # What was decided elsewhere is passed over, or the other graph could never get past this node.
    resume = {row.id: answers[row.id] for row in named if row.status in _PENDING}
    return body.model_copy(update={"input": None, "command": Command(resume=resume) if resume else None})
