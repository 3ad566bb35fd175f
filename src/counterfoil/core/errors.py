"""The errors that a call can raise, split by what the caller should do about them."""

from dataclasses import dataclass, field

from counterfoil.core import mcp_clash


class CounterfoilError(Exception):
    """The root of every error. `code` is stable; the message says what to do next."""

    code = "error"

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        if code is not None:
            self.code = code


class NotFound(CounterfoilError):
    """The record does not exist in the caller's tenant."""

    code = "not_found"


class Forbidden(CounterfoilError):
    """The record exists, but the caller may not do this to it."""

    code = "forbidden"


class Conflict(CounterfoilError):
    """The record has changed since it was read. Read it again before deciding."""

    code = "conflict"


class Expired(CounterfoilError):
    """The approval ran out before it was decided."""

    code = "expired"


class InvalidInput(CounterfoilError):
    """The call cannot succeed as it was written."""

    code = "invalid_input"


class Unavailable(CounterfoilError):
    """The database cannot be reached or written. Try again once it can."""

    code = "unavailable"


class TimedOut(CounterfoilError, RuntimeError):
    """No signal came before the timeout of `wait_for`.

    A `RuntimeError`, so that LangGraph's default `RetryPolicy` leaves it alone.
    """

    code = "timed_out"


class LegClosed(BaseException):
    """Unwinds a graph whose driver may do no more.

    Not an `Exception`, or retry middleware would swallow it and carry on.
    """


class LeaseLost(LegClosed):
    """The thread was taken over or its run was cancelled."""


@dataclass(frozen=True)
class Problem:
    """Why a run or an effect went wrong, as it is kept on record."""

    code: str
    message: str
    traceback: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class RunProblem(Problem):
    """Why a run failed, and where."""

    node: str | None = None
    """The path of the innermost node or `@task`, such as `billing/charge`. None if the run failed in none."""
    task: str | None = field(default=None, repr=False)
    """That task's namespace, which tells apart the branches of a `Send`."""


def describe(error: BaseException) -> str:
    """Return an error as one bounded line for the record. A service's error can hold a whole web page."""
    text = error.message if isinstance(error, CounterfoilError) else f"{type(error).__name__}: {error}"
    if mcp_clash.broke_the_adapters(error):
        text = f"{text}. {mcp_clash.TO_KEEP_ADAPTERS}"
    return text.removesuffix(": ")[:2000]
