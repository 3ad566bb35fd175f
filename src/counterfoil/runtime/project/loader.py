"""Loads the objects that a project names, and says in one line why one cannot be loaded."""

import inspect
import os
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from counterfoil.core.errors import InvalidInput, describe
from counterfoil.runtime.project import modules

# Python's own modules, ours, and code that has no file.
_NOT_USERS = (os.path.dirname(os.__file__) + os.sep, str(Path(__file__).parents[2]) + os.sep, "<")


def load(target: str, what: str, root: Path, dependencies: Sequence[Path], graphs: Iterable[str] = ()) -> Any:
    """Return the object at `target`. `graphs` are the targets of all the project's graphs."""
    where, _, name = target.replace("\\", "/").rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise _unloadable(what, f"{target!r} must have the form ./file.py:name or package.module:name.")
    modules.add_to_path(roots := modules.import_roots([root, *dependencies]))
    if (file := _file_of(target, root)) is not None:
        if not os.path.isfile(file):
            raise _unloadable(what, f"there is no file {file}.")
        if file.suffix != ".py":
            raise _unloadable(what, f"{file.name} is not a Python file.")
        others = [other for it in graphs if (other := _file_of(it, root)) and os.path.isfile(other)]
        with _users_code(what, root):
            module = modules.import_file(file, root, roots, others)
    else:
        modules.claim_name(where)
        with _users_code(what, root):
            module = import_module(where)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise _unloadable(what, f"{where} defines no {name!r}.") from error


def built(graph: Any, what: str, root: Path) -> Any:
    """A plain function with no parameters is called now, once. Any other factory is left for each leg to call."""
    if not callable(graph):
        return graph
    with _users_code(what, root):
        inner = inspect.unwrap(graph)
        kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        return graph if inspect.signature(graph).parameters or any(kind(inner) for kind in kinds) else graph()


def _file_of(target: str, root: Path) -> Path | None:
    """Return the file that a target names, or None if it names a module."""
    where = target.replace("\\", "/").rpartition(":")[0]
    return Path(os.path.abspath(root / where)) if where.endswith(".py") or "/" in where else None


def is_users_file(filename: str) -> bool:
    """Return whether a file of code is no library's. It may lie outside the project's folder."""
    return not filename.startswith(_NOT_USERS) and "site-packages" not in filename and "dist-packages" not in filename


@contextmanager
def _users_code(what: str, root: Path) -> Iterator[None]:
    """In place of a traceback, the last line of the project's own that was running."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
        place = f"{os.path.relpath(frames[-1].filename, root)}, line {frames[-1].lineno}: " if frames else ""
        raise _unloadable(what, place + describe(error)) from error


def _unloadable(what: str, why: str) -> InvalidInput:
    return InvalidInput(f"{what} cannot be loaded: {why}", code="bad_project")
