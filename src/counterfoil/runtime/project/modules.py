"""Imports a project's files, and chooses their modules' names.

A file gets the name that the project's own imports would give it. Stored state names classes by their module, the
ledger finds an effect by its import path, and a second copy of a module would hold a second copy of each. A file
whose name means something else, as that of a second `graph.py` does, is named for its path.
"""

import logging
import os
import pkgutil
import re
import sys
import traceback
import zlib
from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import PathDistribution
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from counterfoil.core.errors import describe

log = logging.getLogger("counterfoil")


class _Libraries:
    """An import finder for the libraries that a project's file of the same name, such as `openai.py`, would hide."""

    def __init__(self) -> None:
        self.folders: dict[str, str] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self.folders[name]]) if name in self.folders else None


_libraries = _Libraries()


def import_roots(folders: Iterable[Path]) -> list[Path]:
    """Return the folders that imports start from. In the usual `src` layout, `src` is no part of a module's name."""
    roots = []
    for folder in (Path(os.path.abspath(it)) for it in folders):
        source = folder / "src"
        roots += [folder, source] if source.is_dir() and not (source / "__init__.py").exists() else [folder]
    return roots


def add_to_path(folders: Iterable[Path], *, first: bool = True) -> None:
    """Put folders on the import path. They hide no library, as under LangGraph's server, which puts them last."""
    new = [folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path]
    for name in {module.name for module in pkgutil.iter_modules(new)}:
        if (home := _home_of_library(name)) is not None:
            _libraries.folders[name] = str(home)
    if _libraries.folders and _libraries not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _libraries)
    sys.path[:] = [*new, *sys.path] if first else [*sys.path, *new]


def _home_of_library(name: str) -> Path | None:
    """Return the folder of the standard or installed library that has this name.

    An installed copy of the project is no library, and nor is a stray `utils` or `tests` that some package left.
    """
    spec = PathFinder.find_spec(name)
    if spec is None or spec.origin is None:
        return None
    home = Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
    if name in sys.stdlib_module_names:
        return home
    file = Path(spec.origin).relative_to(home).as_posix()
    for package in (PathDistribution(it) for it in home.glob("*.dist-info") if name.lower() in it.name.lower()):
        if file in map(str, package.files or ()) and '"file:' not in (package.read_text("direct_url.json") or ""):
            return home
    return None


def claim_name(module: str) -> None:
    """Give the project's own package its name, though a library has it too, since a graph lies in that package."""
    _libraries.folders.pop(module.partition(".")[0], None)


def import_file(file: Path, root: Path, roots: Sequence[Path], others: Iterable[Path]) -> ModuleType:
    """Import a file. `others` are the files of all the project's graphs, which may compete with it for a name."""
    base, by_path = _base_of(file, root), _name_by_path(file, root)
    usual = _name(file, base)
    has_rival = base not in import_roots([root]) and any(
        other != file and _name(other, _base_of(other, root)) == usual for other in others
    )
    add_to_path([base], first=not has_rival)
    if (base / usual.partition(".")[0] / "__init__.py").exists():
        claim_name(usual)
    names = (_name(file, folder) for folder in (base, *roots) if file.is_relative_to(folder))
    name = next((name for name in names if _leads_to(name, file)), None)
    if by_path in sys.modules:
        return sys.modules[by_path]
    if name is None:
        module = _execute(file, by_path)
    elif has_rival and name not in sys.modules:  # Which of them gets the short name depends on their order.
        module = _execute(file, by_path, name)
    else:
        module = _import(file, name)
    # What was stored while the project had other graphs or dependencies names the module in one of these ways.
    sys.modules[by_path] = module
    if "." in usual and name is not None:
        sys.modules.setdefault(usual, module)
    return module


def _base_of(file: Path, root: Path) -> Path:
    """Return the folder from which the file is usually imported."""
    for base in reversed(import_roots([root])):
        if file.is_relative_to(base) and all(part.isidentifier() for part in file.parent.relative_to(base).parts):
            return base
    # No import from the root reaches it, so its outermost package names it.
    return next((folder for folder in file.parents if not (folder / "__init__.py").exists()), file.parent)


def _name(file: Path, base: Path) -> str:
    return ".".join(file.relative_to(base).with_suffix("").parts).removesuffix(".__init__")


def _name_by_path(file: Path, root: Path) -> str:
    """Return a name that is the same wherever the project lies. The checksum tells `a-1` from `a_1`."""
    path = os.path.relpath(file.with_suffix(""), root).replace(os.sep, "/")
    return f"_{re.sub(r'[^0-9A-Za-z]', '_', path)}_{zlib.crc32(os.fsencode(path)):08x}"


def _leads_to(name: str, file: Path) -> bool:
    """Return whether importing `name` would give this file, without running any code."""
    parts, folders, origin = name.split("."), None, None
    for depth, part in enumerate(parts, 1):
        if (module := sys.modules.get(".".join(parts[:depth]))) is not None:
            folders, origin = list(getattr(module, "__path__", ())), getattr(module, "__file__", None)
            continue
        library = _libraries.find_spec(part) if depth == 1 else None
        spec = library or PathFinder.find_spec(part, folders)
        if spec is None or (depth == 1 and part in sys.builtin_module_names):
            return False
        folders, origin = list(spec.submodule_search_locations or ()), spec.origin
    return origin is not None and os.path.exists(origin) and file.samefile(origin)


def _import(file: Path, name: str) -> ModuleType:
    """Import by name. LangGraph's server runs no `__init__.py` on the way to a file, so a broken one may be unused."""
    package = name.rpartition(".")[0]
    try:
        if package:
            import_module(package)
    except Exception as error:
        if any(frame.filename == str(file) for frame in traceback.extract_tb(error.__traceback__)):
            raise
        module = sys.modules.get(name) or _execute(file, name)
        log.warning("%s was loaded without its package, %s, which raised %s", file.name, package, describe(error))
        return module
    return import_module(name)


def _execute(file: Path, name: str, *aliases: str) -> ModuleType:
    spec = spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = module_from_spec(spec)
    sys.modules.update(dict.fromkeys((name, *aliases), module))
    try:
        spec.loader.exec_module(module)
    except BaseException:
        for it in (name, *aliases):
            sys.modules.pop(it, None)
        raise
    return module
