"""A child process of a crash test. It reports each event to its parent at once, since it may be killed next.

What this cannot see: anything that a node does other than through a LangChain tool or an effect, and what a tool
did before an `interrupt()`, since a call counts when it ends.
"""

import asyncio
import gc
import os
import sys
import sysconfig
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.globals import set_llm_cache
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp

from counterfoil.core import action, faults
from counterfoil.core.effect import EffectStatus
from counterfoil.core.errors import CounterfoilError, describe
from counterfoil.core.principal import Principal
from counterfoil.core.run import WaitKind
from counterfoil.crashtest.replies import Recorded, Replies
from counterfoil.gate.current import is_inside_effect
from counterfoil.gate.usage import span_recorder
from counterfoil.graph.streaming import plain_json
from counterfoil.policy.document import Policy
from counterfoil.runtime.async_app import AsyncApp
from counterfoil.runtime.sync_app import worker_of
from counterfoil.store.effects import ledger
from counterfoil.store.runs.queries import effects_of
from counterfoil.testing import points
from counterfoil.testing.people import People
from counterfoil.testing.world import World

# The other fault points leave the same state behind as one of these does.
_POINTS = {
    *("run.accepted", "checkpoint.queued", "checkpoint.committed", "approval.decided", "question.answered"),
    *("effect.proposed", "effect.started", "effect.sent", "effect.recorded"),
    *("wait.begun", "timer.fired", "signal.received", "signal.used", "approval.edited"),
    *("effect.accepted", "effect.completed", "undo.listed", "effect.undone"),
}
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))


@dataclass(frozen=True)
class Subject:
    load: Callable[[], Any]
    input: Any
    context: Any
    people: People
    world: World
    policy: Policy | None
    by: Principal


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    effect_id: str | None = None
    """This is None for a plain tool."""
    undoes: str | None = None
    undone: frozenset[str] = frozenset()
    """The ids of the effects that had been undone when this one was sent."""


@dataclass(frozen=True)
class Ending:
    status: str
    error: str | None
    unknown: dict[str, bool]
    """By the effect's name, whether it has a lookup."""
    doubtful: dict[str, str]
    """By the effect's name, why a call of it that waits for a person may already have been sent."""
    awaited: list[str]
    """The signals that it still waits for."""
    timed_out: list[str]
    """The signals whose waits timed out."""
    modules: list[str]
    """The installed modules that the graph imported."""


class _Reporter(BaseCallbackHandler):
    run_inline = True

    def __init__(self, pipe: Connection, fatal: str | None) -> None:
        self._pipe, self._fatal, self._lock = pipe, fatal, threading.RLock()
        self._counts, self._tools = Counter[str](), dict[UUID, Call]()
        self._has_checkpoint = False
        self.describe_send: Callable[[str], None] = lambda _: None

    def tell(self, kind: str, what: Any) -> None:
        with self._lock:
            self._pipe.send((kind, what))

    def _reach(self, kind: str, subject: str | None = None) -> None:
        name = kind if subject is None else f"{kind}:{subject}"
        with self._lock:
            self._counts[name] += 1
            self.tell("point", point := f"{name}#{self._counts[name]}")
            if point == self._fatal:
                points.die()

    def on_point(self, point: str) -> None:
        if point == "effect.starting":
            self._note_enclosing_tools()
        if point.startswith("checkpoint."):  # Of the commits, only the one that holds a checkpoint is sure to come.
            had_checkpoint, self._has_checkpoint = self._has_checkpoint, point == "checkpoint.queued"
            if not (had_checkpoint or self._has_checkpoint):
                return
        tracer = span_recorder.tracer() if point.startswith("effect.") else None
        facts = tracer.parent().attributes if tracer else {}
        if point == "effect.sent":
            self.describe_send(facts["counterfoil.effect.id"])
        if point in _POINTS:
            self._reach(point, facts.get("counterfoil.effect.name"))

    def _note_enclosing_tools(self, but_for: str | None = None) -> None:
        """Report the tools around this call. They run again by design, so what they call is judged instead."""
        span = tracer.parent() if (tracer := span_recorder.tracer()) else None
        while span is not None:
            if (name := span.attributes.get("gen_ai.tool.name")) not in (None, but_for):
                self.tell("encloses", name)
            span = span.parent

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **details: Any) -> None:
        arguments = plain_json.dumps(details.get("inputs") or input_str).decode()
        call = Call(str(serialized.get("name")), arguments)
        self._note_enclosing_tools(but_for=call.name)  # Its own span may have begun already.
        self._tools[run_id] = call
        self._reach("tool.before", call.name)

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        call = self._tools.pop(run_id)
        if not is_inside_effect():  # What a body or a lookup does is judged as its effect.
            self.tell("call", call)
        self._reach("tool.after", call.name)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if isinstance(error, GraphBubbleUp) or not isinstance(error, Exception):
            del self._tools[run_id]
        else:
            self.on_tool_end(None, run_id=run_id)


