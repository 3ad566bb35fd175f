"""A request for a run, whichever route it came by: authorising it, working out its settings, and accepting it.

Only a project's own `Auth` handlers need anything read beforehand. Otherwise all of it is one transaction.
"""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from counterfoil.core.errors import InvalidInput
from counterfoil.core.run import Pinned
from counterfoil.core.sdk_run import NewSdkRun, SdkRunOptions
from counterfoil.engine import intake
from counterfoil.engine.intake import IfBusy, Intake
from counterfoil.graph.loading.loaded_graph import LoadedGraph
from counterfoil.graph.loading.run_config import Origin, Settings
from counterfoil.runtime import run_requests
from counterfoil.runtime.project.registry import GraphSource
from counterfoil.server.auth import authorization
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.auth.authorization import Grant
from counterfoil.server.background import webhooks
from counterfoil.server.http.problems import too_many
from counterfoil.server.runs import assistants
from counterfoil.server.runs.assistants import Assistant
from counterfoil.server.service import Service
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.runs import held_requests, runs, thread_search, threads
from counterfoil.store.runs.runs import Request
from counterfoil.store.schema import ThreadRecord
from counterfoil.store.streams import stream_parts

# The runtime sets these, and the gate or a graph's own checks may trust them. `RemoteGraph` passes on its
# caller's whole config, so they are dropped and not refused.
_OURS = ("thread_id", "run_id", "assistant_id", "graph_id", "checkpoint_id", "checkpoint_ns", "checkpoint_map")
_OUR_PREFIXES = ("__", "langgraph_", "lc_tool_call_id")
_OUR_TAGS = ("graph:step:", "seq:step:", "langsmith:hidden")
_RETRY_SECONDS = 5
_METADATA = "The thread's metadata"

Commit = Callable[[Tx], Intake]


@dataclass(frozen=True)
class RunRequest:
    assistant: str
    """An assistant's id, or a graph's name."""
    thread: str | None
    input: Any = None
    context: dict[str, Any] | None = None
    config: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    durability: str = "async"
    multitask_strategy: str = "enqueue"
    after_seconds: float = 0
    creates_thread: bool = False
    is_temporary: bool = False
    """With no thread named, its thread lasts only as long as its stream can be rejoined."""
    stream_mode: list[str] = field(default_factory=list)
    stream_subgraphs: bool = False
    webhook: str | None = None
    interrupt_before: str | list[str] | None = None
    interrupt_after: str | list[str] | None = None
    command: dict[str, Any] | None = None


@dataclass(frozen=True)
class Permit:
    """A request that the project's `Auth` has let through, with whatever its handlers changed."""

    caller: Caller
    grant: Grant
    asked: RunRequest
    sdk_run_id: str
    thread: str
    new_thread: dict[str, Any] | None
    """The columns with which to create the thread, or None if it may not be created."""
    policy: Pinned
    assistant: Assistant | None = None
    """The assistant, if it has been read."""
    config: dict[str, Any] | None = None
    """The assistant's config merged with the request's, if a handler has seen it."""
    request_digest: str | None = None
    """Set where a repeat of the request can be recognised."""
    has_key: bool = False
    """Whether `sdk_run_id` follows from the request, so that a repeat would have the same."""


@dataclass(frozen=True)
class Intent:
    """A permit with its graph and its settings."""

    caller: Caller
    permit: Permit
    source: GraphSource
    settings: Settings
    new_sdk_run: NewSdkRun

    def request(self, input: Any, packed: bytes | None = None) -> Request:
        by, policy = self.caller.by, self.permit.policy
        return run_requests.request_for(self.source, input, by, None, None, self.settings, policy, packed)


def _theirs(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in _OURS and not key.startswith(_OUR_PREFIXES)}


