"""The effects that a project's code declares."""

import sys
from contextlib import redirect_stdout

from counterfoil.cli.output import spinner
from counterfoil.runtime.declared import Declared
from counterfoil.runtime.project.manifest import Project


def effects_of(project: Project) -> Declared:
    """Load the project's graphs, and return the effects that then exist. Raises `InvalidInput` if loading fails."""
    with spinner.showing("Loading the project"), redirect_stdout(sys.stderr):
        graphs = project.graphs()
    found = Declared.so_far()
    _ = found.tools  # Found now, and kept.
    del graphs  # Until here it kept alive the effects and tools that a factory made.
    return found
