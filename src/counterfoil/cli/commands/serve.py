"""`counterfoil serve` and `counterfoil worker`."""

import gc
import multiprocessing
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from counterfoil.cli.backends.base import POLICY
from counterfoil.cli.exits import reporting, show_tracebacks
from counterfoil.cli.options import Config, Db, Mode, PolicyPath, Scope, WithPolicy
from counterfoil.cli.output.terminal import visible
from counterfoil.cli.output.wording import short_hash
from counterfoil.core.errors import InvalidInput

_M_ARENA_MAX = -8  # In malloc.h.


def serve(
    db: Db = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but a loopback address needs API keys or the project's auth.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 picks one that is free.")] = 8123,
    config: Config = None,
    policy: PolicyPath = None,
    mode: Mode = None,
    reload: Annotated[bool, Option("--reload", help="Restart when the project's files change.")] = False,
    workers: Annotated[
        int | None, Option(metavar="N", min=1, help="Processes that each answer requests and drive runs. By default 1.")
    ] = None,
    no_worker: Annotated[bool, Option("--no-worker", help="Leave the runs to `counterfoil worker`.")] = False,
) -> None:
    """Serve the project's graphs to LangGraph's clients, and carry on its unfinished runs."""
    if reload and no_worker:
        raise InvalidInput("--reload would not restart the workers. Use either it or --no-worker.")
    if (reload or no_worker) and workers not in (None, 1):
        why = "--reload restarts a single process" if reload else "--no-worker drives no runs, and each worker does"
        raise InvalidInput(f"{why}. Use either it or --workers.")
    if reload:
        _restart_on_changes(partial(serve, db, host, port, config, policy, mode, workers=1), config, policy)
        return
    started = _starting()
    from counterfoil.server.workers.link import Link

    link, shell = Link.inherited(), dict(os.environ)
    space = Scope(db=db, config=config, policy=policy, mode=mode).workspace()
    from counterfoil.server.options import Options

    def announce(address: str, authentication: str) -> None:
        started()
        print(f"Serving {', '.join(project.manifest.graphs)} at {address}", flush=True)
        print(f"Database: {space.address}. Authentication: {authentication}.", flush=True)
        if file:
            now = file.current()
            print(visible(f"Policy: {short_hash(now.hash)}, mode {now.mode}, from {file.path}."), flush=True)
        if options.workers > 1:
            print(f"Workers: {options.workers}, each driving up to {options.concurrency} runs at a time.", flush=True)

    project, url, file = space.required_project(), space.url, space.policy
    options = Options.from_environment(workers=1 if no_worker else workers)
    if options.workers > 1 and link is None:
        from counterfoil.server.workers.supervisor import supervise

        sys.exit(supervise(options, (host, port), shell, announce))
    from counterfoil.server import process

    with chdir(project.root):  # Graphs open their files as they would under `langgraph dev`.
        if link is None:
            process.serve(project, url, file, options, (host, port), announce, drives=not no_worker)
        else:
            process.serve_supervised(project, url, file, options, host, link, started)
    sys.stdout.flush()
    os._exit(0)  # A normal exit would wait for any node that is blocked in a thread.


def worker(
    scope: WithPolicy,
    concurrency: Annotated[int | None, Option(metavar="N", min=1, help="Runs driven at once. By default 64.")] = None,
    lease: Annotated[
        str | None, Option(metavar="TIME", help="How soon its runs are taken over if it dies. By default 10s.")
    ] = None,
) -> None:
    """Drive the project's runs that are queued in a PostgreSQL database. Start as many as you like."""
    started = _starting()
    from counterfoil.server import process

    space = scope.workspace()
    from counterfoil.server.options import Options

    def announce() -> None:
        started()
        print(f"Working on {', '.join(project.manifest.graphs)}, {options.concurrency} at a time", flush=True)
        print(f"Database: {space.address}.", flush=True)

    project, url, file = space.required_project(), space.url, space.policy
    options = Options.from_environment(concurrency=concurrency, lease=lease)
    with chdir(project.root):
        process.work(project, url, file, options, announce)
    sys.stdout.flush()
    os._exit(0)


def _starting() -> Callable[[], None]:
    """Tune the interpreter, which only a command may do. Return a function to call once the project is loaded."""
    gc.disable()  # Imports make little garbage, and looking for it takes a fifth of their time.
    # A transaction lets go of the interpreter at each statement, and would wait 5 ms each time to get it back.
    sys.setswitchinterval(0.0005)
    _share_one_heap()

    def started() -> None:
        gc.freeze()
        gc.set_threshold(20_000, 2, 2)  # Collections are rare, so older garbage must not wait for ten of them.
        gc.enable()
        show_tracebacks()

    return started


def _share_one_heap() -> None:
    """Have glibc give all threads one arena, unless the operator has chosen. Call this before any thread starts.

    Otherwise each has its own, which slowly grows to the most that it ever held and lends none of that to the others.
    Separate arenas save threads from waiting for each other, and Python's do that anyway.
    """
    is_chosen = "MALLOC_ARENA_MAX" in os.environ or "arena_max" in os.environ.get("GLIBC_TUNABLES", "")
    if not is_chosen and platform.libc_ver()[0] == "glibc":
        import ctypes

        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _restart_on_changes(start: Callable[[], None], config: Path | None, policy: str | None) -> None:
    """Serve in a child process, restarted on changes. This one never loads `.env`, so a change to that is seen."""
    import watchfiles

    from counterfoil.runtime.project.manifest import Project

    project = Project.read(config) if config else Project.find(Path.cwd())
    if project is None:
        start()
        return
    env = project.manifest.env if isinstance(project.manifest.env, str) else ".env"
    names, usual = {project.file.name, Path(env).name}, watchfiles.DefaultFilter()
    folders = {project.root, *(it.resolve() for it in project.local_dependencies)}
    given = policy or os.environ.get(POLICY)
    named = [Path(given).expanduser().absolute()] if given else []

    def matters(path: Path) -> bool:
        if path.suffix in (".yaml", ".yml") or path in named:
            # A server follows its policy by itself. Restarted, it would lose the last good one.
            return not multiprocessing.active_children()
        return path.suffix == ".py" or path.name in names

    watchfiles.run_process(
        *filter(Path.is_dir, folders),
        *filter(Path.is_file, named),
        target=_serve_as_child,
        args=(start,),
        watch_filter=lambda change, path: usual(change, path) and matters(Path(path)),
        callback=lambda _: print("A file has changed. Restarting.", flush=True),
        sigint_timeout=30,  # Longer than a drain.
    )


def _serve_as_child(start: Callable[[], None]) -> None:
    def follow_parent() -> None:  # Which cannot stop its child if it is killed outright.
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=follow_parent, daemon=True).start()
    try:
        reporting(start)()
    except Exit:
        print("Waiting for a change to the project.", file=sys.stderr)
