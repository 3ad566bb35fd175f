"""The commands that start a run or move one on. Each exits with the code for where the run stopped."""

import uuid
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from counterfoil.cli import json_input
from counterfoil.cli.backends.base import Backend, Found, Outcome, Start, Terms
from counterfoil.cli.exits import Code, of_run
from counterfoil.cli.options import (
    AllTenants,
    ApprovalId,
    Driving,
    EffectId,
    Graph,
    Json,
    OnBehalfOf,
    Reason,
    RestOfNode,
    RunId,
    TheirRoles,
    Thread,
    json_option,
)
from counterfoil.cli.output import display, documents, terminal
from counterfoil.cli.output.wording import counted
from counterfoil.core.effect import Applied, Declined, NeverApplied
from counterfoil.core.errors import Forbidden, InvalidInput, NotFound
from counterfoil.core.run import Run

# A run that was waiting for the thread may have begun since the undo.
_RUNS_SEARCHED = 10


def report(backend: Backend, run: Run, as_json: bool) -> Code:
    if as_json:
        documents.emit(documents.with_output(run))
    else:
        display.outcome(run, backend.suggest)
    return of_run(run.status)


def run(
    message: Annotated[
        str | None, Argument(metavar="MESSAGE", help="What the user says. It goes into the input's `messages`.")
    ] = None,
    input: Annotated[str | None, json_option("--input", "The graph's input, in place of a message.")] = None,
    graph: Graph = None,
    thread: Annotated[
        str | None, Option(metavar="NAME", help="The thread to start or continue. By default a new one.")
    ] = None,
    request_id: Annotated[str | None, Option(metavar="ID", help="Given again, it returns the same run.")] = None,
    context: Annotated[str | None, json_option("--context", "The graph's runtime context.")] = None,
    configurable: Annotated[str | None, json_option("--configurable", "The config's `configurable`.")] = None,
    supersede: Annotated[bool, Option("--supersede", help="Cancel the thread's unfinished run first.")] = False,
    *,
    scope: Driving,
    as_json: Json = False,
) -> Code:
    """Start a run and take it to its first stop."""
    if (message is None) == (input is None):
        raise InvalidInput('Give either a message, as in `counterfoil run "Hello"`, or --input JSON.')
    if message is not None and not message.strip():
        raise InvalidInput("The message is empty.")
    state = (
        json_input.parse(input, "--input") if message is None else {"messages": [{"role": "user", "content": message}]}
    )
    values = json_input.parse(configurable, "--configurable")
    settings = json_input.parse(context, "--context"), None if values is None else {"configurable": values}
    if isinstance(values, dict) and (named := values.get("thread_id")) is not None:
        if thread not in (None, str(named)):
            raise InvalidInput("--thread and the thread_id in --configurable name different threads. Give only one.")
        thread = str(named)
    if thread is None and request_id is None:
        # Named here so that progress can follow it. A repeated request must not differ by a name, though.
        thread = str(uuid.uuid4())
    backend = scope.backend()
    return report(backend, backend.start(Start(state, graph, thread, request_id, *settings, supersede)), as_json)


def approve(
    id: ApprovalId,
    changes: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="NAME=VALUE", help="Change an editable argument, as JSON or plain text. May be repeated."
        ),
    ] = None,
    reason: Reason = None,
    rest_of_node: RestOfNode = False,
    person: OnBehalfOf = None,
    roles: TheirRoles = None,
    *,
    scope: Driving,
    as_json: Json = False,
) -> Code:
    """Let an effect go ahead with the arguments shown, or raise a budget."""
    terms = Terms(reason, rest_of_node, person, tuple(roles or ()))
    backend = scope.backend()
    approval = backend.find("approval", id)
    arguments = json_input.assignments(changes, approval.arguments) if changes else None
    return report(backend, backend.approve(approval, arguments, terms), as_json)


def reject(
    id: ApprovalId,
    reason: Reason = None,
    rest_of_node: RestOfNode = False,
    person: OnBehalfOf = None,
    roles: TheirRoles = None,
    *,
    scope: Driving,
    as_json: Json = False,
) -> Code:
    """Refuse an effect. The model is told the reason.

    Refusing to raise a spent budget fails the run.
    """
    terms = Terms(reason, rest_of_node, person, tuple(roles or ()))
    backend = scope.backend()
    approval = backend.find("approval", id)
    return report(backend, backend.reject(approval, terms), as_json)


def same(
    id: ApprovalId,
    effect: Annotated[
        str | None,
        Option("--as", metavar="EFFECT", help="Which of the effects shown it is, if there are several."),
    ] = None,
    reason: Reason = None,
    rest_of_node: RestOfNode = False,
    person: OnBehalfOf = None,
    roles: TheirRoles = None,
    *,
    scope: Driving,
    as_json: Json = False,
) -> Code:
    """Say that a doubtful call was already sent. It gets the stored result."""
    terms = Terms(reason, rest_of_node, person, tuple(roles or ()))
    backend = scope.backend()
    approval = backend.find("approval", id)
    return report(backend, backend.same(approval, _sent_as(approval, effect), terms), as_json)


