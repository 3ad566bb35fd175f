"""Recording a leg's stream, in the modes that its client asked for.

Parts go through the leg's journal, so a client sees only what is committed, but for the tokens of a reply (see
`core.tokens`). Four rules keep a stream true across a kill:

1. An update is queued behind its task's writes. So a task that has to run again was never shown as done.
2. Writes and checkpoints commit together with the parts that tell of them, which arrive a little later.
3. A recovered leg begins by repeating its state and its finished tasks. Those that are on record already are
   left out, and any that the kill lost are thereby made up for.
4. It first withdraws the messages of the tasks that were cut short (see `drafts`).

Interrupts are left out too. They are added with the stop, from the ledger, once they can be answered.

What this cannot see: custom parts of a step that was cut short come again when the step does. And the first two
rules count turns of the event loop, so they can miss a graph that is run in a thread.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterator, Set
from contextlib import aclosing
from typing import Any, cast

from langchain_core.messages import BaseMessage, BaseMessageChunk
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.constants import TAG_HIDDEN
from langgraph.types import StreamMode

from counterfoil.core.stream import WITHDRAWN, Deltas, Part
from counterfoil.gate.concurrency import running_loop
from counterfoil.gate.leg import Leg
from counterfoil.graph.loading.loaded_graph import Graph
from counterfoil.graph.streaming import sdk_json, silent_pauses
from counterfoil.graph.streaming.drafts import Draft, Drafts, withdrawal_of
from counterfoil.graph.streaming.feed import Feed
from counterfoil.store.db.database import off_loop
from counterfoil.store.schema import SdkRunRecord

MODES = (
    "values",
    "updates",
    "messages",
    "messages-tuple",
    "custom",
    "tasks",
    "checkpoints",
    "debug",
    "events",
    "tools",
)

UNNAMED = "LangGraph"
"""The name of a graph that was compiled without one."""

# Past this many queued rows the graph waits for the database, so that a flood of tokens cannot fill memory.
_BACKLOG = 1000
# LangGraph hands a task's writes to the saver from a task of their own, which needs the loop's next turns.
_TURNS = 3
# With no part for this many turns, none is on its way through the queues of subgraphs and `astream_events`.
_QUIET_TURNS = 8
_ADDRESS = ("thread_id", "checkpoint_ns", "checkpoint_id", "checkpoint_map")
# A checkpoint that was read back also has the run's `configurable` in its metadata, forwarded headers included.
_LINEAGE = ("source", "step", "parents")


class Recorder(Feed):
    def __init__(self, leg: Leg, sdk_run: SdkRunRecord, recorded: Set[int], drafts: Drafts) -> None:
        self._leg, self._id, self._recorded, self._drafts = leg, sdk_run.id, recorded, drafts
        self._wanted = set(sdk_run.options["stream_mode"])
        self._moved_on: set[tuple[str, ...]] = set()
        """The namespaces of the graphs in which a task has finished since the run was claimed."""
        self._messages: set[str | None] = set()
        self._replies: set[str] = set()
        """The messages that have had a token."""
        self._deltas = Deltas()
        self._turns_left = 0
        leg.journal.on_state = self._hold
        self._begun: set[tuple[str, ...]] = set()
        self._opening: Any = None
        modes = {mode.removesuffix("-tuple") for mode in self._wanted - {"events"}} | {"updates"}
        modes |= {"checkpoints"} if leg.run.recoveries else set()
        put = self._put_recovered if leg.run.recoveries else self._put
        super().__init__(cast(list[StreamMode], sorted(modes)), sdk_run.options["subgraphs"], put)

    def withdraw(self, drafts: list[Draft]) -> None:
        self._add(WITHDRAWN, sdk_json.dumps(withdrawal_of(drafts)))
        for part in (draft.removal() for draft in reversed(drafts)):
            if "messages-tuple" in self._wanted:
                self._add("|".join(("messages", *part["ns"])), sdk_json.dumps(part["data"]))
            if "messages" in self._wanted:
                self._add("messages.whole", sdk_json.dumps(part["data"]))

    async def parts(self, graph: Graph, input: Any, options: dict[str, Any]) -> AsyncIterator[Any]:
        source = self._with_events if "events" in self._wanted else self._without_events
        # Other parts would wait unread meanwhile, and a kill could lose them. These two, rule 3 makes up for.
        awaits_update = not self.subgraphs and self._wanted - {"values"} == {"updates"}
        async with aclosing(cast(Any, source(graph, input, options))) as parts:
            async for part in parts:
                self._note_arrival()
                for _ in range(_TURNS if part["type"] == "updates" else 0):
                    await asyncio.sleep(0)
                yield part
                # A thread that commits beside a busy loop waits for the interpreter at each statement. So the graph
                # gives way once, for the update that its client is waiting to see.
                is_first = awaits_update and part["type"] == "updates"
                awaits_update &= not is_first
                if is_first or len(self._leg.journal.pending) > _BACKLOG:
                    await off_loop(self._leg.journal.flush)

    def blocking_parts(self, graph: Graph, input: Any, options: dict[str, Any]) -> Iterator[Any]:
        for chunk in graph.stream(input, output_keys=graph.output_channels, **options):
            yield from self._parts_in(chunk)

    async def _without_events(self, graph: Graph, input: Any, options: dict[str, Any]) -> AsyncIterator[Any]:
        """Yield the graph's stream parts, with only the keys of its output schema in states and updates."""
        async with aclosing(cast(Any, graph.astream(input, output_keys=graph.output_channels, **options))) as chunks:
            async for chunk in chunks:
                for part in self._parts_in(chunk):
                    yield part

    def _parts_in(self, chunk: Any) -> Iterator[Any]:
        """Turn a chunk of LangGraph's older form into a part. The newer form fills a typed state with its defaults."""
        ns, mode, data = chunk if self.subgraphs else ((), *chunk)
        if not (mode == "values" and isinstance(data, dict) and INTERRUPT in data):
            yield {"type": mode, "ns": ns, "data": data}

    async def _with_events(self, graph: Graph, input: Any, options: dict[str, Any]) -> AsyncIterator[Any]:
        """Yield the graph's stream parts, and record its `astream_events` events.

        The other modes' parts arrive as the root's own stream events. Clients know the root by the SDK run's id, and
        by the graph's name in the project if it has no other.
        """
        root = None
        async with aclosing(cast(Any, graph.astream_events(input, version="v2", **options))) as events:
            async for event in events:
                self._note_arrival()
                root = root or event["run_id"]
                if event["event"] == "on_chain_stream" and event["run_id"] == root:
                    for part in self._parts_in(event["data"]["chunk"]):
                        yield part
                elif TAG_HIDDEN not in event["tags"] and not silent_pauses.is_one(event["data"].get("error")):
                    shown = {**event, "parent_ids": [self._id if id == root else id for id in event["parent_ids"]]}
                    if event["run_id"] == root:
                        name = self._leg.run.graph if event["name"] == UNNAMED else event["name"]
                        shown |= {"run_id": self._id, "name": name}
                    if event["event"] == "on_chat_model_stream":
                        self._drafts.note_streamed(message := event["data"]["chunk"].id, event["metadata"])
                        self._add_token("events", sdk_json.dumps(shown), message)
                    else:
                        self._add("events", sdk_json.dumps(shown))

    def _hold(self) -> None:
        if running_loop() is self._leg.loop:
            self._leg.journal.hold()
            if not self._turns_left:
                self._leg.loop.call_soon(self._count_turn)
            self._turns_left = _QUIET_TURNS

    def _note_arrival(self) -> None:
        self._turns_left = self._turns_left and _QUIET_TURNS

    def _count_turn(self) -> None:
        self._turns_left -= 1
        if self._turns_left:
            self._leg.loop.call_soon(self._count_turn)
        else:
            self._leg.journal.release()

    def _add(self, kind: str, data: bytes, digest: int | None = None) -> None:
        if self._leg.closure is None:
            part = Part(self._id, kind, self._deltas.pack(kind, data), digest)
            with self._leg.journal.adding() as batch:
                batch.parts.append(part)

    def _add_token(self, kind: str, data: bytes, message: str) -> None:
        if self._leg.closure is None:
            is_first = message not in self._replies
            self._replies.add(message)
            self._leg.journal.add_token(self._id, kind, data, is_first=is_first)

    def _put_recovered(self, part: Any) -> None:
        """Record a recovered leg's part, but not the opening state of a graph that had yet to apply its input."""
        opening, self._opening, ns = self._opening, None, tuple(part["ns"])
        if opening and not (part["type"] == "checkpoints" and part["data"]["metadata"].get("source") == "input"):
            self._put(opening)
        if part["type"] == "values" and ns not in self._begun:
            self._opening = part
        else:
            self._put(part)
        self._begun.add(ns)

    def _put(self, part: Any) -> None:
        mode, ns, data = part["type"], tuple(part["ns"]), part["data"]
        if mode == "updates" and INTERRUPT in data:
            return
        if mode == "updates" and "__metadata__" not in data:  # That key marks a result from before.
            self._moved_on.add(ns)
        if mode == "messages":
            encoded = sdk_json.dumps(data)
            for kind in self._kinds_of(data[0]):
                placed = "|".join((kind, *ns)) if kind == "messages" else kind
                if isinstance(data[0], BaseMessageChunk):
                    self._add_token(placed, encoded, str(data[0].id))
                else:
                    self._add(placed, encoded)
        elif mode in self._wanted:
            kind, encoded = "|".join((mode, *ns)), sdk_json.dumps(_addresses_only(mode, data))
            identity = _identity(mode, data, encoded)
            digest = identity and int.from_bytes(hashlib.sha256(kind.encode() + identity).digest()[:7])
            if ns in self._moved_on or digest not in self._recorded:
                self._add(kind, encoded, digest or None)

    def _kinds_of(self, message: BaseMessage) -> Iterator[str]:
        """Yield a kind for each cursor that the message takes. Parts after the first only refer to its data."""
        if "messages-tuple" in self._wanted:
            yield "messages"
        if "messages" in self._wanted:
            if message.id not in self._messages:
                yield "messages.first"
            self._messages.add(message.id)
            yield "messages.chunk" if isinstance(message, BaseMessageChunk) else "messages.whole"


