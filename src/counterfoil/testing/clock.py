"""Moving the database's clock, so that a test need not wait."""

from contextlib import closing
from datetime import UTC, datetime

from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import Duration, seconds
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database

_LEASE = 10


class Clock:
    """The database's time, as this process and its later forks read it. `datetime.now()` does not move with it."""

    def __init__(self, db: str) -> None:
        self._url = engines.parse(db)

    def now(self) -> datetime:
        with closing(Database(self._url, _LEASE, as_stored=True)) as db:
            return datetime.fromtimestamp(db.read(lambda tx: tx.now), UTC)

    def advance(self, by: Duration | None = None, *, to: datetime | None = None) -> None:
        """Move forward by a duration, or to a time. Call `app.recover()` next, which does whatever has come due."""
        if by is not None and to is None:
            engines.clock_offset.seconds += seconds(by, "The time to advance by")
        elif by is None and isinstance(to, datetime) and to.utcoffset() is not None:
            engines.clock_offset.seconds += max((to - self.now()).total_seconds(), 0)
        else:
            raise InvalidInput('Give either a duration, as in advance("3d"), or to= a datetime that has a time zone.')