def merged(*configs: Mapping[str, Any]) -> dict[str, Any]:
    """Merge configs, of which later ones win, and drop what only the runtime may set."""
    whole = {key: value for config in configs for key, value in config.items()}
    for key in ("configurable", "metadata"):
        whole[key] = _theirs({name: value for config in configs for name, value in config.get(key, {}).items()})
    tags = (tag for config in configs for tag in config.get("tags", ()) if not tag.startswith(_OUR_TAGS))
    return {**whole, "tags": list(dict.fromkeys(tags))}


async def authorize(service: Service, caller: Caller, asked: RunRequest, sdk_run_id: str | None = None) -> Permit:
    """Put a request to the project's handlers: the one for `create_run` and, for a new thread, the one for `create`."""
    if asked.webhook is not None:
        webhooks.require_listed(service, asked.webhook)
    sdk_run_id, name = sdk_run_id or str(uuid.uuid4()), asked.thread or str(uuid.uuid4())
    grant, assistant, config = Grant(caller.by), None, None
    if service.auth is not None:
        assistant = await assistants.to_run(service, caller, asked.assistant)
        names = ("input", "context", "webhook", "stream_mode", "interrupt_before", "interrupt_after", "command")
        kwargs = {it: getattr(asked, it) for it in names}
        kwargs["config"] = merged(assistant.content["config"], asked.config)
        ids = {"assistant_id": assistant.id, "thread_id": asked.thread, "run_id": sdk_run_id}
        value = {
            **{it: getattr(asked, it) for it in ("metadata", "multitask_strategy", "after_seconds")},
            **{key: authorization.as_uuid(id) for key, id in ids.items()},
            "if_not_exists": "create" if asked.creates_thread else "reject",
            "status": "pending",
            "prevent_insert_if_inflight": asked.multitask_strategy == "reject",
            "kwargs": kwargs,
        }
        grant = await authorization.grant(service, caller, "threads", "create_run", value)
        asked = replace(asked, input=kwargs["input"], context=kwargs["context"], metadata=authorization.stamped(value))
        config = kwargs["config"]
    new_thread = await _new_thread(service, caller, asked, name)
    return Permit(
        caller, grant, asked, sdk_run_id, name, new_thread, service.worker.policy.for_new_run(), assistant, config
    )


async def _new_thread(service: Service, caller: Caller, asked: RunRequest, name: str) -> dict[str, Any] | None:
    if asked.thread is None and asked.is_temporary:
        return {"metadata": asked.metadata, "is_temporary": True, "ttl": stream_parts.KEEP_SECONDS}
    if asked.thread is not None and not asked.creates_thread:
        return None
    asks_handler = service.auth is not None and asked.thread is not None
    if asks_handler and await service.peek(lambda tx: runs.find_thread(tx, caller.by.tenant, name) is not None):
        return None
    value = {"thread_id": authorization.as_uuid(name), "metadata": dict(asked.metadata), "if_exists": "do_nothing"}
    await authorization.grant(service, caller, "threads", "create", value)
    return {"metadata": authorization.stamped(value), "ttl": service.server_manifest.thread_ttl}


