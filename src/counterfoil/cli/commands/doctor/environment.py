"""Finds the variables that mean one thing to `langgraph dev` and another here. No value is ever shown."""

import os
from collections.abc import Iterator

from dotenv import dotenv_values

from counterfoil.cli.commands.doctor.report import Finding
from counterfoil.runtime.project.manifest import Project

_DATABASE = "does not choose the database here.", "Give its URL in $COUNTERFOIL_DB, unless only the project reads it."
_NOT_READ = {
    "DATABASE_URI": _DATABASE,
    "POSTGRES_URI": _DATABASE,
    "POSTGRES_URI_CUSTOM": _DATABASE,
    "N_JOBS_PER_WORKER": ("is not read.", "Set $COUNTERFOIL_CONCURRENCY."),
    "BG_JOB_SHUTDOWN_GRACE_PERIOD_SECS": ("is not read.", "Set $COUNTERFOIL_DRAIN."),
    "BG_JOB_MAX_RETRIES": ("is not read. A run carries on after a crash.", "Unset it."),
    "BG_JOB_ISOLATED_LOOPS": ("is not read. Runs share one event loop.", "Make each node that blocks a plain `def`."),
}
_TRACING = ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2", "LANGCHAIN_TRACING")


def differences(project: Project) -> Iterator[Finding]:
    """Compare the project's variables with the shell's. Call this before they are loaded."""
    env = project.manifest.env
    try:
        given = env if isinstance(env, dict) else dotenv_values(project.root / (env or ".env"), encoding="utf-8-sig")
    except (OSError, ValueError):  # Loading them reports it.
        return
    if env is None and given:
        message = f"{project.file.name} has no `env`, so .env is read. `langgraph dev` reads none."
        yield Finding("difference", "env", message, 'To read none, add "env": {}.')
    elif shadowed := [name for name, value in given.items() if value and os.environ.get(name, value) != value]:
        message = (
            f"The shell and the project both set {', '.join(shadowed)}. Here the shell wins, and there the project."
        )
        yield Finding("difference", "env", message, "To use the project's values, unset those in the shell.")


def of_variables() -> Iterator[Finding]:
    for name, (message, cure) in _NOT_READ.items():
        if os.environ.get(name):
            yield Finding("difference", f"${name}", f"${name} {message}", cure)
    has_key = os.environ.get("LANGSMITH_API_KEY") or os.environ.get("LANGCHAIN_API_KEY")
    if has_key and not any(name in os.environ for name in _TRACING):
        message = "A LangSmith key alone turns tracing on under LangGraph's server, but not here."
        yield Finding("difference", "$LANGSMITH_TRACING", message, "To keep tracing, set LANGSMITH_TRACING=true.")
