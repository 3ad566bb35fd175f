"""The backend for a server. It calls `/v1` as whoever the API key names, and needs no project and no LangGraph."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from types import NoneType
from typing import Any, Generic, NoReturn, TypeVar
from urllib.parse import quote

from pydantic import BaseModel

from counterfoil.cli.backends.base import URL, Found, Kind, Outcome, Start, Suggest, Terms
from counterfoil.cli.backends.http import Connection
from counterfoil.cli.exits import if_interrupted
from counterfoil.cli.output import display, spinner
from counterfoil.cli.output.wording import short
from counterfoil.core import ids, limits
from counterfoil.core.approval import Approval
from counterfoil.core.effect import Applied, Declined, Effect
from counterfoil.core.errors import Forbidden, InvalidInput, NotFound
from counterfoil.core.run import Checkpoint, Event, Pinned, Question, QuestionStatus, Run, Wait
from counterfoil.core.trace import Trace
from counterfoil.core.undo import UndoPlan
from counterfoil.core.values import checked_name

T = TypeVar("T")

_RECORDS: dict[Kind, Any] = {"run": Run, "approval": Approval, "effect": Effect, "question": Question}


class _Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None


@dataclass
class _Ids:
    thread: str
    checkpoint: str | None


@dataclass
class _Me:
    tenant: str


@dataclass
class _Policy:
    hash: str
    mode: str | None
    text: str

    def __post_init__(self) -> None:
        if hashlib.sha256(self.text.encode()).hexdigest() != self.hash:
            raise ValueError("It is not the text that has this hash.")


@dataclass
class _Assistant:
    graph_id: str


@dataclass
class _Node:
    id: str
    metadata: dict[str, Any] | None = None


@dataclass
class _Edge:
    source: str
    target: str
    data: Any = None
    conditional: bool = False


@dataclass
class _Drawing:
    nodes: list[_Node]
    edges: list[_Edge]


def _fields_of(outcome: Outcome) -> dict[str, Any]:
    if isinstance(outcome, Applied):
        return {"outcome": "applied", "result": outcome.result}
    if isinstance(outcome, Declined):
        return {"outcome": "declined", "message": outcome.message}
    return {"outcome": "never_applied"}


def _as_header(request_id: str | None) -> str | None:
    if request_id is not None and not re.fullmatch(r"[!-~]([ -~]*[!-~])?", request_id):
        raise InvalidInput("For a server, --request-id must be printable ASCII with no space at either end.")
    return request_id


def _as_segment(name: str, what: str) -> str:
    """Escape a name for a path. Even dots are escaped, or `..` would lead to another route."""
    return quote(checked_name(name, what), safe="").replace(".", "%2E")


class Remote:
    def __init__(self, url: str | None) -> None:
        """Use the server at `url`, or else the one that the environment names."""
        self._server = Connection(os.environ[URL], f"${URL}") if url is None else Connection(url, "--url")
        self.suggest = Suggest(() if url is None else ("--url", url), is_server=True)

    def _items(self, shape: type[T], path: str, **query: Any) -> Iterator[T]:
        """Yield the items of every page. A page can be short, or empty, with more to come."""
        while True:
            page = self._server.get(_Page[shape], path, **query)  # type: ignore[valid-type]
            yield from page.items
            if page.next is None:
                return
            query["cursor"] = page.next

    def find(self, kind: Kind, prefix: str) -> Found:
        start, shape, path = ids.checked_prefix(prefix, kind), _RECORDS[kind], f"/v1/{kind}s"
        found = []
        if ids.is_whole(start):  # Someone may be allowed to read it, but not to search.
            found.append(self._server.get(shape, f"{path}/{start}"))
        elif re.fullmatch(r"[0-9a-f]{,31}", start):
            for status in QuestionStatus if kind == "question" else [None]:  # They are listed one status at a time.
                found += islice(self._items(shape, path, id_prefix=start, status=status), ids.SHOWN + 1)
        ids.only(sorted({it.id for it in found}), kind, prefix)
        return Found.of(kind, found[0])

    def thread(self, name: str) -> str:
        return self._server.get(_Ids, "/v1/ids", thread=checked_name(name, "A thread's name")).thread

    def checkpoint(self, thread: str, prefix: str) -> str:
        start = ids.checked_prefix(prefix, "checkpoint")
        return str(self._server.get(_Ids, "/v1/ids", thread=thread, checkpoint=start).checkpoint)

    def listing(self, kind: Kind, status: str | None, thread: str | None, limit: int) -> list[Any]:
        return self._listed(_RECORDS[kind], f"/v1/{kind}s", thread, limit, status=status)

    def waits(self, kind: str | None, thread: str | None, limit: int) -> list[Wait]:
        return self._listed(Wait, "/v1/waits", thread, limit, kind=kind)

    def _listed(self, shape: type[T], path: str, thread: str | None, limit: int, **query: Any) -> list[T]:
        def rows(name: str | None) -> list[T]:
            return list(islice(self._items(shape, path, thread=name, limit=limit, **query), limit))

        if thread is None:
            return rows(None)
        # As it was given first, since an approver sees approvals in threads that they may not look up.
        return rows(checked_name(thread, "A thread's name")) or rows(self.thread(thread))

    def timeline(self, run: Found) -> tuple[Run, list[Event]]:
        found = self._server.get(Run, f"/v1/runs/{run.id}")
        return found, list(self._items(Event, "/v1/events", thread=run.thread, run=run.id, limit=limits.PAGE))

    def trace(self, run: Found) -> Trace:
        return self._server.get(Trace, f"/v1/traces/{run.id}")

    def history(self, thread: str, before: str | None, limit: int) -> list[Checkpoint]:
        found = self._items(Checkpoint, "/v1/checkpoints", thread=thread, cursor=before, limit=limit)
        return list(islice(found, limit))

    def mermaid(self, graph: str | None) -> tuple[str, str]:
        name = self._only_graph() if graph is None else checked_name(graph, "A graph's name")
        drawing = self._server.get(_Drawing, f"/assistants/{quote(name, safe='')}/graph", xray=True)

        from langchain_core.runnables.graph import Edge, Graph, Node

        nodes = {it.id: Node(it.id, it.id, None, it.metadata) for it in drawing.nodes}
        return name, Graph(nodes, [Edge(**vars(it)) for it in drawing.edges]).draw_mermaid()

    def _only_graph(self) -> str:
        search = {"metadata": {"created_by": "system"}, "limit": limits.PAGE}
        names = sorted({it.graph_id for it in self._server.post(list[_Assistant], "/assistants/search", search)})
        if len(names) != 1:
            raise InvalidInput(f"Say which graph with --graph. The server has: {', '.join(names) or 'none'}.")
        return names[0]

    def policy(self, prefix: str) -> Pinned:
        start = quote(ids.checked_prefix(prefix, "policy"), safe="")
        return Pinned(**vars(self._server.get(_Policy, f"/v1/policies/{start}")))

    @contextmanager
    def audit(
        self, format: str, since: datetime | None, until: datetime | None
    ) -> Iterator[tuple[str, Iterator[bytes]]]:
        tenant = self._server.get(_Me, "/v1/me").tenant
        first, last = (it and it.isoformat() for it in (since, until))
        with self._server.download("/v1/audit", format=format, since=first, until=last) as pieces:
            yield tenant, pieces

    def start(self, request: Start) -> Run:
        body = {name: value for name, value in vars(request).items() if value is not None or name == "input"}
        if request.thread is not None:
            checked_name(request.thread, "A thread's name")
        if (key := _as_header(body.pop("request_id", None))) is None:
            doubt = f"The run may have started, so look before you repeat it: {self._runs_of(request.thread)}"
        else:
            doubt = "The run may have started. With the same --request-id, it is safe to repeat this command."
        return self._move("/v1/runs", body, request.thread, doubt, key)

    def approve(self, approval: Found, arguments: dict[str, Any] | None, terms: Terms) -> Run:
        return self._decide(approval, "approve", terms, arguments=arguments)

    def reject(self, approval: Found, terms: Terms) -> Run:
        return self._decide(approval, "reject", terms)

    def same(self, approval: Found, effect: str | None, terms: Terms) -> Run:
        return self._decide(approval, "same", terms, effect=effect)

    def _decide(self, approval: Found, verb: str, terms: Terms, **body: Any) -> Run:
        body |= {"reason": terms.reason, "rest_of_node": terms.rest_of_node}
        if terms.person is not None:
            body["on_behalf_of"] = {"id": terms.person, "roles": terms.roles}
        # An approver may not be able to read the run.
        look = self.suggest("approvals", "--status", "all", "--thread", shlex.quote(approval.thread))
        doubt = f"The decision may be on record. To see: {look}"
        return self._move(f"/v1/approvals/{approval.id}/{verb}", body, approval.thread, doubt)

    def answer(self, question: Found, value: Any) -> Run:
        path = f"/v1/questions/{question.id}/answer"
        return self._move(path, {"value": value}, question.thread, self._doubt_about(question))

    def resolve(self, effect: Found, outcome: Outcome, attempt: int | None, reason: str | None) -> Run:
        body = {"attempt": attempt, "reason": reason, **_fields_of(outcome)}
        return self._move(f"/v1/effects/{effect.id}/resolve", body, effect.thread, self._doubt_about(effect))

    def signal(self, thread: str, name: str, value: Any, request_id: str | None) -> str:
        key, signal = _as_header(request_id), _as_segment(name, "A signal's name")
        advice = (
            "With the same --request-id, it is safe to repeat this command." if key else "A repeat would count too."
        )

        def send(to: str) -> str:
            path = f"/v1/threads/{_as_segment(to, 'The name of a thread')}/signals/{signal}"
            self._post(NoneType, path, {"value": value}, None, f"The signal may be on record. {advice}", key)
            return to

        try:
            return send(thread)  # As it was given first, since a service may not look threads up.
        except NotFound as missing:
            try:
                whole = self.thread(thread)
            except Forbidden:
                raise missing from None
        return send(whole)

    def complete(self, reference: str, outcome: Applied[Any] | Declined, effect: str | None) -> None:
        body = {"reference": reference, "effect": effect, **_fields_of(outcome)}
        self._post(NoneType, "/v1/completions", body, None, "It may be on record. It is safe to repeat this command.")

    def undo_plan(self, target: Found) -> UndoPlan:
        return self._server.get(UndoPlan, f"/v1/{target.kind}s/{target.id}/undo")

    def undo(self, target: Found, plan: str | None, reason: str | None) -> Run:
        path, doubt = (
            f"/v1/{target.kind}s/{target.id}/undo",
            f"It may have begun. To see: {self._runs_of(target.thread)}",
        )
        return self._move(path, {"plan": plan, "reason": reason}, target.thread, doubt)

    def dismiss(self, effect: Found, reason: str | None) -> None:
        self._server.post(NoneType, f"/v1/effects/{effect.id}/dismiss", {"reason": reason}, self._doubt_about(effect))

    def cancel(self, run: Found, *, undo: bool) -> Run:
        return self._move(f"/v1/runs/{run.id}/cancel", {"undo": undo}, run.thread, self._doubt_about(run))

    def retry(self, run: Found) -> Run:
        return self._move(f"/v1/runs/{run.id}/retry", {}, run.thread, self._doubt_about(run))

    def fork(self, thread: str, checkpoint: str, update: Any, as_node: str | None) -> Run:
        body = {"thread": thread, "checkpoint": checkpoint, "update": update, "as_node": as_node}
        doubt = f"The fork may have started, so look before you repeat it: {self._runs_of(thread)}"
        return self._move("/v1/forks", body, thread, doubt)

    def recover(self) -> NoReturn:
        raise InvalidInput(
            "A server carries on its queued and orphaned runs by itself, when it starts and while it is up. "
            "To recover a database that no server is using, name it with --db.",
            code="not_supported",
        )

    def _runs_of(self, thread: str | None) -> str:
        return self.suggest("runs", *(() if thread is None else ("--thread", shlex.quote(thread))))

    def _doubt_about(self, it: Found) -> str:
        return f"It may be on record. To see: {self.suggest('show', short(it.run_id))}"

    def _move(self, path: str, body: dict[str, Any], thread: str | None, doubt: str, key: str | None = None) -> Run:
        return self._post(Run, path, body, thread, doubt, key)

    def _post(
        self, shape: type[T], path: str, body: dict[str, Any], thread: str | None, doubt: str, key: str | None = None
    ) -> T:
        """Post an action, and wait for the next stop of the run that it moves."""
        last: list[Event] = []

        def last_event() -> str | None:
            cursor = last[-1].seq if last else None
            last[:] = [*last, *self._items(Event, "/v1/events", thread=thread, cursor=cursor, limit=limits.PAGE)][-1:]
            return display.latest(last)

        with spinner.showing("Running") as shown, if_interrupted(f"The server does not stop for this. {doubt}"):
            if thread is not None:
                shown.latest = last_event
            return self._server.post(shape, path, {**body, "wait": True}, doubt, key)
