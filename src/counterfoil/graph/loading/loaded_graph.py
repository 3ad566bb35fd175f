"""Checks a user's graph, and holds what an app needs to know about it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel, LastValue
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import END
from langgraph.graph import StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import StateSnapshot
from pydantic import BaseModel

from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import checked_name, digest
from counterfoil.gate.declare.catalog import definition_of
from counterfoil.gate.declare.definition import Definition
from counterfoil.graph import langchain_internals, langgraph_internals
from counterfoil.graph.checkpoint import channel_storage
from counterfoil.graph.checkpoint.codec import Codec
from counterfoil.graph.langgraph_internals import Graph as Graph
from counterfoil.graph.loading.run_config import Settings
from counterfoil.graph.memory_index import own_index


@dataclass(frozen=True)
class Migration:
    """Carries a thread from an older `version` of its graph to the present one."""

    state: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """A function from the old state to the new."""
    nodes: Mapping[str, str] = field(default_factory=dict)
    """New names of nodes, by their old ones. One inside a subgraph is written `"parent/old": "new"`."""

    def __post_init__(self) -> None:
        if self.state is not None and not callable(self.state):
            raise InvalidInput(f"A Migration's state must be a function of the old state. Got {self.state!r:.80}.")
        names = [*self.nodes, *self.nodes.values()] if isinstance(self.nodes, Mapping) else None
        if names is None or not all(isinstance(name, str) for name in names):
            raise InvalidInput(f"A Migration's nodes must map old names to new ones. Got {self.nodes!r:.80}.")


class LoadedGraph:
    def __init__(
        self, name: str, graph: object, version: str | None, migrations: Mapping[str | None, Migration]
    ) -> None:
        self.name = checked_name(name, "A graph's name")
        self.version, self.migrations = version, migrations
        self.graph = _accepted(name, graph)
        self.memory_index = own_index(self.graph, name)
        nested = ((path, sub) for path, sub in self.graph.get_subgraphs(recurse=True) if isinstance(sub, Pregel))
        self._graphs: dict[str, Graph] = {"": self.graph, **dict(nested)}
        for nested_graph in self._graphs.values():
            channel_storage.refuse_transcripts(nested_graph.channels)
        self.codec = Codec.allowing(langgraph_internals.revivable_types(self.graph))
        layout = {path: [sorted(g.nodes), sorted(g.channels)] for path, g in self._graphs.items()}
        self.shape = digest(layout, sorted(tool.name for tool in self.tools()))[:16]
        self.is_sync_only = langchain_internals.lacks_async_hook(langgraph_internals.async_functions(self.graph))
        """Whether some of its middleware has no async form. A run that meets such middleware also sets this."""

    @property
    def has_breakpoints(self) -> bool:
        return any(graph.interrupt_before_nodes or graph.interrupt_after_nodes for graph in self._graphs.values())

    def with_breakpoints(self, breakpoints: Mapping[str, Any]) -> "LoadedGraph":
        if not breakpoints:
            return self
        twin = copy.copy(self)
        twin.graph = graph = copy.copy(self.graph)
        graph.interrupt_before_nodes = breakpoints.get("before") or graph.interrupt_before_nodes
        graph.interrupt_after_nodes = breakpoints.get("after") or graph.interrupt_after_nodes
        twin._graphs = {**self._graphs, "": graph}
        return twin

    def tools(self) -> Iterator[BaseTool]:
        for graph in self._graphs.values():
            for node in graph.nodes.values():
                if isinstance(node.bound, ToolNode):
                    yield from node.bound.tools_by_name.values()

    def effects(self) -> Iterator[Definition]:
        for tool in self.tools():
            if (definition := definition_of(tool)) is not None:
                definition.parameters.add_schema(tool.args_schema)  # Below `@tool`, an effect does not see its tool.
                yield definition

    def graph_at(self, ns: str) -> Graph | None:
        """Return a namespace's graph, or None if it only shows itself at run time, like an agent inside a tool."""
        return self._graphs.get("|".join(node_names(ns)))

    def bound_to(self, saver: BaseCheckpointSaver[int], store: BaseStore | None = None) -> Graph:
        graph = copy.copy(self.graph)
        graph.checkpointer, graph.store = saver, store
        return graph

    def context_to_store(self, context: Any) -> Any:
        """Return the context's fields if the schema can rebuild it, so that no class has to be found again by name."""
        if type(context) is not self.graph.context_schema:
            return context
        if isinstance(context, BaseModel):
            return dict(context)
        return (
            {f.name: getattr(context, f.name) for f in fields(context) if f.init} if is_dataclass(context) else context
        )

    def context_of(self, settings: Settings) -> Any:
        """Build a run's context. A server's client may give it as `configurable`, or not at all if it has defaults."""
        schema = self.graph.context_schema
        if settings.origin is None or not isinstance(schema, type):
            return self.context_from(settings.context)
        given = {**settings.config.get("configurable", {}), **(settings.context or {})}
        if is_dataclass(schema):
            given = {f.name: given[f.name] for f in fields(schema) if f.init and f.name in given}
        elif issubclass(schema, BaseModel):
            given = {key: given[key] for key in given if key in schema.model_fields or key in (settings.context or ())}
        try:
            return self.context_from(given)
        except (TypeError, ValueError):
            if given:
                raise
            return None

    def context_from(self, stored: Any) -> Any:
        """Rebuild a context as LangGraph gives it to nodes, so that `current().context` is the same object."""
        schema = self.graph.context_schema
        if not isinstance(schema, type) or not isinstance(stored, dict):
            return stored
        if issubclass(schema, BaseModel):
            return schema.model_validate(stored, by_name=True)
        return schema(**stored) if is_dataclass(schema) else stored

    def output_of(self, snapshot: StateSnapshot) -> Any:
        if self.graph.output_channels == END and snapshot.tasks:  # An entrypoint still holds its last run's result.
            return None
        is_unwritten = not snapshot.metadata and isinstance(self.graph.output_channels, str)
        return None if is_unwritten else self.output_in(snapshot.values)

    @property
    def keeps_its_output(self) -> bool:
        """Return whether a run's last streamed state is the stored one. Untracked and ephemeral values are lost."""
        keys = self.graph.output_channels
        shown = (self.graph.channels.get(key) for key in ([keys] if isinstance(keys, str) else keys))
        return all(isinstance(channel, LastValue | BinaryOperatorAggregate | DeltaChannel) for channel in shown)

    def output_in(self, values: Any) -> Any:
        """Return the part of the state that the output schema shows."""
        keys = self.graph.output_channels
        return values if isinstance(keys, str) else {key: values[key] for key in keys if key in values}