def main(
    subject: Subject, db: Path, pipe: Connection, fatal: str | None, replies: Sequence[Recorded], skipped: float
) -> None:
    """Start the run or carry it on. Every rerun has a database, and so idempotency keys, of its own.

    `skipped` is how far the process before this one had moved that database's clock.
    """
    gc.freeze()  # Or a collection would walk, and so copy, all that its parent had loaded.
    os.setsid()  # So that its parent can end whatever it leaves running.
    os.dup2(os.open(db.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    os.environ["COUNTERFOIL_TRACE_EXPORT"] = "off"
    reporter, before = _Reporter(pipe, fatal), set(sys.modules)
    try:
        graph = subject.load()
        action.key_salt = str(db)
        faults.hooks.append(reporter.on_point)
        register_configure_hook(ContextVar("counterfoil_witness", default=reporter), inheritable=False)
        set_llm_cache(Replies(replies, lambda it: reporter.tell("reply", it)))
        app = AsyncApp(graph, db, policy=subject.policy)
        worker_of(app).db.clock_offset.seconds = skipped
        asyncio.run(_run(subject, app, reporter, before))
    except CounterfoilError as error:
        reporter.tell("refusal", (error.code, error.message))
    except BaseException as error:
        reporter.tell("refusal", ("graph_error", describe(error)))
    os._exit(0)


async def _run(subject: Subject, app: AsyncApp, reporter: _Reporter, before: set[str]) -> None:
    worker = worker_of(app)

    def describe_send(effect_id: str) -> None:
        effect = worker.db.read(partial(ledger.get, effect_id=effect_id))
        earlier = worker.db.read(partial(effects_of, run_id=effect.run_id))
        undone = frozenset(it.id for it in earlier if it.status == EffectStatus.UNDONE)
        call = Call(effect.name, plain_json.dumps(effect.arguments).decode(), effect.id, effect.undoes, undone)
        reporter.tell("resend" if effect.attempts > 1 and effect.resend_until is not None else "call", call)

    reporter.describe_send = describe_send
    options = {"by": subject.by, "thread": "crashtest", "request_id": "crashtest", "context": subject.context}
    run = await app.start(subject.input, durability="sync", **options)
    run = await subject.people.carry_on(app, run, replace(subject.world, on_skip=partial(reporter.tell, "skipped")))
    unknown = {}
    for effect in (it for it in run.effects if it.status == EffectStatus.UNKNOWN):
        definition = worker.host.graphs.catalog.find(worker.db.read(partial(ledger.get, effect_id=effect.id)))
        unknown[effect.name] = bool(definition and definition.lookup)
    new = (name for name in sys.modules.keys() - before if not name.startswith("_"))
    modules = [name for name in new if str(getattr(sys.modules[name], "__file__", "")).startswith(_LIBRARIES)]
    doubtful = {it.effect: it.why for it in run.approvals if it.doubtful}
    error = run.error.message if run.error else None
    awaited = [str(it.name) for it in run.waits if it.kind == WaitKind.SIGNAL]
    events = await app.events(run.thread, by=subject.by)
    timed_out = [it.data["signal"] for it in events if it.kind == "signal.timed_out"]
    reporter.tell("ending", Ending(run.status, error, unknown, doubtful, awaited, timed_out, sorted(modules)))
