"""Noticing a setting whose name is misspelt, which would otherwise leave its feature off in silence."""

import os
from collections.abc import Iterator
from difflib import get_close_matches

from counterfoil.runtime.environment import PREFIX, Retention, Tracing
from counterfoil.server.options import Options
from counterfoil.server.sso.settings import SsoSettings

_READ_ELSEWHERE = ("DB", "ENCRYPTION_KEYS", "POLICY", "MODE", "URL", "API_KEY", "TRACEBACK")
_FIELDS = (name.upper() for it in (Options, SsoSettings, Tracing, Retention) for name in it.model_fields)
_KNOWN = frozenset((*_READ_ELSEWHERE, *_FIELDS))


def warnings() -> Iterator[str]:
    """Yield a warning for each near miss. Other names pass, since Kubernetes sets many for a service of our name."""
    for name in sorted(it.removeprefix(PREFIX) for it in os.environ if it.startswith(PREFIX)):
        if name.upper() not in _KNOWN and (close := get_close_matches(name, _KNOWN, n=1, cutoff=0.75)):
            yield f"${PREFIX}{name} is not a setting, and does nothing. Did you mean ${PREFIX}{close[0]}?"
