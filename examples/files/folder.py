"""Text files under one root.

A path is never resolved and then opened, since a link could be put in its way in between. Each folder is opened
from the one above it, and no symbolic link is followed, wherever it leads.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

ROOT = Path(os.environ.get("FILES_ROOT") or "workspace").resolve()
# A person has to read what they approve.
MOST_BYTES = 100_000
DEEPEST = 20
DRAFT = ".draft-"


class Refusal(ValueError):
    """No file was changed."""


def parts_of(path: str) -> list[str]:
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("/") or ".." in parts:
        raise Refusal(f"{path!r} is not inside the root. Give a relative path with no '..'.")
    if not (0 < len(parts) <= DEEPEST and path.isprintable()) or any(it.lower().startswith(DRAFT) for it in parts):
        raise Refusal(f"{path!r} is not a name that can be used here.")
    return parts


def within_limit(text: str) -> str:
    if (size := len(text.encode())) > MOST_BYTES:
        raise Refusal(f"The text has {size:,} bytes, and a file can have {MOST_BYTES:,}.")
    return text


@contextmanager
def _place(path: str, *, make: bool = False) -> Iterator[tuple[int, str]]:
    """The open folder that holds the file, and the file's name in it."""
    *folders, name = parts_of(path)
    with ExitStack() as opened:
        try:
            opened.callback(os.close, here := os.open(ROOT, os.O_RDONLY | os.O_DIRECTORY))
            for folder in folders:
                if make:
                    with suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=here)
                here = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=here)
                opened.callback(os.close, here)
            yield here, name
        except OSError as error:  # Its own text could name the root.
            raise Refusal(f"{path!r} cannot be used: {error.strerror}. Links are not followed.") from error


def _status(here: int, name: str) -> os.stat_result | None:
    try:
        status = os.stat(name, dir_fd=here, follow_symlinks=False)
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise Refusal(f"{name!r} is not a plain file. Links are not followed.")
    return status


def version(path: str) -> str | None:
    """It changes whenever the file does. None if there is no file."""
    try:
        with _place(path) as (here, name):
            status = _status(here, name)
    except Refusal as refusal:
        if isinstance(refusal.__cause__, FileNotFoundError):
            return None
        raise
    return status and f"{status.st_ino}-{status.st_ctime_ns}-{status.st_size}"


def read(path: str) -> str:
    with _place(path) as (here, name):
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=here)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise Refusal(f"{path!r} is not a plain file.")
            with open(descriptor, "rb", closefd=False) as file:
                data = file.read(MOST_BYTES + 1)
        finally:
            os.close(descriptor)
    if len(data) > MOST_BYTES:
        raise Refusal(f"{path!r} has more than {MOST_BYTES:,} bytes.")
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise Refusal(f"{path!r} is not UTF-8 text.") from None


def write(path: str, text: str, attempt: str, *, overwrite: bool) -> None:
    """The text goes to a draft, which then takes the file's name in one step."""
    data, draft = text.encode(), DRAFT + attempt
    with _place(path, make=True) as (here, name):
        old = _status(here, name)
        try:
            _discard(here, draft)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=here), "wb") as file:
                if old:
                    os.fchmod(file.fileno(), old.st_mode & 0o777)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            # Unlike a rename, a link fails if the name is taken, however lately that came about.
            (os.replace if overwrite else os.link)(draft, name, src_dir_fd=here, dst_dir_fd=here)
        except FileExistsError:
            raise Refusal(f"{path!r} exists. To replace it, pass overwrite, which a person has to approve.") from None
        finally:
            _discard(here, draft)
        with suppress(OSError):  # The file is in place, so this can no longer be a refusal.
            os.fsync(here)


def _discard(here: int, draft: str) -> None:
    with suppress(OSError):
        os.unlink(draft, dir_fd=here)


def has_draft(path: str, attempt: str) -> bool:
    with _place(path) as (here, _):
        return _status(here, DRAFT + attempt) is not None


def matching(glob: str) -> list[str]:
    """The glob only filters a walk of the root, so it cannot lead anywhere."""
    pattern, found = parts_of(glob), []
    for folder, _, names, here in os.fwalk(ROOT):
        for name in names:
            path = Path(folder, name).relative_to(ROOT).as_posix()
            with suppress(Refusal, OSError):
                if _fits(parts_of(path), pattern) and _status(here, name):
                    found.append(path)
    return sorted(found)


def _fits(parts: list[str], pattern: list[str]) -> bool:
    reached = {0}  # How many of the parts the pattern so far can cover.
    for piece in pattern:
        if piece == "**":
            reached = {end for start in reached for end in range(start, len(parts) + 1)}
        else:
            reached = {at + 1 for at in reached if at < len(parts) and fnmatchcase(parts[at], piece)}
    return len(parts) in reached
