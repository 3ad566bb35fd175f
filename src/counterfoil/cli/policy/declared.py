"""The effects that a project's code declares."""

import gc
import sys
from contextlib import redirect_stdout

from counterfoil.cli import progress
from counterfoil.gate.definition import Definition
from counterfoil.runtime.project import Project


def effects_of(project: Project) -> dict[str, Definition]:
    """Those that exist once its graphs are loaded. Raises `InvalidInput` if they cannot be.

    A graph lists only its tools. An effect that a node calls can be held by anything, so the heap is searched.
    """
    with progress.showing("Loading the project"), redirect_stdout(sys.stderr):
        graphs = project.graphs()
    found = {it.name: it for it in gc.get_objects() if issubclass(type(it), Definition)}
    del graphs  # Until here it kept alive the effects that a factory made.
    return dict(sorted(found.items()))
