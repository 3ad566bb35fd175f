"""Moving a SQLite deployment to PostgreSQL, so that at no moment can runs go on in both.

1. The rows go into the target, under a mark that lets nobody open it.
2. The source gets a mark that lets nobody open it.
3. The target's mark comes off.

Each step is one commit, and the source is held exclusively throughout. After a kill, the same command does what is
left. Both marks carry one token, so that only the copy which retired the source can be opened.
"""

import secrets
import socket
from dataclasses import dataclass

from sqlalchemy import URL, Connection, func, select

from counterfoil.core.errors import Conflict, InvalidInput, Unavailable
from counterfoil.core.run import LIVE as UNFINISHED
from counterfoil.core.values import digest
from counterfoil.store import migrations
from counterfoil.store.admin import copy_rows, sessions
from counterfoil.store.admin.copy_rows import Report
from counterfoil.store.db import dump_detection, engines
from counterfoil.store.db.transaction import Tx
from counterfoil.store.migrations import ARRIVING, LIVE, MOVED, Mark
from counterfoil.store.schema import runs, status_in, threads


@dataclass(frozen=True)
class Moved:
    threads: int
    unfinished_runs: int


def move(source_url: URL, target_url: URL, report: Report) -> Moved:
    if engines.path_of(source_url) is None or engines.path_of(target_url) is not None:
        raise InvalidInput(
            "copy moves a SQLite database to PostgreSQL, as in `counterfoil db copy postgresql://user@host/name --db "
            "counterfoil.db`. Any other way, use backup and restore."
        )
    with sessions.connected(source_url) as source:
        sessions.take_alone(source)
        mark = sessions.required_mark(source)
        mark.require_role(LIVE, MOVED)
        mark.require_current()
        with sessions.connected(target_url) as target:
            if mark.role == LIVE:
                mark = _fill(source, target, mark, report)
                report("retiring the source")
                source.rollback()
                with engines.explaining(source_url), sessions.writing(source):
                    migrations.set_mark(source, mark)
            report("opening the copy")
            with sessions.writing(target):
                if migrations.mark_of(target) != mark._replace(role=ARRIVING):
                    raise Conflict(
                        f"{source_url.database} has been moved already, and {sessions.name_of(target_url)} holds no "
                        "unfinished copy of it. Use the database that it was moved to. If that is lost, back this file "
                        "up and restore the backup.",
                        code="database_moved",
                    )
                migrations.set_mark(target, Mark(mark.revision))
                counts = (threads.c.deleted_at.is_(None), status_in(runs, UNFINISHED))
                return Moved(*(target.scalar(select(func.count()).where(it)) or 0 for it in counts))


def _fill(source: Connection, target: Connection, mark: Mark, report: Report) -> Mark:
    """Copy the rows to the target and compare them. Return the mark that retires the source."""
    origin = digest(socket.gethostname(), source.engine.url.database)[:8]
    token = origin + secrets.token_hex(4)
    with sessions.writing(target):
        copy_rows.make_room(target, leftover=origin)
        read = copy_rows.transfer(source, target, report)
        report("comparing")
        if differing := copy_rows.differences(copy_rows.sums_of(target), read):
            raise Unavailable(
                f"PostgreSQL did not give back what was written to {', '.join(differing)}. "
                "Run `counterfoil db check` on the source. Nothing was changed."
            )
        copy_rows.release_holds(target)
        dump_detection.accept_as_current(Tx(target))
        migrations.set_mark(target, Mark(mark.revision, ARRIVING, token))
        target.exec_driver_sql(f"ANALYZE {', '.join(read)}")  # Or the first queries would be planned for empty tables.
    return Mark(mark.revision, MOVED, token)
