"""Play one script of SDK calls to `langgraph dev` and to Counterfoil, and fail on any difference that is not listed."""

import argparse
import asyncio
import json
import os
import re
import shutil
import sys
import tempfile
import traceback
from base64 import b64encode
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from benchmarks.servers.contenders import CLIENTS, Running, dev_on_this_python, serving_on_dev, serving_project
from conformance.differential import known, scenarios  # noqa: F401
from conformance.differential.compare import Comparison, Difference
from conformance.differential.script import SCENARIOS, Scenario, Script
from tests.support.postgres import Postgres, find_binaries

_PROJECT = Path(__file__).with_name("project")
_PATIENCE = 180  # Seconds, after which a server or a scenario is taken to hang.
_AT_ONCE = CLIENTS - 8  # Held runs must leave the peer some of its workers.
_THEIRS = {"CRON_SCHEDULER_SLEEP_TIME": "1"}
_OURS = {"COUNTERFOIL_WEBHOOK_HOSTS": "127.0.0.1:*", "COUNTERFOIL_WEBHOOK_SECRET": b64encode(os.urandom(32)).decode()}

Serve = Callable[[Path], AbstractContextManager[Running]]


@dataclass
class Played:
    scripts: dict[str, Script]
    routes: set[tuple[str, str]]
    """The methods and paths in the server's OpenAPI document."""


async def _play(scenario: Scenario, server: Running, turns: asyncio.Semaphore) -> Script:
    async with turns:
        script = Script(server.url, server.log.parent)
        try:
            await asyncio.wait_for(scenario.play(script, *scenario.arguments), _PATIENCE)
        except Exception:
            script.failure = traceback.format_exc(limit=-4)
        await script.close()
        return script


async def _routes_once_up(server: Running) -> set[tuple[str, str]]:
    async with httpx.AsyncClient(trust_env=False, timeout=_PATIENCE) as client, asyncio.timeout(_PATIENCE):
        while server.process.poll() is None:
            try:
                paths = (await client.get(f"{server.url}/openapi.json")).json()["paths"]
                return {(method.upper(), path) for path, methods in paths.items() for method in methods}
            except httpx.TransportError:
                await asyncio.sleep(0.2)
    sys.exit(f"FAILED: a server did not start.\n{server.log.read_text()[-3000:]}")


async def _play_all(chosen: list[Scenario], serve: Serve, folder: Path) -> Played:
    """Start a server for each project that the scenarios need, and play them."""
    played = Played({}, set())

    async def on_project(has_auth: bool) -> None:
        project = Path(shutil.copytree(_PROJECT, folder / ("auth" if has_auth else "open")))
        manifest = json.loads((project / "langgraph.json").read_text())
        if not has_auth:
            del manifest["auth"]
        (project / "langgraph.json").write_text(json.dumps(manifest))
        with serve(project) as server:
            played.routes |= await _routes_once_up(server)
            for is_alone in (False, True):
                turns = asyncio.Semaphore(1 if is_alone else _AT_ONCE)
                some = [it for it in chosen if (it.has_auth, it.is_alone) == (has_auth, is_alone)]
                scripts = await asyncio.gather(*(_play(it, server, turns) for it in some))
                played.scripts |= {it.name: script for it, script in zip(some, scripts, strict=True)}

    await asyncio.gather(*map(on_project, {it.has_auth for it in chosen}))
    return played


def _missed_routes(peer: Played) -> list[str]:
    """Return the peer's routes that no recorded request reached. A request counts for its most literal route."""
    missed = set(peer.routes)
    for method, path in {request for script in peer.scripts.values() for request in script.requests}:
        fitting = [it for it in peer.routes if it[0] == method and re.fullmatch(re.sub(r"{\w+}", "[^/]+", it[1]), path)]
        missed.discard(min(fitting, key=lambda it: it[1].count("{"), default=None))
    return [f"No scenario calls {method} {path}." for method, path in sorted(missed)]


def _described(same: list[Difference]) -> str:
    def brief(value: Any) -> str:
        return f"{json.dumps(value):.400}"

    first, more = same[0], f" and {len(same) - 1} like it" if same[1:] else ""
    return f"{first.path}{more}\n    there: {brief(first.there)}\n    here:  {brief(first.here)}"


def _faults(peer: Played, ours: Played) -> list[str]:
    faults = [
        f"{name} could not be played {side}:\n{script.failure}"
        for side, played in (("there", peer), ("here", ours))
        for name, script in played.scripts.items()
        if script.failure
    ]
    found = [
        difference
        for name, theirs in peer.scripts.items()
        for difference in Comparison().of(name, theirs.replies, ours.scripts[name].replies)
    ]
    unlisted, unused = known.sort_out(found)
    alike: dict[str, list[Difference]] = {}
    for it in unlisted:
        alike.setdefault(json.dumps([it.path.rpartition("/")[2], it.there, it.here]), []).append(it)
    faults += map(_described, alike.values())
    if all(it.name in peer.scripts for it in SCENARIOS if it.is_in_short_form):
        faults += _missed_routes(peer)
    if len(peer.scripts) == len(SCENARIOS):
        faults += (f"Listed, but it no longer occurs: {it}" for it in unused)
    return faults


def _serving(new_db: Callable[[], str], project: Path) -> AbstractContextManager[Running]:
    return serving_project(project, new_db(), **_OURS)


async def _check(chosen: list[Scenario], databases: dict[str, Callable[[], str]], folder: Path) -> bool:
    on_dev = partial(serving_on_dev, dev_on_this_python(), **_THEIRS)
    theirs, is_same = asyncio.create_task(_play_all(chosen, on_dev, folder / "dev")), True
    for kind, new_db in databases.items():
        ours = await _play_all(chosen, partial(_serving, new_db), folder / kind)
        faults = _faults(await theirs, ours)
        replies = sum(len(script.replies) for script in ours.scripts.values())
        verdict = f"FAILED with {len(faults)} faults" if faults else "ok"
        print(*faults, f"{verdict}  differential on {kind}: {len(chosen)} scenarios, {replies} replies", sep="\n")
        is_same &= not faults
    return is_same


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m conformance.differential", description=__doc__)
    parser.add_argument("--only", metavar="REGEX", default="", help="play the scenarios whose names match")
    parser.add_argument("--on", choices=("sqlite", "postgres"), help="use one database")
    parser.add_argument("--short", action="store_true", help="use SQLite only, and every third case of a scenario")
    args = parser.parse_args()
    args.on = args.on or ("sqlite" if args.short else None)
    chosen = [it for it in SCENARIOS if re.match(args.only, it.name) and (it.is_in_short_form or not args.short)]
    if not chosen:
        parser.error("no scenario has such a name")
    if args.on != "sqlite" and find_binaries() is None:
        parser.error("this needs PostgreSQL's initdb and pg_ctl, or --on sqlite")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="counterfoil-differential-")))
        databases = {} if args.on == "postgres" else {"sqlite": lambda: "sqlite:///counterfoil.db"}
        if args.on != "sqlite":
            postgres = stack.enter_context(Postgres())
            databases["postgres"] = lambda: postgres.url(postgres.create())
        sys.exit(not asyncio.run(_check(chosen, databases, folder)))


if __name__ == "__main__":
    main()
