"""Marks for tests that need a certain version of a library. `conformance/versions.py` runs the suite with several."""

from importlib import metadata

import pytest
from packaging.requirements import Requirement


def has(requirement):
    wanted = Requirement(requirement)
    return any(found.version in wanted.specifier for found in metadata.distributions(name=wanted.name))


def needs(*requirements):
    return pytest.mark.skipif(not all(map(has, requirements)), reason=f"It needs {' and '.join(requirements)}.")
