"""Measure the cost of a unit of work at the usual size and at ten times that, in turn. A ratio of 1 is no growth."""

import sys

from benchmarks import command
from benchmarks.scale import graphs, sleeping, stored, streams, waking

_PARTS = {
    "turns": graphs.turns,
    "branches": graphs.branches,
    "stored": stored.measure,
    "streams": streams.measure,
    "waking": waking.measure,
    "sleeping": sleeping.measure,
}

if __name__ == "__main__":
    sys.exit(command.main("benchmarks.scale", __doc__, _PARTS))