def _sent_as(approval: Found, prefix: str | None) -> str | None:
    """Expand an id among those that the approval shows, since an approver may not be able to search the ledger."""
    if prefix is None and len(approval.already_sent) < 2:
        return None
    from counterfoil.core import ids  # Loads Pydantic, which `--help` does without.

    start = None if prefix is None else ids.checked_prefix(prefix, "effect")
    if not approval.already_sent:  # The app says why nothing can be the same as this one.
        return start
    if start is None or not (found := [it for it in approval.already_sent if it.startswith(start)]):
        raise InvalidInput(
            f"Say with --as which of these effects it is the same as: {', '.join(approval.already_sent)}.",
            code="which_effect",
        )
    return ids.only(found, "effect", start)


def answer(
    id: Annotated[str, Argument(metavar="QUESTION", help="The question's id, or the start of it.")],
    value: Annotated[
        str | None, Argument(metavar="JSON", help="The answer. Also @FILE, or - for standard input.")
    ] = None,
    text: Annotated[str | None, Option("--text", metavar="TEXT", help="The answer as plain text.")] = None,
    *,
    scope: Driving,
    as_json: Json = False,
) -> Code:
    """Answer the graph's own interrupt(). Any answer passes a breakpoint."""
    # Nothing is guessed: `False` or `no`, taken as text, would count as true in the graph.
    if (value is None) == (text is None):
        raise InvalidInput("Give the answer either as JSON, such as true, or with --text.")
    reply = text if value is None else json_input.parse(value, "The answer", "For plain text, use --text.")
    backend = scope.backend()
    return report(backend, backend.answer(backend.find("question", id), reply), as_json)


class Finding(StrEnum):
    APPLIED = "applied"
    NEVER_APPLIED = "never-applied"
    DECLINED = "declined"


def resolve(
    id: EffectId,
    finding: Annotated[
        Finding,
        Argument(
            metavar="OUTCOME",
            help="applied: it happened. never-applied: it did not, so send it. declined: it did not, and must not.",
        ),
    ],
    result: Annotated[str | None, json_option("--result", "With applied: what the effect would have returned.")] = None,
    attempt: Annotated[
        int | None, Option(metavar="N", min=1, help="The attempt that you checked. Refused if there is a later one.")
    ] = None,
    reason: Reason = None,
    *,
    scope: Driving,
    as_json: Json = False,
) -> Code:
    """Say what became of an effect whose outcome is unknown."""
    outcomes: dict[Finding, Outcome] = {
        Finding.APPLIED: Applied(json_input.result(result, is_applied=finding == Finding.APPLIED)),
        Finding.NEVER_APPLIED: NeverApplied(),
        Finding.DECLINED: Declined(reason or "A person found that this was not done, and it will not be."),
    }
    backend = scope.backend()
    return report(backend, backend.resolve(backend.find("effect", id), outcomes[finding], attempt, reason), as_json)


def cancel(
    id: RunId,
    undo: Annotated[bool, Option("--undo", help="Then undo its effects, newest first.")] = False,
    *,
    scope: Driving,
    as_json: Json = False,
) -> Code:
    """End a run and free its thread. Nothing is undone without --undo."""
    backend = scope.backend()
    cancelled = backend.cancel(backend.find("run", id), undo=undo)
    undoing = _undo_of(backend, cancelled)
    if as_json:
        documents.emit({**documents.with_output(cancelled), "undo": documents.document(undoing)})
    else:
        display.outcome(cancelled, backend.suggest)
        if undoing is not None:
            terminal.line()
            display.outcome(undoing, backend.suggest)
    return of_run(undoing.status) if undo and undoing else Code.DONE


def _undo_of(backend: Backend, run: Run) -> Run | None:
    """Return the latest run that undoes effects of this one, as `--undo` or its policy may have begun."""
    if ids := {effect.id for effect in run.effects}:
        with suppress(Forbidden, NotFound):  # Someone may be allowed to cancel a run, but not to search.
            latest = backend.listing("run", None, run.thread, _RUNS_SEARCHED)
            return next((it for it in latest if ids.intersection(it.undoes)), None)
    return None


def retry(id: RunId, scope: Driving, as_json: Json = False) -> Code:
    """Carry a failed run on from its last checkpoint."""
    backend = scope.backend()
    return report(backend, backend.retry(backend.find("run", id)), as_json)


def recover(scope: AllTenants, as_json: Json = False) -> None:
    """Carry on queued and orphaned runs, in every tenant."""
    backend = scope.backend()
    moved, has_graphs = backend.recover()
    if as_json:
        documents.emit([documents.with_output(run) for run in moved])
        return
    for run in moved:
        display.outcome(run, replace(backend.suggest, tenant=run.tenant))
        terminal.line()
    terminal.line(f"Carried on {counted(len(moved), 'run')}.")
    if not has_graphs:
        terminal.line("There is no langgraph.json here, so no graph could be run. Name one with --config.")


def fork(
    thread: Thread,
    checkpoint: Annotated[str, Argument(metavar="CHECKPOINT", help="An id from `history`, or the start of it.")],
    update: Annotated[str | None, json_option("--update", "A change to the state.")] = None,
    as_node: Annotated[
        str | None, Option(metavar="NODE", help="Apply the update as if this node had written it.")
    ] = None,
    *,
    scope: Driving,
    as_json: Json = False,
) -> Code:
    """Run a thread on from an earlier checkpoint. No effect is undone."""
    change = json_input.parse(update, "--update")
    backend = scope.backend()
    name = backend.thread(thread)
    return report(backend, backend.fork(name, backend.checkpoint(name, checkpoint), change, as_node), as_json)
