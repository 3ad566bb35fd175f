"""Which SDK runs must be kept, because the run that started them can be replayed and would come back for them."""

from sqlalchemy import exists, or_

from counterfoil.core.run import LIVE, RunStatus
from counterfoil.store.schema import children, legs, runs, threads

_RUN, _THREAD = runs.alias(), threads.alias()

IS_AWAITED = exists().where(
    children.c.id == legs.c.id,
    _RUN.c.id == children.c.run_id,
    _THREAD.c.id == children.c.thread_id,
    _THREAD.c.deleted_at.is_(None),
    or_(
        *(_RUN.c.status == status for status in LIVE),
        (_RUN.c.status == RunStatus.FAILED) & (_THREAD.c.last_run_id == _RUN.c.id),
    ),
)
"""A condition for a query of `legs`."""
