"""What a person wants to see around a run or an approval: its graph, its budget, and what led to it."""

from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langgraph.graph import END, START, StateGraph
from langgraph.pregel import Pregel
from pydantic import BaseModel, Field

from counterfoil.core.approval import Approval
from counterfoil.core.effect import EffectStatus
from counterfoil.core.errors import InvalidInput, describe
from counterfoil.core.principal import require_operator
from counterfoil.core.run import Usage
from counterfoil.graph.loading.loaded_graph import Graph, LoadedGraph
from counterfoil.graph.state import state_history
from counterfoil.policy.source import restored
from counterfoil.runtime import views
from counterfoil.runtime.telemetry import reliability
from counterfoil.server.http.routing import CallerDep, Name, PlainJson, ServiceDep, router
from counterfoil.server.service import Service
from counterfoil.server.v1 import permissions
from counterfoil.server.v1.effect_background import definition_of
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import budgets, ledger
from counterfoil.store.runs import policies, queries
from counterfoil.store.runs.queries import ApprovalDetails, RunDetails
from counterfoil.store.schema import RunRecord, filled
from counterfoil.store.streams import events

routes = router("v1", "/v1")

# An approver needs the request and the last few turns, not the whole conversation.
_SAID, _SAID_LENGTH, _STEPS = 12, 4000, 50


class GraphName(BaseModel):
    name: str


class Edge(BaseModel):
    source: str
    target: str
    is_conditional: bool


class Drawing(BaseModel):
    nodes: list[str]
    edges: list[Edge]
    subgraphs: dict[str, "Drawing"] = Field(description="By node, those that are known before the graph runs.")


class Allowance(BaseModel):
    name: str = Field(description="Its key under `budget` in the policy.")
    used: Decimal = Field(description="What counts against the limit, which a run shares with its forks and parents.")
    own: Decimal = Field(description="By this run alone.")
    limit: Decimal | None


class Said(BaseModel):
    role: str
    name: str | None
    text: str
    calls: list[str] = Field(description="The names of the tools that it calls.")
    is_cut: bool


class Background(BaseModel):
    messages: list[Said] = Field(description="The last request in the state's `messages`, and the latest since then.")
    steps: list[str]
    replaced: Approval | None
    schemas: dict[str, dict[str, Any]] = Field(description="For each editable argument whose type this server knows.")


@routes.get("/graphs")
async def list_graphs(service: ServiceDep, caller: CallerDep) -> list[GraphName]:
    return [GraphName(name=name) for name in service.graphs.sources]


@routes.get("/reliability")
async def get_reliability(service: ServiceDep, caller: CallerDep, graph: Name) -> reliability.Reliability:
    """For an operator: how the gates did in the tenant's latest 1,000 runs of the graph."""
    require_operator(caller.by, "see figures for everyone's runs")
    return await service.read(lambda tx: reliability.of_graph(tx, caller.by.tenant, graph))


async def graph_of(service: Service, run: RunRecord) -> LoadedGraph | None:
    await service.make_graph_of(run.id)
    return service.graphs.of(run)


@routes.get("/runs/{id}/graph")
async def get_run_graph(service: ServiceDep, caller: CallerDep, id: Name) -> Drawing:
    """As this server's code has it."""
    run = await permissions.record(service, caller, "read", RunDetails, id)
    if (loaded := await graph_of(service, run)) is None:
        raise InvalidInput(f"This server does not have the graph {run.graph!r}.", code="not_drawable")
    try:
        return await off_loop(_drawing_of, loaded.graph)
    except Exception as error:
        raise InvalidInput(f"This graph cannot be drawn: {describe(error)}", code="not_drawable") from error


def _drawing_of(graph: Graph) -> Drawing:
    drawn, subgraphs = graph.get_graph(), {}
    for name, subgraph in graph.get_subgraphs():
        if isinstance(subgraph, Pregel):  # A `RemoteGraph` would ask its server.
            with suppress(Exception):  # The rest is still worth seeing.
                subgraphs[name] = _drawing_of(subgraph)
    edges = {(it.source, it.target): it.conditional for it in drawn.edges}
    if isinstance(builder := getattr(graph, "builder", None), StateGraph):
        _complete(edges, builder)
    listed = [Edge(source=source, target=target, is_conditional=it) for (source, target), it in edges.items()]
    return Drawing(nodes=list(drawn.nodes), edges=listed, subgraphs=subgraphs)