def _identity(mode: str, data: Any, encoded: bytes) -> bytes | None:
    """Return the bytes by which a repeat of this part is recognised, or None if there are none."""
    if mode == "debug":
        return _identity("checkpoints" if data["type"] == "checkpoint" else "tasks", data["payload"], b"")
    if mode == "checkpoints":
        return str(data["config"]["configurable"]["checkpoint_id"]).encode()
    if mode == "tasks":
        return None if "result" in data else str(data["id"]).encode()
    if mode == "updates" and "__metadata__" in data:
        return sdk_json.dumps({node: update for node, update in data.items() if node != "__metadata__"})
    return encoded if mode in ("values", "updates") else None


def _addresses_only(mode: str, data: Any) -> Any:
    """Cut a checkpoint's config down to its address, since the whole config holds the authenticated user."""
    if mode == "debug" and data["type"] == "checkpoint":
        payload = _addresses_only("checkpoints", data["payload"])
        return {**data, "payload": {**payload, "tasks": [_with_checkpoint(task) for task in payload["tasks"]]}}
    if mode != "checkpoints":
        return data
    data = {**data, "metadata": {key: value for key, value in data["metadata"].items() if key in _LINEAGE}}
    for config_key, key in (("config", "checkpoint"), ("parent_config", "parent_checkpoint")):
        where = (data[config_key] or {}).get("configurable", {})
        data[key] = {name: where[name] for name in _ADDRESS if name in where} or None
        data[config_key] = data[key] and {"configurable": data[key]}
    return data


def _with_checkpoint(task: dict[str, Any]) -> dict[str, Any]:
    """Give a subgraph's address under `checkpoint`, where clients of the `debug` mode look for it."""
    if not (isinstance(task.get("state"), dict) and task["state"].get("configurable")):
        return task
    return {key: it for key, it in task.items() if key != "state"} | {"checkpoint": task["state"]["configurable"]}
