"""A tool of langchain-mcp-adapters as an effect.

Its body takes any arguments, raises for a refusal as for a lost reply, and waits for ever on a stream that was cut.

The ledger uses the tool's own name, so two servers' tools of one name need `name=`, or the client's `tool_name_prefix`.
Interceptors run inside the effect, and may send `current().idempotency_key` as a header.
"""

import functools
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from counterfoil.core.errors import InvalidInput
from counterfoil.gate.declare.decorator import gated
from counterfoil.gate.declare.definition import Body, Definition
from counterfoil.gate.declare.options import Options
from counterfoil.gate.declare.parameters import IsInjected
from counterfoil.gate.declare.results import ResultType
from counterfoil.mcp.adapters.adapters_internals import meaning_of, server_of
from counterfoil.mcp.failures import Refused
from counterfoil.mcp.schemas import Schema, SchemaParameters
from counterfoil.mcp.serving import present_request

_TIMEOUT = "5m"  # For so long the adapters read from a silent stream.


class _AdapterEffect(Definition):
    def __init__(self, body: Callable[..., Any], options: Options, is_injected: IsInjected, schema: Any) -> None:
        try:
            checked = Schema(schema, "input schema")
        except InvalidInput as error:
            raise InvalidInput(f"The MCP tool {options.name!r} cannot be an effect. {error.message}") from None
        parameters = SchemaParameters(body, str(options.name), is_injected, checked)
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
    definition.body = Body(send, definition.parameters)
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
