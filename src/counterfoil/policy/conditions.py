"""A rule's `when`, in the Common Expression Language. It has no loops, no I/O and no way into Python.

Arithmetic on decimals and floats is decimal, and two integers divide without a remainder. Dates and times are text for
`timestamp()`, in UTC unless they have a zone. Comparing text with a number, a boolean or a time denies the call.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from counterfoil.core.principal import Principal
from counterfoil.policy import operators

if TYPE_CHECKING:
    from cel import Program

_FROM_OUR_FUNCTION = re.compile(r"^Function '_operate' error: Python function call failed: \w+: ")


@lru_cache(maxsize=1024)
def compiled(text: str) -> "Program":
    import cel  # Slow to import, and most policies have no condition.

    try:
        return cel.compile(text)
    except ValueError as error:
        why = str(error).partition("ERROR: <input>:")[2].partition(" expecting")[0].partition("\n")[0]
        raise ValueError(f"It is not valid CEL ({why or error})") from None


@lru_cache(maxsize=1024)
def _adapted(text: str) -> "Program":
    return compiled(operators.rewritten(text))


def variables(arguments: Mapping[str, Any], principal: Principal) -> dict[str, Any]:
    """Return a condition's variables. Ours come last, so that an argument named `principal` cannot replace ours."""
    who = {"id": principal.id, "tenant": principal.tenant, "roles": sorted(principal.roles)}
    return {**arguments, "args": dict(arguments), "principal": who}


def holds(text: str, given: dict[str, Any]) -> bool:
    """Evaluate a condition. Raises `ValueError`, with the cause, unless it comes to true or false."""
    import cel

    try:
        value = _adapted(text).execute(cel.Context(given, operators.FUNCTIONS))
    except KeyError as error:
        raise ValueError(f"there is no key {error}") from None
    except Exception as error:
        raise ValueError(_FROM_OUR_FUNCTION.sub("", str(error)).partition(". ")[0][:200]) from None
    if not isinstance(value, bool):
        raise ValueError("it comes to neither true nor false")
    return value
