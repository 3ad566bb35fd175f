"""A SQLite database as files on a disk: creating them, noticing that they are gone, and checkpointing the WAL.

**SQLite does not notice that its files were deleted or replaced,** and goes on committing where no later process will
look. So each transaction first checks that the paths still lead to the files that are open. One that was written over
keeps its inode. That shows in the header's `application_id`, which starts at random and counts checkpoints.
The last count is also noted beside the database, so an older copy that is put in its place is refused on opening.

**A checkpoint must not overlap another connection's commit.** Before SQLite 3.51.3, a commit that restarts the WAL just
as a checkpoint begins can be left out of every later checkpoint (the "WAL-reset bug"). SQLite's automatic checkpoints
take no write lock, and its stricter modes go on without one when it is busy. So they are off, and one connection holds
the write lock while another checkpoints.
"""

import logging
import os
import random
import sqlite3
import threading
from contextlib import closing, suppress
from pathlib import Path

from counterfoil.core.errors import Conflict, Unavailable

log = logging.getLogger("counterfoil")

_OLDEST_VERSION = (3, 35)  # The first with RETURNING.
# How long SQLite waits for another process's write. Ours take milliseconds.
_BUSY_SECONDS = 30.0
# A checkpoint that would wait longer is left to the next commit.
_CHECKPOINT_BUSY_SECONDS = 0.05
WAL_BYTES = 4 << 20
"""A WAL that has outgrown this is checkpointed, and then cut back to it. It is about SQLite's own default."""
# More checkpoints than one process could miss. A count that has jumped further belongs to another database.
_MOST_CHECKPOINTS = 1 << 24
# A file that is further behind the noted count than this is more likely another database than an older copy.
_FURTHEST_BACK = 1 << 16

# Closing any descriptor of a file drops all the process's locks on it, so no thread may connect while one creates it.
_creating = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_creating.acquire, after_in_parent=_creating.release, after_in_child=_creating.release)


def prepare(path: Path) -> None:
    """Refuse a SQLite that is too old, and create the file, if there is none, for its owner alone.

    SQLite gives the WAL and its index the mode of the main file.
    """
    if sqlite3.sqlite_version_info < _OLDEST_VERSION:
        raise Unavailable(
            f"This Python has SQLite {sqlite3.sqlite_version}, and Counterfoil needs 3.35 or later. Use a Python that "
            "brings its own, such as one from `uv python install`, or use PostgreSQL.",
            code="old_sqlite",
        )
    with _creating, suppress(OSError):  # It exists already, or connecting will say what is wrong.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def owners_folder(path: Path) -> Path:
    """Return the folder of the lock files of the processes that have the database open."""
    return Path(f"{path}-owners")


def _notes(path: Path) -> list[Path]:
    """Return the empty files whose names give the count at the last checkpoint. There is one, except for a moment."""
    return [note for note in owners_folder(path).glob("*.count") if note.stem.isdecimal()]


def accept_as_current(path: Path) -> None:
    """Let the file be opened although it is older than one that was at its path before."""
    for note in _notes(path):
        note.unlink(missing_ok=True)


