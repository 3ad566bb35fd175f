"""A tool of langchain-mcp-adapters as an effect.

Its body takes any arguments, raises for a refusal as for a lost reply, and waits for ever on a stream that was cut.
"""

import functools
import json
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from counterfoil.core.action import stored_arguments
from counterfoil.core.errors import InvalidInput
from counterfoil.gate.declare.decorator import gated
from counterfoil.gate.declare.definition import Definition
from counterfoil.gate.declare.options import Options
from counterfoil.gate.declare.parameters import Given, IsInjected, Parameters
from counterfoil.gate.declare.results import ResultType
from counterfoil.mcp.adapters.adapters_internals import meaning_of, server_of
from counterfoil.mcp.failures import Refused
from counterfoil.mcp.schemas import Schema
from counterfoil.mcp.serving import present_request

_TIMEOUT = "5m"  # For so long the adapters read from a silent stream.


class _SchemaParameters(Parameters):
    """Takes the arguments' names, types and defaults from the tool's JSON Schema, which LangChain does not check."""

    def __init__(self, body: Callable[..., Any], name: str, is_injected: IsInjected, schema: Any) -> None:
        super().__init__(body, name, is_injected)
        try:
            self._schema = Schema(schema, "input schema")
        except InvalidInput as error:
            raise InvalidInput(f"The MCP tool {name!r} cannot be an effect. {error.message}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._schema.properties or not self._schema.properties

    def __str__(self) -> str:
        return ", ".join(self._schema.properties)

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Given:
        given = super().take(args, kwargs)
        arguments = stored_arguments(given.arguments)
        if flaw := self._schema.flaw_in(arguments):
            raise InvalidInput(flaw)
        return Given(self._schema.with_defaults(arguments), given.injected)

    def validate_edit(self, stored: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
        if flaw := self._schema.flaw_in(stored):
            raise InvalidInput(flaw)
        return super().validate_edit(stored, names)


class _AdapterEffect(Definition):
    def __init__(self, body: Callable[..., Any], options: Options, is_injected: IsInjected, schema: Any) -> None:
        parameters = _SchemaParameters(body, str(options.name), is_injected, schema)
        timeout = _TIMEOUT if options.timeout is None else options.timeout
        super().__init__(body, replace(options, timeout=timeout), is_injected, parameters=parameters)
        self.declines += (Refused,)
        self.result = ResultType()
        self._server = server_of(body)

    def is_same_effect(self, other: Definition) -> bool:
        """Return whether both are one tool. A graph's factory loads it again for each leg."""
        if not isinstance(other, _AdapterEffect):
            return False
        return self._server == other._server or self.is_transient or other.is_transient


def gated_body(body: Callable[..., Any], options: Options, is_injected: IsInjected, schema: Any) -> Callable[..., Any]:
    """Return the tool's coroutine behind the gate."""

    @functools.wraps(body)
    async def send(*args: Any, **kwargs: Any) -> Any:
        try:
            return await body(*args, **kwargs)
        except Exception as error:
            if (meaning := meaning_of(error)) is None:
                raise
        raise meaning  # Outside the handler, or the gate would judge the first error over again.

    definition = _AdapterEffect(body, options, is_injected, schema)
    through_gate = gated(send, definition, definition.parameters, present_request)

    @functools.wraps(through_gate)
    async def call(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return _content_and_artifact(await through_gate(*args, **kwargs))

    return call


def _content_and_artifact(result: Any) -> tuple[Any, Any]:
    """Return a result as the tool must. A lookup, or a person who resolves an effect, may give a plain value."""
    match result:
        case tuple((content, artifact)) | [list() as content, None | {"structured_content": _} as artifact]:
            return content, artifact
        case str():
            return result, None
    data = to_jsonable_python(result)
    return json.dumps(data), {"structured_content": data}
