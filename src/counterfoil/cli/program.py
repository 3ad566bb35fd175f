"""The list of commands."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from counterfoil.cli.commands import (
    audit,
    callbacks,
    contracts,
    crashtest,
    encryption,
    erase,
    first_steps,
    keys,
    mcp,
    notices,
    prune,
    run_actions,
    run_queries,
    serve,
    sessions,
    status,
    trace,
    undo,
)
from counterfoil.cli.commands.db import commands as db
from counterfoil.cli.commands.db import import_threads
from counterfoil.cli.commands.doctor.command import doctor
from counterfoil.cli.commands.evals import commands as evals
from counterfoil.cli.commands.evals import reliability
from counterfoil.cli.commands.policy import commands as policy
from counterfoil.cli.exits import Code, reporting
from counterfoil.cli.options import with_scope

program = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich's help would double the time that --help takes.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit codes: 0 done, 1 the run failed, 2 bad input, 3 the run has not ended yet, 4 not found, "
    "5 refused, 6 database or server unavailable, 70 unexpected error, 130 interrupted.",
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"counterfoil {version('counterfoil')}")
        raise typer.Exit


@program.callback()
def counterfoil(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", is_eager=True, callback=_print_version)
    ] = False,
) -> None:
    """Run LangGraph agents that do things which cannot be taken back.

    New here? Try `counterfoil demo`, then `counterfoil init desk`.
    """


for command in (
    first_steps.init,
    first_steps.demo,
    doctor,
    serve.serve,
    serve.worker,
    status.status,
    run_actions.run,
    run_queries.runs,
    run_queries.show,
    trace.trace,
    run_queries.approvals,
    run_actions.approve,
    run_actions.reject,
    run_actions.same,
    run_actions.answer,
    run_queries.waits,
    callbacks.signal,
    run_queries.effects,
    callbacks.complete,
    run_actions.resolve,
    undo.undo,
    undo.dismiss,
    run_actions.cancel,
    run_actions.retry,
    run_actions.recover,
    run_queries.history,
    run_actions.fork,
    run_queries.graph,
    audit.audit,
    prune.prune,
    crashtest.crashtest,
    reliability.reliability,
):
    program.command()(reporting(with_scope(command)))


def _group(name: str, help: str, commands: dict[str, Callable[..., Code | None]], **options: Any) -> None:
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help=help, **options)
    for word, command in commands.items():
        group.command(word)(reporting(with_scope(command)))
    program.add_typer(group, name=name)


_group(
    "keys",
    "Make, list, revoke and reinstate a server's API keys.",
    {"create": keys.create, "list": keys.list_keys, "revoke": keys.revoke, "reinstate": keys.reinstate},
)
_group(
    "sessions",
    "List and end the sessions of people who signed in to the console.",
    {"list": sessions.list_sessions, "end": sessions.end},
)
_group(
    "db",
    "Back up, restore, check and move a database.",
    {
        "backup": db.backup,
        "restore": db.restore,
        "reconciled": db.reconciled,
        "check": db.check,
        "migrate": db.migrate,
        "copy": db.copy,
        "import": import_threads.import_threads,
    },
)
_group(
    "encryption",
    "Encrypt what the database holds.",
    {"new-key": encryption.new_key, "status": encryption.status, "rotate": encryption.rotate},
)
_group(
    "erase",
    "Erase a thread, a user or a tenant.",
    {"thread": erase.thread, "user": erase.user, "tenant": erase.tenant, "list": erase.list_erasures},
)
_group("notices", "Check and try the channels for notices.", {"check": notices.check, "test": notices.send_test})
_group("mcp", "List, pin and check MCP servers' tools.", {"list": mcp.list_tools, "pin": mcp.pin, "check": mcp.check})
_group(
    "policy",
    "Check, show, compare and try policies.",
    {"check": policy.check, "show": policy.show, "diff": policy.diff, "try": policy.try_file},
)
_group("contracts", "The server's API, as documents.", {"export": contracts.export})
_group(
    "eval",
    "Score a graph on cases, and compare scores.",
    {"run": evals.run, "compare": evals.compare, "case": evals.case},
    cls=evals.Group,
)
