"""The commands that speak to a run for another system: `signal` and `complete`."""

from contextlib import suppress
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from counterfoil.cli import json_input
from counterfoil.cli.backends.base import Backend, Found
from counterfoil.cli.exits import Code
from counterfoil.cli.options import Driving, Json, Thread, json_option
from counterfoil.cli.output import display, documents, terminal
from counterfoil.core.effect import Applied, Declined
from counterfoil.core.errors import Forbidden, InvalidInput
from counterfoil.core.run import Run, WaitKind


def signal(
    thread: Thread,
    name: Annotated[str, Argument(metavar="NAME", help="The name that `wait_for` was given.")],
    value: Annotated[
        str | None, Argument(metavar="JSON", help="The value, by default null. Also @FILE, or - for standard input.")
    ] = None,
    text: Annotated[str | None, Option("--text", metavar="TEXT", help="The value as plain text.")] = None,
    request_id: Annotated[str | None, Option(metavar="ID", help="Given again, the signal counts once.")] = None,
    *,
    scope: Driving,
    as_json: Json = False,
) -> Code:
    """Give a value to a thread's wait_for(), now or when it comes.

    It exits with 2 if the run refuses the value.
    """
    if value is not None and text is not None:
        raise InvalidInput("Give the value either as JSON or with --text, but not both.")
    given = text if value is None else json_input.parse(value, "The value", "For plain text, use --text.")
    backend, run = scope.backend(), None
    thread = backend.signal(thread, name, given, request_id)
    with suppress(Forbidden):  # A service reads nothing.
        run = next(iter(backend.listing("run", None, thread, 1)), None)
    refusal = None if run is None else _refusal(backend, run, name)
    if as_json:
        documents.emit({"thread": thread, "name": name, "refusal": refusal, "run": documents.document(run)})
    else:
        terminal.line(f"The signal {name} is on record for thread {thread}.")
        if refusal is not None:
            terminal.line(("The run refused it, and goes on waiting:", "red"))
            terminal.quote(refusal)
        if run is not None:
            terminal.line()
            display.outcome(run, backend.suggest)
    return Code.DONE if refusal is None else Code.BAD_INPUT


def _refusal(backend: Backend, run: Run, name: str) -> str | None:
    """Return why a run that still waits for a signal refused the latest one of that name, if it did."""
    if not any(wait.kind == WaitKind.SIGNAL and wait.name == name for wait in run.waits):
        return None
    _, events = backend.timeline(Found.of("run", run))
    latest = next((it for it in reversed(events) if it.data.get("signal") == name), None)
    return latest.data["why"] if latest and latest.kind == "signal.refused" else None


class Ending(StrEnum):
    APPLIED = "applied"
    DECLINED = "declined"


def complete(
    reference: Annotated[
        str, Argument(metavar="REFERENCE", help="The service's own reference, or the effect's idempotency key.")
    ],
    ending: Annotated[Ending, Argument(metavar="OUTCOME", help="applied: it happened. declined: it did not.")],
    result: Annotated[str | None, json_option("--result", "With applied: what the effect returns.")] = None,
    message: Annotated[
        str | None, Option(metavar="TEXT", help="With declined: what the effect's caller is told.")
    ] = None,
    effect: Annotated[str | None, Option(metavar="NAME", help="Which effect, where references can clash.")] = None,
    *,
    scope: Driving,
    as_json: Json = False,
) -> None:
    """Say how an effect ended that its service had accepted.

    A reference that no effect has yet is kept for an hour, and is not refused.
    """
    is_applied = ending == Ending.APPLIED
    applied = Applied(json_input.result(result, is_applied=is_applied))
    if is_applied and message is not None:
        raise InvalidInput("--message goes only with `declined`.")
    scope.backend().complete(reference, applied if is_applied else Declined(message or ""), effect)
    if as_json:
        documents.emit({"reference": reference, "outcome": ending})
    else:  # One that comes before its effect has the reference is kept, so a mistyped one is no error.
        terminal.line(f"It is on record that {reference} was {ending}, for the effect that has or gets that reference.")
