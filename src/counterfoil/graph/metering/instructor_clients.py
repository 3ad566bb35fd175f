"""Meters Instructor by the hooks that it calls for each attempt. It swallows their every `Exception`, even a pause."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from counterfoil.core import budget
from counterfoil.core.errors import InvalidInput, LegClosed, Problem, describe
from counterfoil.gate.leg import active_leg
from counterfoil.gate.usage.model_call import ModelCall
from counterfoil.graph.metering import client_taps
from counterfoil.graph.metering.token_counts import Report, part, report_in, size_of_prompt, tokens_in

_call: ContextVar[ModelCall | None] = ContextVar("counterfoil_instructor_call", default=None)


def hooked(client: Any) -> Any:
    if not any(base.__module__.startswith("instructor.") for base in type(client).__mro__):
        raise InvalidInput(
            f"metered takes an Instructor client. Got a {type(client).__name__}. For Pydantic AI write "
            "Agent(model, capabilities=[metered()]). LangChain's models are counted as they are."
        )
    if not getattr(client, "_is_metered", False):
        client._is_metered = True
        client_taps.make_streams_tappable(client.client)
        url = str(part(client, "client", "base_url") or "")
        client.on("completion:kwargs", partial(_begin, getattr(client.provider, "value", None), url))
        client.on("completion:response", _end)
        client.on("completion:error", _fail)
    return client


def _begin(provider: str | None, url: str, /, *_: Any, **request: Any) -> None:
    _call.set(None)
    if (leg := active_leg()) is None:
        return
    try:
        prompt = request.get("messages") or request.get("input") or request.get("contents") or []
        system = [*_texts(request.get("system")), *_texts(request.get("instructions"))]
        model, tools = request.get("model") or request.get("modelId"), request.get("tools")
        call = ModelCall(leg, str(model), provider, lambda: size_of_prompt([*system, prompt], tools), url)
        if excess := call.excess():
            leg.close(Problem(budget.code("context_tokens"), excess))
        roles = [it for it in prompt if isinstance(it, dict) and it.get("role") in ("system", "developer")]
        call.begin("\n\n".join([*system, *(text for it in roles for text in _texts(it.get("content")))]))
    except Exception as error:
        leg.close(leg.spent or Problem("graph_error", f"A model call could not be counted: {describe(error)}"))
        raise LegClosed from None
    _call.set(call)


def _texts(content: Any) -> list[str]:
    if isinstance(content, list):
        return [block.get("text", "") for block in content if isinstance(block, dict)]
    return [content] if isinstance(content, str) else []


def _end(response: Any) -> None:
    """Count a response. A stream is reported before it has been read, so it is counted when it ends."""
    if (call := _call.get()) is None:
        return
    reports: list[Report] = []
    written: list[str] = []

    def hear(event: Any) -> None:
        reports.append(report_in(event))
        written.extend(_written_in(event))

    def end(reply: Callable[[], Any]) -> None:
        call.end(tokens_in(reports, call.provider), lambda: size_of_prompt(reply()))
        call.leave()

    if not client_taps.tap_stream(response, hear, partial(end, lambda: "".join(written))):
        reports.append(report_in(response))
        end(lambda: response)


def _written_in(event: Any) -> list[str]:
    """Return the text of a chunk of Chat Completions, which is the one stream that may not report its usage."""
    deltas = [part(choice, "delta") for choice in part(event, "choices") or ()]
    arguments = [part(call, "function", "arguments") for it in deltas for call in part(it, "tool_calls") or ()]
    return [text for text in (*(part(it, "content") for it in deltas), *arguments) if isinstance(text, str)]


def _fail(error: Exception, **_: Any) -> None:
    if (call := _call.get()) is not None:
        call.leave(error)
