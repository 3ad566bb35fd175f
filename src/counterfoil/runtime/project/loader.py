"""Importing what a project names.

A file gets the module name that the project's own imports would give it. The ledger finds an effect by its
import path, and a second copy of a module would hold a second copy of each effect.
"""

import inspect
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from counterfoil.core.errors import InvalidInput, describe


def load(target: str, what: str, root: Path, dependencies: Sequence[Path]) -> Any:
    where, _, name = target.replace("\\", "/").rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise _unloadable(what, f"{target!r} must have the form ./file.py:name or package.module:name.")
    folders = [found for folder in (root, *dependencies) for found in _import_roots(Path(os.path.abspath(folder)))]
    sys.path[:0] = [folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path]
    if where.endswith(".py") or "/" in where:
        module = _import_file(Path(os.path.abspath(root / where)), what, root)
    else:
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


def _import_roots(folder: Path) -> list[Path]:
    """In the usual `src` layout, `src` is no part of a module's name."""
    source = folder / "src"
    return [folder, source] if source.is_dir() and not (source / "__init__.py").exists() else [folder]


def _import_file(file: Path, what: str, root: Path) -> ModuleType:
    if not os.path.isfile(file):
        raise _unloadable(what, f"there is no file {file}.")
    if file.suffix != ".py" or "." in file.stem:
        raise _unloadable(what, f"{file.name} is not the name of a Python module.")
    base = _base_of(file, root)
    if str(base) not in sys.path:
        sys.path.insert(0, str(base))
    name = ".".join(file.relative_to(base).with_suffix("").parts).removesuffix(".__init__")
    with _users_code(what, root):
        module = import_module(name)
    found = getattr(module, "__file__", None)
    if found is None or not file.samefile(found):
        raise _unloadable(what, f"its module name, {name!r}, already belongs to {found or 'Python'}. Rename {file}.")
    return module


def _base_of(file: Path, root: Path) -> Path:
    """The folder from which the file is imported."""
    for base in reversed(_import_roots(root)):
        if file.is_relative_to(base) and all(part.isidentifier() for part in file.parent.relative_to(base).parts):
            return base
    # No import from the root reaches it, so its outermost package names it.
    return next((folder for folder in file.parents if not (folder / "__init__.py").exists()), file.parent)


@contextmanager
def _users_code(what: str, root: Path) -> Iterator[None]:
    """In place of a traceback, the last line of the project's own that was running."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if Path(frame.filename).is_relative_to(root)
            and "site-packages" not in frame.filename
            and not Path(frame.filename).is_relative_to(Path(__file__).parents[2])
        ]
        place = f"{Path(frames[-1].filename).relative_to(root)}, line {frames[-1].lineno}: " if frames else ""
        raise _unloadable(what, place + describe(error)) from error


def _unloadable(what: str, why: str) -> InvalidInput:
    return InvalidInput(f"{what} cannot be loaded: {why}", code="bad_project")