def node_names(ns: str) -> list[str]:
    """Return the nodes in a namespace, which is `node:task|node:task` with a number before a task's later subgraphs."""
    return [part.partition(":")[0] for part in ns.split("|") if part and not part.isdigit()]


def node_path(ns: str) -> str:
    """Return a namespace as users are shown it, such as `billing/refund`."""
    return "/".join(node_names(ns))


def address(thread: str, ns: str = "", checkpoint_id: str | None = None) -> RunnableConfig:
    where = {"thread_id": thread, "checkpoint_ns": ns}
    return {"configurable": {**where, "checkpoint_id": checkpoint_id} if checkpoint_id else where}


def _accepted(name: str, graph: object) -> Graph:
    if isinstance(graph, StateGraph):
        graph = graph.compile()
    if not isinstance(graph, Pregel):
        raise InvalidInput(
            f"The graph {name!r} is a {type(graph).__name__}. Pass a StateGraph, an @entrypoint, "
            "or what create_agent returns."
        )
    saver, store = graph.checkpointer, graph.store
    if isinstance(saver, BaseCheckpointSaver) and not isinstance(saver, InMemorySaver):
        raise InvalidInput(
            f"The graph {name!r} has its own checkpointer ({type(saver).__name__}), whose threads would seem "
            "to vanish here. Compile it without one: Counterfoil supplies the checkpointer. "
            "`counterfoil db import` brings threads over from the stock savers.",
            code="own_checkpointer",
        )
    if store is not None and not isinstance(store, InMemoryStore):
        raise InvalidInput(
            f"The graph {name!r} has its own store ({type(store).__name__}), which would not be confined to "
            "a tenant. Compile it without one: Counterfoil supplies the store.",
            code="own_store",
        )
    return graph
