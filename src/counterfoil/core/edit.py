"""An approver's change to an effect's arguments. Arguments here are JSON data, as the ledger keeps them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from counterfoil.core.errors import InvalidInput

REFUSED = "The change was refused, and nothing was sent."
_SHOWN = 200


@dataclass(frozen=True)
class Edit:
    """What checking an effect's edited arguments came to."""

    effect_id: str
    checked: dict[str, Any]
    """The arguments that were checked. If the effect has others by now, this says nothing of them."""
    digest: str | None = None
    refusal: str | None = None


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values in `after` that `before` does not have."""
    return {name: value for name, value in after.items() if name not in before or before[name] != value}


def described(asked: Mapping[str, Any], sent: Mapping[str, Any]) -> str:
    """Return the changes in words, such as `cents from 120 to 90`."""
    changed = changes(asked, sent).items()
    return ", ".join(f"{name} from {_short(asked.get(name))} to {_json(value)}" for name, value in changed)


def refused(why: str) -> InvalidInput:
    return InvalidInput(f"{REFUSED} {why}", code="edit_refused")


def require_as_given(given: Mapping[str, Any], validated: Mapping[str, Any], before: Mapping[str, Any]) -> None:
    """Refuse values of which validation made something that their editor has not seen."""
    for name, value in given.items():
        if not _is_as_given(value, validated[name], before.get(name)):
            raise refused(
                f"{name} would become {_short(validated[name])}, which is not what was given. Give each of its fields, "
                "and no others, exactly as it is to be sent."
            )


def _is_as_given(given: Any, validated: Any, before: Any) -> bool:
    """Return whether only the spelling differs. A field that was left out may be empty, or be as it was before."""
    if isinstance(given, dict) and isinstance(validated, dict):
        old = before if isinstance(before, dict) else {}
        return given.keys() <= validated.keys() and all(
            _is_as_given(given[name], value, old.get(name)) if name in given else value in (None, old.get(name))
            for name, value in validated.items()
        )
    if isinstance(given, list) and isinstance(validated, list):
        if {*map(_json, given)} == {*map(_json, validated)}:  # A set has an order of its own.
            return True
        earlier = dict(enumerate(before)) if isinstance(before, list) else {}
        return len(given) == len(validated) and all(
            _is_as_given(given[at], value, earlier.get(at)) for at, value in enumerate(validated)
        )
    return not isinstance(validated, dict | list) and _number(validated) in (None, _number(given))


def _number(value: Any) -> Decimal | None:
    try:
        number = Decimal(str(value))
    except ArithmeticError:
        return None
    return number if number.is_finite() else None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _short(value: Any) -> str:
    return text if len(text := _json(value)) <= _SHOWN else f"{text[:_SHOWN]}…"
