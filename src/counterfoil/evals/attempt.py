"""One try at one case, in a database of its own."""

import asyncio
import copy
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import anyio

from counterfoil.contracts import attempts
from counterfoil.contracts.verdict import Verdict
from counterfoil.core.budget import RAISE_BUDGET
from counterfoil.core.effect import Accepted, Applied
from counterfoil.core.errors import InvalidInput, describe
from counterfoil.core.principal import Principal
from counterfoil.core.run import Event, Run, RunStatus, WaitKind
from counterfoil.evals.cases import Case
from counterfoil.gate.call import flow
from counterfoil.gate.current import current
from counterfoil.gate.declare.definition import Definition
from counterfoil.graph.streaming import plain_json
from counterfoil.policy.document import Policy
from counterfoil.runtime.async_app import AsyncApp
from counterfoil.runtime.project.registry import Graphs
from counterfoil.runtime.sync_app import worker_of
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.engines import ClockOffset
from counterfoil.testing import path
from counterfoil.testing.people import People
from counterfoil.testing.world import Completion, World, declined

_PLAIN: dict[str, Any] = {"string": "stand-in", "integer": 0, "number": 0, "boolean": True, "array": [], "null": None}


@dataclass(frozen=True)
class Outcome:
    """What an evaluator gets as `ctx.output`."""

    run: Run
    trajectory: path.Trajectory
    events: list[Event]
    verdicts: list[tuple[str, Any]]
    """Each check's contract, with the value as JSON data if it passed, or else None."""
    seconds: float
    trouble: str | None
    """Why the run was not taken to its end."""

    @property
    def answer(self) -> str:
        """The text of the state's last message or, with no messages, the state as JSON."""
        messages = self.messages
        return str(messages[-1].text) if messages else plain_json.dumps(self.run.output).decode()

    @property
    def messages(self) -> list[Any]:
        state = self.run.output
        found = state.get("messages") if isinstance(state, dict) else getattr(state, "messages", None)
        return [it for it in found if hasattr(it, "text")] if isinstance(found, list) else []


@dataclass(frozen=True)
class Bench:
    graphs: Graphs
    template: Path
    real_effects: bool
    timeout: float

    async def run(self, case: Case, policy: Policy | None, on_cut: Callable[[Decimal], None]) -> Outcome:
        """Try one case. If the try is interrupted, `on_cut` is told what it had cost by then."""
        verdicts: list[tuple[str, Any]] = []

        def note(contract: str, verdict: Verdict[Any]) -> None:
            verdicts.append((contract, plain_json.plain(verdict.value) if verdict else None))

        attempts.watcher.set(note)
        completions = {name: _completions(case, name, case.results.get(name)) for name in case.completions}
        flow.stand_in.set(None if self.real_effects else lambda definition: _stand_in(definition, case, completions))
        with TemporaryDirectory(dir=self.template.parent) as folder:
            app = AsyncApp(self.graphs, Path(shutil.copy(self.template, folder)), policy=policy)
            try:
                # Cases run side by side, and one that skips ahead must not move the others' clocks.
                (await off_loop(worker_of, app)).db.clock_offset = ClockOffset()
                return await self._run(app, case, World(case.signals, completions), verdicts)
            except asyncio.CancelledError:
                with anyio.CancelScope(shield=True):
                    await app.close(wait=False)  # What a run has spent is all on record only once it has stopped.
                    for run in await app.runs(by=Principal("eval")):
                        on_cut(run.usage.cost)
                raise
            finally:
                with anyio.CancelScope(shield=True):  # pydantic-evals cancels anew at every await.
                    await app.close(wait=False)

    async def _run(self, app: AsyncApp, case: Case, world: World, verdicts: list[tuple[str, Any]]) -> Outcome:
        def approves(name: str) -> bool:
            if name == RAISE_BUDGET:  # Or a model in a loop would be paid for without end.
                return False
            return case.approves(name, otherwise=not self.real_effects)

        # A plain tool has no stand-in, so nothing but the case's own word lets one past the approval middleware.
        people = People(
            lambda it: approves(it.effect), lambda name: case.approves(name, False), case.answers, case.edits
        )
        by, trouble = Principal("eval", roles=case.roles), None
        worker = await off_loop(worker_of, app)  # Which is no part of its latency.
        began = time.perf_counter()
        try:
            async with asyncio.timeout(self.timeout):
                run = await app.start(case.graph_input, by=by, thread="eval", context=case.context)
                run = await people.carry_on(app, run, world)
                if run.status == RunStatus.FAILED:  # The policy's `undo_on` may have queued a run that undoes it.
                    for undoing in await app.recover():
                        await people.carry_on(app, undoing, world)
            if doubtful := next((it for it in run.approvals if it.doubtful), None):
                trouble = f"A call of {doubtful.effect} is doubtful, and only a person can answer that. {doubtful.why}"
            elif awaited := [it.name for it in run.waits if it.kind == WaitKind.SIGNAL]:
                trouble = f"It waits for the signal {awaited[0]!r}, and the case has none left under `signals`."
        except TimeoutError:
            trouble = f"It was still going after {self.timeout:g} s."
            await app.close(wait=False)
        except InvalidInput as error:
            trouble = error.message
        seconds = time.perf_counter() - began
        if not (runs := await app.runs(by=by)):
            raise InvalidInput(f"The case {case.name!r} cannot be run. {trouble}", code="bad_case")
        taken = await off_loop(path.of_run, worker, runs[-1].id, runs[-1].output)
        return Outcome(taken.run, taken, await app.events("eval", by=by), verdicts, seconds, trouble)


def _completions(case: Case, name: str, result: Any) -> list[Completion]:
    return [Applied(result) if it == "applied" else declined() for it in case.completions[name]]


def _accept(*_: Any, **__: Any) -> NoReturn:
    raise Accepted(current().idempotency_key)


def _stand_in(
    real: Definition, case: Case, completions: dict[str, list[Completion]]
) -> tuple[Definition, Callable[..., Any]]:
    """Return a stand-in for what would reach the service. The gate stays, with its keys, policy and approvals.

    One that is completed later puts its result in `completions`, since only the effect's code knows its type.
    """
    definition = copy.copy(real)
    definition.lookup, definition.flaw_in = None, lambda *_: None  # type: ignore[method-assign]
    try:
        given = (
            case.results[real.name] if real.name in case.results else _example(schema := real.result.schema(), schema)
        )
        result = real.result.check(real.as_result(given))
    except Exception as error:
        raise InvalidInput(f"The case needs a stand-in under results.{real.name}. {describe(error)}") from None
    if real.name not in completions:
        return definition, lambda *_, **__: result
    completions[real.name] = _completions(case, real.name, result)
    return definition, _accept


def _example(schema: dict[str, Any], whole: dict[str, Any]) -> Any:
    if "$ref" in schema:
        return _example(whole["$defs"][schema["$ref"].rpartition("/")[2]], whole)
    if given := [
        *schema.get("examples", ()),
        *schema.get("enum", ()),
        *(schema[it] for it in ("const", "default") if it in schema),
    ]:
        return given[0]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return _example(options[0], whole)
    if schema.get("type") == "object":
        return {name: _example(schema["properties"][name], whole) for name in schema.get("required", ())}
    return _PLAIN[schema.get("type", "string")]
