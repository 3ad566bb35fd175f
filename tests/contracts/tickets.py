"""One contract, and a graph for each route by which it can be repaired."""

import asyncio
from typing import Any, TypedDict

from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import AliasChoices, BaseModel, Field

from counterfoil import CommaList, ContractMiddleware, Policy, add_gate, contract, metered, quoted
from tests.support import providers

TEXT = "The printer is on fire.\nPlease send help."
ASK = {"messages": [("user", TEXT)]}
GOOD = {"urgency": 3, "tags": ["fire"], "evidence": "The printer is on fire"}
TOO_URGENT = {**GOOD, "urgency": 8}
FORGED = {**GOOD, "evidence": "The building has collapsed"}


def policy(max_retries=3, most=3, **more):
    return Policy({"max_retries": max_retries, "triage": {"most": most}, **more})


@contract(version=2, checks=[quoted("evidence")])
def ticket(policy):
    class Ticket(BaseModel):
        """A customer's problem."""

        urgency: int = Field(ge=1, le=policy.triage.most, validation_alias=AliasChoices("urgency", "priority"))
        tags: CommaList[str]
        evidence: str

    return Ticket


class State(MessagesState):
    structured_response: Any


class Plain(TypedDict, total=False):
    text: str
    draft: Any
    filed: Any


def by_nodes(chat, contract, is_async):
    def write(state):
        return {"messages": [chat.invoke(state["messages"])]}

    def refine(state, verdict):
        asked = ("user", verdict.feedback)
        return {"messages": [asked, chat.invoke([*state["messages"], asked])]}

    async def arefine(state, verdict):
        return await asyncio.to_thread(refine, state, verdict)

    graph = StateGraph(State).add_node(write).add_edge(START, "write")
    options = {"key": "messages", "into": "structured_response", "input": lambda state: state["messages"][0]}
    return graph.add_edge("write", add_gate(graph, contract, refine=arefine if is_async else refine, **options))


def by_middleware(chat, contract, strategy, is_async):
    agent = create_agent(chat, middleware=[ContractMiddleware(contract, strategy)])
    return agent if is_async else one_node(lambda state: agent.invoke(state))


def by_extraction(make_source, contract, is_async, **options):
    def node(state):
        return {"structured_response": contract.extract(make_source(), TEXT, **options).model_dump()}

    async def anode(state):
        return {"structured_response": (await contract.aextract(make_source(), TEXT, **options)).model_dump()}

    return one_node(anode if is_async else node)


def one_node(node):
    return StateGraph(State).add_node("work", node).add_edge(START, "work")


def instructor_client(url, api="openai", is_async=False):
    import instructor

    if api == "openai":
        import openai

        kind = openai.AsyncOpenAI if is_async else openai.OpenAI
        return instructor.from_openai(kind(**providers.openai_options(url)))
    import anthropic

    kind = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
    return instructor.from_anthropic(kind(**providers.anthropic_options(url)))


def pydantic_agent(url, **options):
    from pydantic_ai import Agent

    return Agent(providers.pydantic_ai_model(url), **options)


ROUTES = [
    *("nodes-openai-sync", "nodes-anthropic-async"),
    *("tool_strategy-openai-sync", "tool_strategy-anthropic-async"),
    *("provider_strategy-openai-async", "provider_strategy-anthropic-sync"),
    *("instructor-openai-sync", "instructor-anthropic-async"),
    *("pydantic_ai-openai-sync", "pydantic_ai-openai-async"),
]


def graph_for(route, url, contract=ticket):
    name, api, mode = route.split("-")
    is_async = mode == "async"
    if name == "instructor":
        options = {"model": "gpt-4o-mini" if api == "openai" else "claude-sonnet-4-5", "max_tokens": 100}
        return by_extraction(lambda: metered(instructor_client(url, api, is_async)), contract, is_async, **options)
    if name == "pydantic_ai":
        return by_extraction(lambda: pydantic_agent(url, capabilities=[metered()]), contract, is_async)
    chat = providers.chat_openai(url) if api == "openai" else providers.chat_anthropic(url)
    if name == "nodes":
        return by_nodes(chat, contract, is_async)
    return by_middleware(chat, contract, ToolStrategy if name == "tool_strategy" else ProviderStrategy, is_async)


def gate_events(app, run):
    return [event for event in app.events(run.thread) if event.kind.startswith("gate.") and event.run_id == run.id]


def attempts(app, run):
    return [(event.kind.removeprefix("gate."), event.data["attempt"]) for event in gate_events(app, run)]
