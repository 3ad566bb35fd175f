"""A backup is a SQLite file, whichever database it was taken from: our tables, a mark, and a manifest.

It is written under another name, and gets its own only once it is whole and on disk.
"""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import URL, Column, Connection, Double, MetaData, Table, select
from sqlalchemy.exc import NoResultFound

from counterfoil.core.errors import Conflict, InvalidInput, NotFound, Unavailable
from counterfoil.store import migrations
from counterfoil.store.admin import copy_rows, sessions
from counterfoil.store.admin.copy_rows import Report, Sums
from counterfoil.store.db import engines
from counterfoil.store.db.transaction import Tx
from counterfoil.store.migrations import BACKUP, LIVE, MOVED, Mark
from counterfoil.store.schema.columns import Json

_MANIFEST = Table("cf_backup", MetaData(), Column("taken_at", Double), Column("sums", Json))
_UNFINISHED = ".partial"


@dataclass(frozen=True)
class Manifest:
    taken_at: float
    """The time by the database's clock. It is no later than the snapshot that the backup holds."""
    sums: Sums

    def require_match(self, found: Sums, file: Path) -> None:
        if damaged := copy_rows.differences(found, self.sums):
            raise InvalidInput(
                f"The backup {file} is damaged: {', '.join(damaged)} no longer match what was written. "
                "Use another. Nothing was restored.",
                code="damaged",
            )


def take(url: URL, file: Path, report: Report) -> Manifest:
    file = Path(os.path.abspath(file.expanduser()))
    _require_free(file)
    with sessions.connected(url) as connection:  # Asked first, so that all which the backup lacks came later.
        mark = sessions.required_mark(connection)
        mark.require_role(LIVE, MOVED)
        mark.require_current()
        # A file that was moved lacks all that its successor has done.
        taken_at = copy_rows.last_change(connection) if mark.role == MOVED else Tx(connection).now
    try:
        with _unfinished(file) as draft, sessions.reading(url) as source, sessions.connected(draft) as target:
            target.exec_driver_sql("PRAGMA journal_mode = OFF")  # A draft that fails is thrown away.
            with sessions.writing(target):
                manifest = Manifest(taken_at, copy_rows.transfer(source, target, report))
                _MANIFEST.create(target)
                target.execute(_MANIFEST.insert().values(vars(manifest)))
                migrations.set_mark(target, mark._replace(role=BACKUP, token=""))
    except OSError as error:
        raise Unavailable(f"Cannot write {file}: {error.strerror}. Check its folder and its disk.") from error
    return manifest


def _require_free(file: Path) -> None:
    if os.path.lexists(file):
        raise Conflict(f"{file} already exists, and is never written over. Name a new file.", code="file_exists")


@contextmanager
def _unfinished(file: Path) -> Iterator[URL]:
    for killed in file.parent.glob(f".{glob.escape(file.name)}.{'?' * 8}{_UNFINISHED}"):
        killed.unlink()
    handle, draft = tempfile.mkstemp(_UNFINISHED, f".{file.name}.", file.parent)  # Only its owner can read it.
    os.close(handle)
    try:
        yield engines.parse(Path(draft))
        _require_free(file)
        os.replace(draft, file)
    finally:
        Path(draft).unlink(missing_ok=True)
    if os.name == "posix":  # The new name is durable only once its folder is.
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def manifest_of(backup: Connection) -> Manifest:
    try:
        return Manifest(*backup.execute(select(_MANIFEST)).one())
    except (NoResultFound, ValueError):
        raise InvalidInput(
            f"The backup {backup.engine.url.database} is damaged: its checksums cannot be read. Use another.",
            code="damaged",
        ) from None


@contextmanager
def opened(file: Path) -> Iterator[tuple[Connection, Manifest]]:
    """Open a backup in this release's schema. An older backup is migrated in a temporary copy."""
    url = engines.parse(file)
    if not os.path.isfile(url.database or ""):
        raise NotFound(f"There is no file {url.database}.", code="no_backup")
    with sessions.reading(url) as backup:
        mark = migrations.mark_of(backup)
        if mark is None or mark.role != BACKUP:
            raise InvalidInput(
                f"{url.database} is not a file from `counterfoil db backup`. If it is a copy of a database that was "
                "made some other way, put it in place and run `counterfoil db restore --in-place`.",
                code="not_a_backup",
            )
        mark.require_known()
        manifest = manifest_of(backup)
        if mark.revision == migrations.REVISIONS[-1]:
            yield backup, manifest
            return
        as_they_were = (Table(name, MetaData(), autoload_with=backup, resolve_fks=False) for name in manifest.sums)
        manifest.require_match(copy_rows.sums_of(backup, as_they_were), file)
    with (
        tempfile.TemporaryDirectory() as folder,
        sessions.connected(engines.parse(Path(shutil.copy(url.database or "", folder)))) as backup,
    ):
        with sessions.writing(backup):
            migrations.set_mark(backup, Mark(mark.revision))
            migrations.upgrade(Tx(backup))
        yield backup, Manifest(manifest.taken_at, copy_rows.sums_of(backup))
