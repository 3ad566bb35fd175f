"""The result of checking a value against a contract."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Generic, TypeVar, cast

from counterfoil.core.errors import CounterfoilError

M = TypeVar("M", covariant=True)

# Enough to repair from. More would crowd a prompt, and an event is kept for ever.
_SHOWN = 20
_PATH_LENGTH, _MESSAGE_LENGTH = 200, 500


class Outcome(StrEnum):
    PASSED = "passed"
    INVALID = "invalid"
    REFUSED = "refused"
    """The model or its provider would not answer."""
    CUT_OFF = "cut_off"
    """The reply ran into a token limit."""


@dataclass(frozen=True)
class Flaw:
    """One thing that is wrong. `path` is such as `items.0.price`, and is empty for the value as a whole."""

    path: str
    message: str
    code: str = "check"

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


@dataclass(slots=True)  # Not frozen, which would double what a check adds to validation.
class Verdict(Generic[M]):
    """The result of a check. It is true, and has a `value`, only if the value passed."""

    outcome: Outcome
    value: M | None
    errors: tuple[Flaw, ...]
    policy_hash: str
    schema_hash: str

    def __bool__(self) -> bool:
        return self.outcome is Outcome.PASSED

    @property
    def feedback(self) -> str:
        """The errors, worded for a model that is to try again."""
        if self:
            return ""
        lines = "".join(f"\n- {line}" for line in _lines(self.errors))
        return f"That answer was not accepted. Correct these errors, and give the whole answer again:{lines}"

    def require(self) -> M:
        """Return the value, or raise `ContractError` if it did not pass."""
        if not self:
            raise ContractError(self)
        return cast(M, self.value)


class ContractError(CounterfoilError, RuntimeError):
    """A value did not pass, and is not going to be repaired.

    A `RuntimeError`, so that LangGraph's default `RetryPolicy` does not multiply the attempts.
    """

    def __init__(self, verdict: Verdict[Any], what: str = "The value did not pass its contract") -> None:
        super().__init__(f"{what}. {'; '.join(_lines(verdict.errors))}", code=f"contract_{verdict.outcome}")
        self.verdict, self._what = verdict, what

    def __reduce__(self) -> tuple[Any, ...]:
        return ContractError, (self.verdict, self._what)


def brief(errors: Sequence[Flaw]) -> list[dict[str, str]]:
    """Return the first errors as bounded JSON that either database can store."""
    return [
        {
            "path": _clipped(flaw.path, _PATH_LENGTH),
            "message": _clipped(flaw.message, _MESSAGE_LENGTH),
            "code": _clipped(flaw.code, _PATH_LENGTH),
        }
        for flaw in errors[:_SHOWN]
    ]


def _clipped(text: str, length: int) -> str:
    return str(text)[:length].encode(errors="replace").decode().replace("\0", "?")


def _lines(errors: Sequence[Flaw]) -> list[str]:
    more = [f"and {len(errors) - _SHOWN} more"] if len(errors) > _SHOWN else []
    return [*(str(Flaw(**error)) for error in brief(errors)), *more]
