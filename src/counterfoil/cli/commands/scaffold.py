"""Copying the support desk out of the package."""

import os
from contextlib import suppress
from pathlib import Path

from counterfoil.core.errors import Conflict, InvalidInput

_TEMPLATE = Path(__file__).parents[2] / "templates" / "desk"
# A real .env or .gitignore in the package would be dropped by git, or obeyed by the wheel's builder.
_DOT = "dot-"


def write(folder: Path) -> list[str]:
    """Copy all of the template's files to `folder`, or none of them. Return their names."""
    sources = _sources()
    if taken := [name for name in sources if os.path.lexists(folder / name)]:
        raise Conflict(f"{folder} already has {', '.join(taken)}. Name a new folder.", code="exists")
    made: list[Path] = []
    try:
        for name, source in sources.items():
            target = folder / name
            made += [path for path in (*reversed(target.parents), target) if not os.path.lexists(path)]
            target.parent.mkdir(parents=True, exist_ok=True)
            target.touch(0o600 if name == ".env" else 0o666)  # It is where the API key will go.
            target.write_bytes(source.read_bytes())
    except OSError as error:
        for path in reversed(made):
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()
        raise InvalidInput(f"Cannot write to {folder}: {error.strerror}.") from error
    return list(sources)


def _sources() -> dict[str, Path]:
    """Return the template's files, by the names of their copies. Installers leave bytecode beside them."""
    files = {file.relative_to(_TEMPLATE): file for file in sorted(_TEMPLATE.rglob("*")) if file.is_file()}
    return {
        name.as_posix().replace(_DOT, "."): file
        for name, file in files.items()
        if not any(part.startswith((".", "__pycache__")) for part in name.parts)
    }
