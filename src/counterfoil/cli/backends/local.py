"""The backend for a database. It acts as the OS user with every role, and runs the project's graphs in this process."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from counterfoil.cli.backends.base import Found, Kind, Outcome, Start, Suggest, Terms
from counterfoil.cli.backends.workspace import Workspace
from counterfoil.cli.exits import if_interrupted
from counterfoil.cli.output import display, spinner
from counterfoil.core.effect import Applied, Declined
from counterfoil.core.errors import NotFound
from counterfoil.core.principal import Principal
from counterfoil.core.run import Checkpoint, Event, Pinned, Run, Wait
from counterfoil.core.trace import Trace
from counterfoil.core.undo import UndoPlan
from counterfoil.runtime import id_prefixes
from counterfoil.runtime.admin import audit_export
from counterfoil.runtime.telemetry import traces
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import audit
from counterfoil.store.runs import policies, queries
from counterfoil.store.runs.queries import RunDetails
from counterfoil.store.streams import events

if TYPE_CHECKING:
    from counterfoil.runtime.sync_app import App

T = TypeVar("T")

_INTERRUPTED = "`counterfoil recover` carries on any run that was under way."


class Local:
    def __init__(self, space: Workspace) -> None:
        self.space, self._by = space, space.by

    @property
    def suggest(self) -> Suggest:
        return self.space.suggest

    def find(self, kind: Kind, prefix: str) -> Found:
        return Found.of(kind, self.space.read(lambda tx: id_prefixes.record(tx, queries.KINDS[kind], prefix, self._by)))

    def thread(self, name: str) -> str:
        self.space.required_project()  # Whatever takes a thread reads its state, and that needs its graph.
        return self._thread(name)

    def _thread(self, name: str) -> str:
        return str(self.space.read(lambda tx: id_prefixes.thread(tx, name, self._by)).name)

    def checkpoint(self, thread: str, prefix: str) -> str:
        by = self._by
        return self.space.read(lambda tx: id_prefixes.checkpoint(tx, queries.thread(tx, thread, by), prefix, by))

    def listing(self, kind: Kind, status: str | None, thread: str | None, limit: int) -> list[Any]:
        if self.space.is_new_project:
            return []
        name = None if thread is None else self._thread(thread)
        with self.space.app(graphs=False) as app:
            return list(getattr(app, f"{kind}s")(by=self._by, status=status, thread=name, limit=limit))

    def waits(self, kind: str | None, thread: str | None, limit: int) -> list[Wait]:
        if self.space.is_new_project:
            return []
        name = None if thread is None else self._thread(thread)
        with self.space.app(graphs=False) as app:
            return app.waits(by=self._by, kind=kind, thread=name, limit=limit)

    def timeline(self, run: Found) -> tuple[Run, list[Event]]:
        with self.space.app(graphs=False) as app:
            found = app.run(run.id, by=self._by)
        # A deleted thread is not found by name.
        row = self.space.read(partial(queries.get, kind=RunDetails, id=run.id))
        return found, self.space.read(lambda tx: events.after(tx, row.thread_id, 0, run_id=run.id))

    def trace(self, run: Found) -> Trace:
        return self.space.read(partial(traces.read, run_ids=[run.id]))

    def history(self, thread: str, before: str | None, limit: int) -> list[Checkpoint]:
        with self.space.app(graphs=True) as app:
            return app.history(thread, by=self._by, before=before, limit=limit)

    def mermaid(self, graph: str | None) -> tuple[str, str]:
        from counterfoil.runtime.project.registry import Graphs

        project = self.space.required_project()
        name = project.graph_name(graph)
        with redirect_stdout(sys.stderr):
            return name, asyncio.run(Graphs({name: project.graph(name)}, None, {}).mermaid(name))

    def policy(self, prefix: str) -> Pinned:
        return self.space.read(lambda tx: policies.find_by_prefix(tx, self._by.tenant, prefix))

    @contextmanager
    def audit(
        self, format: audit_export.Format, since: datetime | None, until: datetime | None
    ) -> Iterator[tuple[str, Iterator[bytes]]]:
        tenant, first, last = self._by.tenant, *(it.timestamp() if it else None for it in (since, until))
        with self.space.database() as db:
            if not db.read(lambda tx: audit.has_tenant(tx, tenant)):  # An empty audit must not come of a typing error.
                where = self.space.address
                raise NotFound(f"The tenant {tenant!r} has never had a thread in {where}. Check --tenant and --db.")
            yield tenant, audit_export.lines(audit.entries(db, tenant, first, last), format)

    def start(self, request: Start) -> Run:
        options = {**vars(request), "graph": self.space.required_project().graph_name(request.graph)}
        return self._drive(request.thread, lambda app: app.start(by=self._by, **options), create=True)

    def approve(self, approval: Found, arguments: dict[str, Any] | None, terms: Terms) -> Run:
        options = self._options_of(terms)
        return self._drive(approval.thread, lambda app: app.approve(approval.id, arguments=arguments, **options))

    def reject(self, approval: Found, terms: Terms) -> Run:
        return self._drive(approval.thread, lambda app: app.reject(approval.id, **self._options_of(terms)))

    def same(self, approval: Found, effect: str | None, terms: Terms) -> Run:
        return self._drive(approval.thread, lambda app: app.same(approval.id, effect, **self._options_of(terms)))

    def _options_of(self, terms: Terms) -> dict[str, Any]:
        person = None if terms.person is None else Principal(terms.person, self._by.tenant, terms.roles)
        return {"by": self._by, "on_behalf_of": person, "reason": terms.reason, "rest_of_node": terms.rest_of_node}

    def answer(self, question: Found, value: Any) -> Run:
        return self._drive(question.thread, lambda app: app.answer(question.id, value, by=self._by))

    def resolve(self, effect: Found, outcome: Outcome, attempt: int | None, reason: str | None) -> Run:
        def resolve(app: "App") -> Run:
            return app.resolve(effect.id, outcome, attempt=attempt, by=self._by, reason=reason)

        return self._drive(effect.thread, resolve)

    def signal(self, thread: str, name: str, value: Any, request_id: str | None) -> str:
        whole = self._thread(thread)
        self._drive(whole, lambda app: app.signal(whole, name, value, request_id=request_id, by=self._by))
        return whole

    def complete(self, reference: str, outcome: Applied[Any] | Declined, effect: str | None) -> None:
        self._drive(None, lambda app: app.complete(reference, outcome, effect=effect, by=self._by))

    def undo_plan(self, target: Found) -> UndoPlan:
        with self.space.app(graphs=True, policy=self.space.policy) as app:
            return app.undo_plan(target.id, by=self._by)

    def undo(self, target: Found, plan: str | None, reason: str | None) -> Run:
        return self._drive(target.thread, lambda app: app.undo(target.id, by=self._by, plan=plan, reason=reason))

    def dismiss(self, effect: Found, reason: str | None) -> None:
        with self.space.app(graphs=False) as app:
            app.dismiss(effect.id, by=self._by, reason=reason)

    def cancel(self, run: Found, *, undo: bool) -> Run:
        if undo:
            return self._drive(run.thread, lambda app: app.cancel(run.id, by=self._by, undo=True))
        with self.space.app(graphs=False) as app:  # It has to work when the project's code is what is broken.
            return app.cancel(run.id, by=self._by)

    def retry(self, run: Found) -> Run:
        return self._drive(run.thread, lambda app: app.retry(run.id, by=self._by))

    def fork(self, thread: str, checkpoint: str, update: Any, as_node: str | None) -> Run:
        by = self._by
        return self._drive(thread, lambda app: app.fork(thread, checkpoint, update=update, as_node=as_node, by=by))

    @if_interrupted(_INTERRUPTED)
    def recover(self) -> tuple[list[Run], bool]:
        policy = self.space.policy
        if self.space.is_new_project:
            return [], True
        with spinner.showing("Recovering"), self.space.app(graphs=True, policy=policy) as app:
            return app.recover(), self.space.project is not None

    @if_interrupted(_INTERRUPTED)
    def _drive(self, thread: str | None, move: Callable[["App"], T], *, create: bool = False) -> T:
        def last_event(tx: Tx) -> str | None:
            row = queries.thread(tx, thread, self._by) if thread else None
            return display.latest(events.after(tx, row.id, row.event_seq - 1)) if row else None

        opened = self.space.app(graphs=True, policy=self.space.policy, create=create)
        with spinner.showing("Loading the project") as shown, opened as app:
            shown.doing, shown.latest = "Running", lambda: self.space.read(last_event)
            try:
                return move(app)
            except KeyboardInterrupt:
                shown.doing = "Stopping once what is being sent is on record"
                raise
