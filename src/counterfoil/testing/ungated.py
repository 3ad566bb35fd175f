from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from counterfoil.core.principal import LOCAL, Principal
from counterfoil.gate.current import Current, using
from counterfoil.gate.leg import Ungated, activated
from counterfoil.policy.document import EMPTY, Policy
from counterfoil.store.runs import new_id


@contextmanager
def ungated(
    *,
    by: Principal = LOCAL,
    thread: str = "test",
    request_id: str | None = None,
    context: Any = None,
    policy: Policy = EMPTY,
    idempotency_key: str | None = None,
) -> Iterator[None]:
    """Unit-test an effect: inside this block, calling it validates the arguments and runs its body.

    Nothing is approved, recorded or deduplicated. `current()` gives what is passed here.
    """
    key = idempotency_key or new_id()
    with activated(Ungated()), using(Current(by, new_id(), request_id, thread, context, policy), key):
        yield