def _complete(edges: dict[tuple[str, str], bool], builder: StateGraph[Any, Any, Any, Any]) -> None:
    """Put right LangGraph's drawing, which ends at a route that names no targets, and has no edges beyond that."""
    reached = {name for edge in edges for name in edge}
    for name, jumps in {START: (), **{name: node.ends or () for name, node in builder.nodes.items()}}.items():
        routes = builder.branches.get(name, {}).values()
        fixed = [target for source, target in builder.edges if source == name]
        fixed += [target for sources, target in builder.waiting_edges if name in sources]
        chosen = [*jumps, *(target for route in routes for target in (route.ends or {}).values())]
        if routes and END not in (*fixed, *chosen):
            edges.pop((name, END), None)
        if name not in reached and not name.startswith("__"):
            edges |= {(name, target): True for target in chosen}
            edges |= {(name, target): False for target in (fixed if fixed or chosen or routes else [END])}


@routes.get("/runs/{id}/budget")
async def get_run_budget(service: ServiceDep, caller: CallerDep, id: Name) -> list[Allowance]:
    run = await permissions.record(service, caller, "read", RunDetails, id)

    def read(tx: Tx) -> list[Allowance]:
        stated = restored(policies.of_run(tx, run))._ours.budget
        account = budgets.Account(tx, run.tenant, run.lineage, lock=False)
        own, carried = _counts(budgets.usage_in(run.usage)), _counts(budgets.usage_in(run.carried))
        used = {name: account.used(name) for name in ("amount", "effects")}
        used |= {name: own[name] + carried[name] for name in own}
        sent = [it for it in queries.effects_of(tx, run.id) if it.run_id == run.id and it.attempts]
        charged = (Decimal(it.charge[2]) for it in sent if it.charge and it.status != EffectStatus.FAILED)
        own |= {"amount": sum(charged, Decimal(0)), "effects": Decimal(len(sent))}
        return [
            Allowance(name=name, used=it, own=own[name], limit=account.limit(name, getattr(stated, name)))
            for name, it in used.items()
        ]

    return await service.read(read)


def _counts(usage: Usage) -> dict[str, Decimal]:
    counted = ("cost", "model_calls", "tool_calls", "steps", "active_time")
    tokens = Decimal(usage.input_tokens + usage.output_tokens)
    return {"tokens": tokens, **{name: Decimal(str(getattr(usage, name))) for name in counted}}


@routes.get("/approvals/{id}/background", response_model=Background)
async def get_background(service: ServiceDep, caller: CallerDep, id: Name) -> PlainJson:
    """For whoever may read the approval, though they may not be able to read its thread."""
    approval, _ = await permissions.readable(service, caller, ApprovalDetails, id)

    def read(tx: Tx) -> tuple[RunDetails, list[str], Approval | None]:
        steps = []
        for event in events.after(tx, approval.thread_id, 0, run_id=approval.run_id):
            if event.data.get("approval") == approval.id:
                break
            steps += [event.data["node"]] if event.kind == "step" else []
        replaced = queries.get(tx, ApprovalDetails, approval.replaces) if approval.replaces else None
        return (
            queries.get(tx, RunDetails, approval.run_id),
            steps[-_STEPS:],
            views.approval_for(tx, replaced, caller.by) if replaced else None,
        )

    run, steps, replaced = await service.read(read)
    state, loaded = None, await graph_of(service, run)
    if loaded is not None and (approval.shown_at or approval.status == "pending"):
        state = await off_loop(
            state_history.output_at, loaded, service.db, run.thread_id, run.thread, approval.shown_at
        )
    schemas = await _editable_schemas(service, approval)
    return PlainJson(Background(messages=_said_in(state), steps=steps, replaced=replaced, schemas=schemas))


async def _editable_schemas(service: Service, approval: ApprovalDetails) -> dict[str, dict[str, Any]]:
    if not approval.editable:
        return {}
    effect = await service.read(lambda tx: ledger.get(tx, filled(approval.effect_id)))
    definition = await definition_of(service, effect)
    return definition.parameters.json_schemas(approval.editable) if definition else {}


def _said_in(state: Any) -> list[Said]:
    found = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", None)
    messages = [it for it in found if isinstance(it, BaseMessage)] if isinstance(found, list) else []
    asked = max((at for at, it in enumerate(messages) if isinstance(it, HumanMessage)), default=0)
    shown = [it for it in messages[asked:] if isinstance(it, HumanMessage | AIMessage | ToolMessage)]
    return [
        Said(
            role=it.type,
            name=it.name,
            text=it.text[:_SAID_LENGTH].encode(errors="replace").decode(),
            calls=[call["name"] for call in getattr(it, "tool_calls", ())],
            is_cut=len(it.text) > _SAID_LENGTH,
        )
        for it in [*shown[:1], *shown[1:][1 - _SAID :]]
    ]
