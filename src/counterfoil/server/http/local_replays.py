"""Gives a task that runs again the threads, runs, crons and assistants that it had its own server make before.

Each is a *child*, whose id is chosen and committed before the request goes on. Like a model's reply, it is found by its
scope, its request and its occurrence. A route that is given the id of something which exists answers with that.

Requests are matched in any order, apart from their messages' ids, and equal ones are counted. So a loop, a later turn
and a fork make new children. An `Idempotency-Key` decides by itself. A run that failed without sending an effect is
begun anew, and one that failed after sending gives the same failure again.
"""

import asyncio
import hashlib
import itertools
import json
import re
import threading
import uuid
from contextlib import suppress
from typing import Any, NamedTuple

import httpx

from counterfoil.core import likeness
from counterfoil.core.errors import Conflict, LegClosed, Problem
from counterfoil.gate.current import Current, is_inside_effect, requests_of_effect
from counterfoil.gate.leg import Leg
from counterfoil.gate.usage.model_replies import Key, current_scope
from counterfoil.server.auth.authentication import Planned
from counterfoil.server.runs.run_request import merged
from counterfoil.server.sdk import retries
from counterfoil.server.sdk.requests import listed
from counterfoil.server.service import Service
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import children, runs
from counterfoil.store.schema import ChildRecord

_CREATES = re.compile(
    r"(?:/threads/(?P<thread>[^/]+))?/runs(?:/wait|/stream|(?P<batch>/batch)|(?P<cron>/crons))?"
    r"|(?P<other>/threads|/threads/[^/]+/copy|/assistants)"
)
_MISMATCH = Problem(
    "child_mismatch",
    "This node is running again, and asks for another run or cron than it did before. The earlier one has sent an "
    "effect or still can, so this one was not started. Send the same request each time: let threads.create() choose "
    "the thread's id, and work out times, random values and drafts in an earlier node or a @task.",
)
_lock = threading.Lock()


class _Item(NamedTuple):
    key: Key
    keyed_id: str | None
    """The id that follows from the user's own `Idempotency-Key`."""


class Creation:
    """One request that makes something. It is set up in the caller's context, which says where it was made."""

    def __init__(self, run: Current, request: httpx.Request, route: re.Match[str], bodies: list[Any]) -> None:
        self._run, self._new = run, list[str]()
        self._kind = "other" if route["other"] else "cron" if route["cron"] else "run"
        self._leg: Leg | None
        if (scope := current_scope()) is not None:
            self._leg, self._scope, self._taken = scope.replies.leg, scope.path, scope.taken
            self._await_durable = self._leg.host.locate("").await_durable
        else:
            self._leg, self._scope, self._taken = None, run.idempotency_key, requests_of_effect()
        given = request.headers.get("idempotency-key") if self._kind == "run" else None
        self._is_vouched_for = bool(given) and not likeness.is_random(given)
        self._items = []
        for number, body in enumerate(bodies):
            thread, key = route["thread"], given
            if route["batch"]:
                thread, key = body.get("thread_id"), given and retries.key_in_batch(given, number)
            keyed_id = retries.id_for(run.principal, thread, key) if key else None
            self._items.append(_Item(self._take(json.dumps([route[0], key, _steady(body)], sort_keys=True)), keyed_id))

    def _take(self, request: str) -> Key:
        digest = hashlib.sha256(request.encode()).hexdigest()
        with _lock:
            key = next(it for n in itertools.count() if (it := Key(self._scope, digest, n)) not in self._taken)
            self._taken.add(key)
        return key

    async def plan(self, service: Service) -> tuple[Planned, ...]:
        """Return the id for each thing that is asked for, once a replay is sure to find it."""
        if (leg := self._leg) is None:  # An effect's body goes on even if its leg has closed.
            planned = await service.write(self._plan)
        else:
            try:
                await asyncio.to_thread(self._await_durable)  # Or the task would have another id after a crash.
                planned = await asyncio.to_thread(leg.transact, self._plan)
            except LegClosed:
                raise Conflict("The run that sent this request has stopped.", code="ended") from None
            if planned is None:  # A tool would show the refusal to its model, which would ask again from a new task.
                leg.close(_MISMATCH)
        if planned is None:
            raise Conflict(_MISMATCH.message, code=_MISMATCH.code)
        self._new = [it.id for it in planned if not it.is_replay]
        return planned

    def _plan(self, tx: Tx) -> tuple[Planned, ...] | None:
        """Return None if the request may be an earlier one in other words."""
        run = runs.get(tx, self._run.run_id)
        thread, tenant = tx.lock(run.thread_id), run.tenant
        scope = tx.encryption.digest(self._scope)[:32]
        earlier = {(it.digest, it.slot): it for it in children.in_scope(tx, thread.id, scope)}
        with _lock:
            taken = list(self._taken)
        accounted = {_slot(tx, key) for key in taken}
        is_doubtful = any(children.may_act(tx, tenant, it) for at, it in earlier.items() if at not in accounted)
        planned, new = [], []
        for key, keyed_id in self._items:
            slot = _slot(tx, key)
            found = earlier.get(slot) or children.adopt(tx, run, scope, *slot)
            if found and (keyed_id or is_doubtful or not children.failed_harmlessly(tx, tenant, found)):
                planned.append(Planned(found.id, is_replay=True))
            elif is_doubtful and self._kind != "other" and not self._is_vouched_for:
                return None
            else:
                planned.append(Planned(id := keyed_id or str(uuid.uuid4()), is_replay=False))
                new.append(ChildRecord(thread.id, scope, *slot, run.id, self._kind, id, thread.checkpoint_seq, False))
        for child in new:
            children.save(tx, child)
        return tuple(planned)

    async def give_back(self, service: Service, status: int) -> None:
        """Let the next equal request take the place of one that failed, since a replay may not fail there."""
        if status < 500 and self._new:  # Nothing was made.
            await service.write(lambda tx: children.forget(tx, runs.get(tx, self._run.run_id).thread_id, self._new))
        with _lock:
            self._taken.difference_update(item.key for item in self._items)


def creation_in(request: httpx.Request, path: str, run: Current) -> Creation | None:
    """Return what the request makes, or None if it makes nothing or comes from no task or effect."""
    route = _CREATES.fullmatch(path) if request.method == "POST" else None
    if route is None or (current_scope() is None and not is_inside_effect()):
        return None
    try:
        body = json.loads(request.content or "{}") or {}
    except ValueError:  # The route says what is wrong with it.
        return None
    bodies = body if route["batch"] and isinstance(body, list) else [body]
    return Creation(run, request, route, bodies) if all(isinstance(it, dict) for it in bodies) else None


def _slot(tx: Tx, key: Key) -> tuple[str, int]:
    return tx.encryption.digest(key.request)[:32], key.occurrence


def _steady(body: dict[str, Any]) -> dict[str, Any]:
    """Return the body without its messages' ids, or the parts of a config that the server drops."""
    steady = dict(body)
    if isinstance(input := body.get("input"), dict) and "messages" in input:
        without_ids = [{**it, "id": None} if isinstance(it, dict) else it for it in listed(input["messages"])]
        steady["input"] = {**input, "messages": without_ids}
    with suppress(AttributeError, TypeError):  # The route refuses such a config.
        steady["config"] = merged(body.get("config") or {})
    return steady
