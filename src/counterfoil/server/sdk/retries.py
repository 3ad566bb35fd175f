"""Recognising a request for a run that has come before, and answering it with the SDK run that it made.

A gateway can answer 502 after it has passed a request on, and JavaScript SDKs before 1.13 then send it again, with
nothing to mark it. Two things identify such a repeat: an `Idempotency-Key`, and the id that a chat client gives its
new message. The first is exact. The second counts only for the same body, user and thread, and only for a while.
"""

import hashlib
import json
import uuid
from dataclasses import dataclass, replace
from typing import Any

from counterfoil.core.errors import Conflict
from counterfoil.core.principal import Principal
from counterfoil.core.sdk_run import SdkRunStatus
from counterfoil.core.values import digest
from counterfoil.engine.intake import Intake
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.runs.run_request import Commit, Permit
from counterfoil.server.sdk.requests import RunCreate
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import queries, runs, sdk_runs, thread_search
from counterfoil.store.runs.runs import Request
from counterfoil.store.runs.sdk_runs import SdkRun
from counterfoil.store.schema import ThreadRecord

# The SDK tries five times, and a gateway commonly waits a minute for each.
_REPEAT_SECONDS = 600.0


@dataclass(frozen=True)
class Identity:
    digest: str
    """Of the user and of all that they sent."""
    sdk_run_id: str | None
    """The id that follows from its `Idempotency-Key`, if it has one."""
    is_resume: bool

    def stamp(self, request: Request) -> Request:
        """Note the key on a new run too, which outlasts its thread and so its SDK runs."""
        if self.sdk_run_id is None or request.continues:
            return request
        return replace(request, request_id=sdk_runs.request_id(self.sdk_run_id), digest=self.digest)

    def earlier(self, tx: Tx, permit: Permit) -> SdkRun | None:
        """Return the SDK run that this request has already made, if any."""
        return self._earlier_on(tx, permit, runs.find_thread(tx, permit.caller.by.tenant, permit.thread))

    def _earlier_on(self, tx: Tx, permit: Permit, thread: ThreadRecord | None) -> SdkRun | None:
        found = self._by_message(tx, thread) if self.sdk_run_id is None else sdk_runs.find(tx, self.sdk_run_id)
        if found is None:
            tenant = permit.caller.by.tenant
            if self.sdk_run_id is not None and runs.was_removed(tx, tenant, sdk_runs.request_id(self.sdk_run_id)):
                raise _gone()
            return None
        if not self.is_resume:  # An approver has no access to the thread, and is given only an approver's view.
            permit.grant.require(thread_search.get(tx, found.thread_id))
        if found.options.get("request_digest") != self.digest:
            raise Conflict(
                "This Idempotency-Key was already used for a different request. Send the same body to get that "
                "run, or use a new key.",
                code="request_mismatch",
            )
        if found.is_hidden and self.sdk_run_id is None:
            raise Conflict(
                "This message already made a run, which sent an effect and has since been deleted or rolled back. "
                "For a new run, give the message a new id.",
                code="request_mismatch",
            )
        if found.is_hidden:
            raise _gone()
        return found

    def _by_message(self, tx: Tx, thread: ThreadRecord | None) -> SdkRun | None:
        recent = sdk_runs.made_since(tx, thread.id, tx.now - _REPEAT_SECONDS) if thread else ()
        same = (it for it in recent if it.options.get("request_digest") == self.digest)
        return next((it for it in same if not _is_worth_another_try(tx, it)), None)

    def once(self, permit: Permit, commit: Commit, tx: Tx) -> Intake:
        """Record the request, unless it has been recorded before."""
        if (earlier := self._earlier_on(tx, permit, self._await_twins(tx, permit))) is not None:
            return Intake(None, earlier)
        if (accepted := commit(tx)).sdk_run is None:
            raise _gone()
        return accepted

    def _await_twins(self, tx: Tx, permit: Permit) -> ThreadRecord | None:
        """Lock the request's thread and return it. Where there is none yet, twins take turns by their identity."""
        tenant, name = permit.caller.by.tenant, permit.asked.thread
        if name is not None and (thread := runs.find_thread(tx, tenant, name, lock=True)):
            return thread
        tx.lock_digest(digest(tenant, name, self.sdk_run_id or self.digest))
        return None if name is None else runs.find_thread(tx, tenant, name, lock=True)


def _gone() -> Conflict:
    return Conflict(
        "This Idempotency-Key already made a run, which has since been deleted. For a new run, use a new key.",
        code="request_mismatch",
    )


def _is_worth_another_try(tx: Tx, sdk_run: SdkRun) -> bool:
    """Return whether it failed, was cancelled or was deleted with nothing sent, so that "try again" should run."""
    if not sdk_run.is_hidden and sdk_run.status not in (SdkRunStatus.ERROR, SdkRunStatus.INTERRUPTED):
        return False
    return sdk_run.run_id is None or not any(effect.attempts for effect in queries.effects_of(tx, sdk_run.run_id))


async def identify(caller: Caller, thread: str | None, body: RunCreate, key: str | None) -> Identity | None:
    """Return what identifies a request, or None if a repeat of it cannot be told from a new one."""
    is_resume = body.command is not None and body.command.resume is not None
    if not key and caller.planned:  # It has been matched already, though its messages may have new ids.
        return Identity(caller.new_id(), caller.new_id(), is_resume)
    if not key and not (thread is not None and body.command is None and _has_message_id(body.input)):
        return None
    by = caller.by
    content = await off_loop(lambda: json.dumps([by.id, body.model_dump()], sort_keys=True, default=str).encode())
    return Identity(hashlib.sha256(content).hexdigest(), id_for(by, thread, key) if key else None, is_resume)


def id_for(by: Principal, thread: str | None, key: str) -> str:
    return str(uuid.UUID(digest(by.tenant, by.id, thread, key)[:32], version=4))


def key_in_batch(key: str, number: int) -> str:
    return f"{key}\n{number}"


def _has_message_id(input: Any) -> bool:
    match input:
        case {"messages": [*_, {"id": str(id)}] | {"id": str(id)}}:
            return bool(id)
    return False
