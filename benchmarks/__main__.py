"""Measure the library, the server and a long thread beside their peers, with fsync on and a scripted model."""

import sys

from benchmarks import command
from benchmarks.library import latency, layers, slow_disk, storage
from benchmarks.servers import streaming, targets

_PARTS = {
    "servers": targets.measure,
    "streaming": streaming.measure,
    "library": latency.measure,
    "disk": slow_disk.measure,
    "layers": layers.measure,
    "storage": storage.measure,
}

if __name__ == "__main__":
    sys.exit(command.main("benchmarks", __doc__, _PARTS))
