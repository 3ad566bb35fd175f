"""Rounding the rests of periodic tasks, so that a process wakes once for many of them.

Most of what an idle poll or a ping costs is the waking: a process that has slept finds its caches cold.
"""

import secrets
import time

_BEAT_SECONDS = 0.25
_PHASE = _BEAT_SECONDS * secrets.randbelow(1000) / 1000  # So that a machine's processes do not all poll at once.


def about(seconds: float) -> float:
    """Return the length of the rest that ends on a beat, and is nearest to `seconds`. That must be at least a beat."""
    now = time.monotonic() + _PHASE
    return round((now + seconds) / _BEAT_SECONDS) * _BEAT_SECONDS - now
