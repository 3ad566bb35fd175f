"""Holds other frameworks' model calls, made inside a node, to the budget. LangChain's own need no hook."""

from typing import Any, TypeVar, overload

from counterfoil.core.errors import InvalidInput

Client = TypeVar("Client")


@overload
def metered() -> Any: ...


@overload
def metered(client: Client, /) -> Client: ...


def metered(client: Any = None, /) -> Any:
    """Count another framework's calls against the budget of whichever run makes them. Outside a run it does nothing.

    Pydantic AI: `Agent(model, capabilities=[metered()])`.
    Instructor: `client = metered(instructor.from_provider(...))`.
    """
    if client is not None:
        from counterfoil.graph.metering import instructor_clients

        return instructor_clients.hooked(client)
    try:
        from counterfoil.graph.metering import pydantic_ai_agents
    except ModuleNotFoundError as error:
        raise InvalidInput(
            "metered() with no client is for Pydantic AI. Install it: pip install pydantic-ai-slim",
            code="missing_extra",
        ) from error
    return pydantic_ai_agents.Metering()
