"""A server's tool as a LangChain tool: a read, or an effect behind the gate.

`langchain.mcp`'s tools are not used, though these give a model the same results and questions. They show a timeout to
the model as an error, match an elicitation's answer by position, and cannot send `_meta` or be called from sync code.
"""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import PrivateAttr

from counterfoil.core.action import NOT_VALID, digest_of, stored_arguments
from counterfoil.core.effect import NotSent
from counterfoil.core.errors import CounterfoilError, InvalidInput, describe
from counterfoil.core.values import digest
from counterfoil.gate.call.service_question import Asking
from counterfoil.gate.current import current, is_inside_effect
from counterfoil.gate.declare.catalog import MARK
from counterfoil.gate.declare.decorator import gated
from counterfoil.gate.leg import active_leg
from counterfoil.graph.execution.refusal import refusal
from counterfoil.mcp import background, results
from counterfoil.mcp.effect import RemoteEffect
from counterfoil.mcp.failures import NoOutcome, Refused
from counterfoil.mcp.remote import Remote
from counterfoil.mcp.serving import present_request
from counterfoil.policy import rules

_READ_BACKOFF = (0.1, 0.5)


def _answers() -> Mapping[str, Any]:
    return leg.answers if (leg := active_leg()) else {}


class McpTool(BaseTool):
    _remote: Remote = PrivateAttr()
    _send: Callable[..., Any] = PrivateAttr()
    _asend: Callable[..., Any] = PrivateAttr()

    def __init__(self, name: str, remote: Remote, undoes: "McpTool | None" = None) -> None:
        asks = bool(remote.settings.approve) and not remote.is_read
        super().__init__(
            name=name,
            description=remote.pin.get("description") or remote.pin.get("title") or remote.tool,
            args_schema={"properties": {}, **remote.input.data},
            response_format="content_and_artifact",
            metadata={"mcp": {"name": remote.name, "read": remote.is_read, "approve": asks}},
        )
        try:  # As a model's client will. There it would fail every request, and so all the other tools.
            convert_to_openai_tool(self)
        except Exception as error:
            raise InvalidInput(f"Its input schema cannot be shown to a model: {describe(error)[:200]}.") from None

        def attempt(arguments: dict[str, Any]) -> Future[dict[str, Any]]:
            key = current().idempotency_key
            return background.submit(remote.attempt(arguments, key, _answers(), key))

        def send(**arguments: Any) -> Any:
            return attempt(arguments).result()

        async def asend(**arguments: Any) -> Any:
            return await asyncio.wrap_future(attempt(arguments))

        if undoes is not None and undoes._remote.is_read:
            raise InvalidInput(f"It undoes {undoes._remote.name!r}, which is a read. Give that tool a `key`.")
        definition = RemoteEffect(send, remote, getattr(undoes, MARK, None))
        definition.tool_name = name
        self._remote = remote
        gates = (gated(body, definition, definition.parameters, present_request) for body in (send, asend))
        self._send, self._asend = gates
        if not remote.is_read:
            object.__setattr__(self, MARK, definition)

    # With `self` positional, and no `config` or `run_manager`, a tool's arguments can have any name.
    def _run(self, /, **given: Any) -> Any:
        arguments = self._checked(given)
        if self._is_plain_read(arguments):
            with self._reading(arguments) as read:
                return results.for_model(background.submit(read).result())
        if self._remote.is_withheld:
            background.submit(self._remote.look_again()).result()
        with _as_tool_error(Refused):
            return results.for_model(results.normal(self._send(**arguments)))

    async def _arun(self, /, **given: Any) -> Any:
        arguments = self._checked(given)
        if self._is_plain_read(arguments):
            with self._reading(arguments) as read:
                return results.for_model(await asyncio.wrap_future(background.submit(read)))
        if self._remote.is_withheld:
            await asyncio.wrap_future(background.submit(self._remote.look_again()))
        with _as_tool_error(Refused):
            return results.for_model(results.normal(await self._asend(**arguments)))

    def _checked(self, given: dict[str, Any]) -> dict[str, Any]:
        with _as_tool_error(InvalidInput):
            arguments = stored_arguments(given)
        if flaw := self._remote.input.flaw_in(arguments):
            raise refusal(f"{NOT_VALID} {flaw}", "invalid_arguments")
        return self._remote.input.with_defaults(arguments)

    def _is_plain_read(self, arguments: dict[str, Any]) -> bool:
        """Return whether the call can skip the gate: a read on which no rule but `*` has anything to say."""
        leg = active_leg()
        if not self._remote.is_read or leg is None or is_inside_effect():
            return self._remote.is_read
        policies = filter(None, (leg.current.policy, leg.services.policy.current()))
        call = self._remote.name, arguments, leg.current.principal
        rulings = (rules.ruling(it, *call, "/", tools=[self.name]) for it in policies)
        return not any(ruled.denial or ruled.approval_reason for ruled in rulings)

    @contextmanager
    def _reading(self, arguments: dict[str, Any]) -> Iterator[Coroutine[Any, Any, dict[str, Any]]]:
        leg, name = active_leg(), self._remote.name
        place = leg.host.locate(name) if leg and not is_inside_effect() else None
        content = digest_of(arguments)
        identity = digest(name, content, place and [place.site.scope, place.site.ordinal])
        try:
            with _as_tool_error(CounterfoilError):
                yield _read(self._remote, arguments, identity, _answers())
        except Asking as asking:
            if place is None or leg is None:
                raise refusal(f"{name} asked a question, which only a run can put to a person.", "no_run") from None
            raise leg.ask(asking, name, place) from None


@contextmanager
def _as_tool_error(kind: type[CounterfoilError]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise refusal(error.message, error.code) from None


async def _read(remote: Remote, arguments: dict[str, Any], identity: str, answers: Mapping[str, Any]) -> dict[str, Any]:
    attempt = functools.partial(remote.attempt, arguments, identity, answers, None)
    for delay in _READ_BACKOFF:
        with suppress(NotSent, NoOutcome):
            return _checked_result(remote, await attempt())
        await asyncio.sleep(delay)
    return _checked_result(remote, await attempt())


def _checked_result(remote: Remote, result: dict[str, Any]) -> dict[str, Any]:
    if result.get(results.LEFT_OUT):
        raise Refused(f"{results.text_of(result)} Ask for less.", code="too_large")
    if flaw := remote.flaw_in(result):
        raise Refused(flaw, code="bad_result")
    return result