def look_up(tx: Tx, service: Service, permit: Permit, *, lock: bool = False) -> tuple[Intent, ThreadRecord | None]:
    """Work out a request's settings, and find its thread. The caller's access to that is not checked."""
    caller, asked = permit.caller, permit.asked
    thread = runs.find_thread(tx, caller.by.tenant, asked.thread, lock=lock) if asked.thread else None
    assistant = permit.assistant or assistants.visible(tx, service, Grant(caller.by), asked.assistant)
    source, ours = service.graphs.named(assistant.graph), assistant.content
    # Older graphs read from `configurable` what clients now send as `context`. Headers are the server's word.
    config = merged(
        {"configurable": ours["context"], "metadata": {**ours["metadata"], **((thread and thread.metadata) or {})}},
        merged(ours["config"], asked.config) if permit.config is None else permit.config,
        {"configurable": asked.context or {}, "metadata": asked.metadata},
        {"configurable": caller.headers},
    )
    given = asked.config.get("configurable", {})  # A run's own values win over its assistant's, under either name.
    context = {key: given.get(key, value) for key, value in ours["context"].items()} | (asked.context or {})
    settings = replace(
        Settings.checked(context or None, config, "sync" if asked.durability == "sync" else "async"),
        origin=origin_for(caller, assistant.id, source.name),
        breakpoints=_breakpoints(source, asked),
    )
    options: SdkRunOptions = {
        "assistant_id": assistant.id,
        "metadata": asked.metadata,
        "multitask_strategy": asked.multitask_strategy,
        "stream_mode": asked.stream_mode,
        "subgraphs": asked.stream_subgraphs,
        "webhook": asked.webhook,
    }
    if permit.request_digest is not None:
        options["request_digest"] = permit.request_digest
    if permit.has_key:
        options["chosen_id"] = permit.sdk_run_id
    new_sdk_run = NewSdkRun(caller.by.id, options, permit.sdk_run_id)
    return Intent(caller, replace(permit, assistant=assistant), source, settings, new_sdk_run), thread


def accept(
    tx: Tx, service: Service, permit: Permit, request_for: Callable[[Intent], Request], if_busy: IfBusy, **start: Any
) -> Intake:
    """Accept a request on its thread, which is made if it may be, and note the assistant in the thread's metadata."""
    tenant = permit.caller.by.tenant
    if permit.assistant is None:
        assistants.expect(tx, service, tenant, permit.asked.assistant)
    held_requests.expect_request(tx, tenant, permit.asked.thread)
    intent, found = look_up(tx, service, permit, lock=True)
    labels = {"graph_id": intent.source.name, "assistant_id": intent.new_sdk_run.options["assistant_id"]}

    def open_thread(tx: Tx) -> Thread:
        if found is not None:
            permit.grant.require(found)
        elif permit.new_thread is None:
            raise authorization.no_thread(permit.thread)
        require_room(tx, service, tenant)
        if found is not None:
            return tx.lock(found.id)
        columns = dict(permit.new_thread or {})
        metadata = authorization.checked_metadata(columns.pop("metadata") | labels, _METADATA)
        return threads.create(tx, permit.caller.by, permit.thread, metadata, **columns)

    command = intake.Start(request_for(intent), if_busy, intent.new_sdk_run, permit.asked.after_seconds, **start)
    accepted = intake.accept(tx, command, open_thread)
    if found is not None and accepted.policy is not None:
        add_metadata(tx, found, labels)
    return accepted


def require_room(tx: Tx, service: Service, tenant: str) -> None:
    if held_requests.size(tx, tenant) >= (most := service.options.max_queued):
        message = f"This tenant already has {most} runs waiting to begin. Send this one again once some have."
        raise too_many("queue_full", message, _RETRY_SECONDS)


def add_metadata(tx: Tx, locked: ThreadRecord, more: dict[str, Any]) -> None:
    thread_search.set_metadata(tx, locked, authorization.checked_metadata((locked.metadata or {}) | more, _METADATA))


def origin_for(caller: Caller, assistant_id: str, graph: str) -> Origin:
    return {"assistant_id": assistant_id, "graph_id": graph, "user": caller.user_fields, "key_id": caller.key_id}


def _breakpoints(source: GraphSource, asked: RunRequest) -> dict[str, str | list[str]]:
    """Return the request's breakpoints, checked, since a misspelt node would be a stop that never comes."""
    given = {"before": asked.interrupt_before, "after": asked.interrupt_after}
    for when, nodes in given.items():
        for node in nodes or ():
            if isinstance(source, LoadedGraph) and node not in (*source.graph.nodes, "*"):
                raise InvalidInput(f"interrupt_{when}: The graph has no node {node!r}.")
    return {when: "*" if "*" in nodes else nodes for when, nodes in given.items() if nodes}