class SqliteFile:
    """The files behind one connection at a time. Its methods are called by one thread at a time."""

    def __init__(self, path: Path) -> None:
        prepare(path)
        self._path, self._main, self._wal = path, str(path), f"{path}-wal"
        self._inodes: dict[str, tuple[int, int]] = {}
        self._last_change: tuple[int, int] | None = None
        self._checkpoints = 0
        self._checkpoint_above = -1  # The first commit is checkpointed too, so that no earlier copy has our count.
        self._is_overwritten = self._has_logged = False

    def connect(self) -> sqlite3.Connection:
        """Open the file in WAL mode. After the first time, it has to be the same file."""
        if self._inodes:
            self._require_same(self._main)
        noted = [int(note.stem) for note in _notes(self._path)]  # Read first, since both only ever rise.
        connection = self._open(_BUSY_SECONDS)
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            [count] = connection.execute("PRAGMA application_id").fetchone()  # The first read also opens the WAL.
            if any(0 < later - count < _FURTHEST_BACK for later in noted):
                raise Conflict(
                    f"{self._path} is an older copy of the database that was last used there, so it has forgotten what "
                    "was sent since. Put the later one back, or run `counterfoil db restore --in-place`.",
                    code="database_went_back",
                )
            self._inodes = {name: _inode(os.stat(name)) for name in (self._main, self._wal, f"{self._main}-shm")}
        except OSError as error:
            connection.close()
            raise Unavailable(
                f"SQLite keeps no WAL beside {self._path} ({error.strerror}). Put the database on a local disk."
            ) from error
        except (sqlite3.Error, Conflict):
            connection.close()
            raise
        return connection

    def _open(self, timeout: float) -> sqlite3.Connection:
        address = f"{self._path.as_uri()}?mode=rw"
        connection = sqlite3.connect(address, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True)
        try:
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA fullfsync = ON")  # On macOS a plain fsync stops at the drive's cache.
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute("PRAGMA wal_autocheckpoint = 0")
            connection.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def require_in_place(self) -> None:
        """Raise `Unavailable` unless a process that started now would open the same database."""
        main, *_ = map(self._require_same, self._inodes)
        if (change := (main.st_ctime_ns, main.st_size)) != self._last_change:
            self._last_change = change if self._check_header() else None
        if self._is_overwritten:
            raise self._lost(self._main, "written over")

    def _require_same(self, name: str) -> os.stat_result:
        try:
            found = os.stat(name)
        except OSError:
            raise self._lost(name, "deleted or moved") from None
        if _inode(found) != self._inodes[name]:
            raise self._lost(name, "replaced")
        return found

    def _check_header(self) -> bool:
        """Compare the count in the main file with the last one seen there. Returns whether it could be read."""
        try:
            with closing(sqlite3.connect(f"{self._path.as_uri()}?immutable=1", uri=True)) as without_wal:
                [found] = without_wal.execute("PRAGMA application_id").fetchone()
        except sqlite3.Error as error:  # Halfway through another process's checkpoint, it can seem cut short.
            self._is_overwritten |= error.sqlite_errorcode == sqlite3.SQLITE_NOTADB
            return False
        self._is_overwritten |= self._checkpoints != 0 and not 0 <= found - self._checkpoints < _MOST_CHECKPOINTS
        self._checkpoints = found
        return True

    def _lost(self, name: str, how: str) -> Unavailable:
        message = (
            f"{name} was {how} while this process had it open, so nothing more is recorded or sent. Stop the process. "
            "If the database cannot be put back as it was, restore a backup to a new file: an empty or older one would "
            "pay again."
        )
        if not self._has_logged:
            self._has_logged = True
            log.error("%s", message)
        return Unavailable(message, code="database_replaced")

    def checkpoint_if_due(self) -> None:
        """Checkpoint the WAL after a commit, if it is large. This raises nothing: the commit is safe in the WAL."""
        with suppress(OSError):
            size = os.stat(self._wal).st_size
            if size <= WAL_BYTES < self._checkpoint_above:
                self._checkpoint_above = WAL_BYTES
            if size > self._checkpoint_above and self.checkpoint():
                # A long reader keeps the WAL from restarting, and trying again at each commit would not help.
                self._checkpoint_above = size + WAL_BYTES // 4 if size > WAL_BYTES else WAL_BYTES

    def checkpoint(self) -> bool:
        """Copy the WAL into the main file, as far as readers allow. Returns False if another writer was in the way."""
        try:
            with closing(self._open(_CHECKPOINT_BUSY_SECONDS)) as holder, closing(self._open(0)) as copier:
                holder.execute("BEGIN IMMEDIATE")
                self.require_in_place()
                [count] = holder.execute("PRAGMA application_id").fetchone()
                count = count + 1 if count else random.SystemRandom().randrange(_MOST_CHECKPOINTS, 1 << 30)
                holder.execute(f"PRAGMA application_id = {count}")
                holder.execute("COMMIT")
                holder.execute("BEGIN IMMEDIATE")
                copier.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
                self._check_header()
                with suppress(OSError):  # There is no folder until a program has driven runs here.
                    accept_as_current(self._path)
                    (owners_folder(self._path) / f"{count}.count").touch(0o600)
        except Unavailable:
            pass  # The next transaction reports it.
        except sqlite3.Error as error:
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
                return False
            log.warning("Could not checkpoint %s, so its WAL will grow: %s", self._path, error)
        return True


def _inode(found: os.stat_result) -> tuple[int, int]:
    return found.st_dev, found.st_ino
