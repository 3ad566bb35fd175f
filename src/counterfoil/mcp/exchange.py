"""One call of a tool, with the rounds of questions that its server asks before it gives a result.

An answer is given only if the server asks exactly the same again. The protocol of 2025 does not say which call a
question is about: calls of one tool that ask at once are made again one by one, and those of different tools are
unknown.

A question counts as an attempt that did nothing. Once a person has answered, the call starts over under the same key
and approval. It does not resume from the server's saved state, under which a stateless server could apply a yes to a
new price.
"""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mcp import ClientSession, types
from pydantic import TypeAdapter

from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import digest
from counterfoil.gate.call.service_question import Asking
from counterfoil.mcp.secrets import Secrets

_REPLY: TypeAdapter[types.CallToolResult | types.InputRequiredResult] = TypeAdapter(
    types.CallToolResult | types.InputRequiredResult
)
# Between rounds in which a server asks nothing, and only says that it is still working.
_POLL_SECONDS = 0.2


@dataclass(eq=False)
class Exchange:
    name: str
    """The tool's name in the ledger: `server/tool`."""
    arguments: dict[str, Any]
    meta: dict[str, Any] | None
    identity: str
    """Stays the same when this call is made again after an answer."""
    given: Mapping[str, Any]
    """People's answers, by the id of the question."""
    secrets: Secrets
    unanswered: Asking | None = None
    is_crossed: bool = False
    """Whether the call was asking beside another, so that nobody could tell whose question was whose."""
    has_begun: bool = False
    """Whether the server may have begun the work, so that no later refusal proves that nothing was done."""
    http_status: int | None = None
    """The HTTP status of the call's request, if that was an error."""
    _asked: list[str] = field(default_factory=list)

    async def run(self, session: ClientSession) -> types.CallToolResult:
        """Call the tool. The SDK's `call_tool` would drop a result that fails its schema, though the tool acted."""
        self._asked, self.is_crossed = [], False
        rounds: dict[str, Any] = {}
        while True:
            params = {"name": self.name.partition("/")[2], "arguments": self.arguments, "_meta": self.meta, **rounds}
            request = types.CallToolRequest(params=types.CallToolRequestParams.model_validate(params))
            reply = await session.send_request(request, _REPLY)
            if isinstance(reply, types.CallToolResult):
                return reply
            wanted = reply.input_requests or {}
            asked = [it.params for it in wanted.values() if isinstance(it, types.ElicitRequest)]
            if len(asked) < len(wanted):
                raise InvalidInput("It needs sampling or roots, which this client does not offer.")
            if (answers := self.answers(asked) if asked else []) is None:
                return types.CallToolResult(content=[])
            self.has_begun |= not asked
            await asyncio.sleep(0 if asked else _POLL_SECONDS)
            responses = dict(zip(wanted, answers, strict=True))
            rounds = {"inputResponses": responses or None, "requestState": reply.request_state}

    def answers(self, asked: list[types.ElicitRequestParams]) -> list[types.ElicitResult] | None:
        """Return the answers given so far, or None if a person has to be asked. `unanswered` then says what."""
        # Under keys of our own, since a server's may differ from one call to the next.
        requests = [self.secrets.hidden_in(_shown(str(key), params)) for key, params in enumerate(asked, 1)]
        self._asked.append(json.dumps(requests, sort_keys=True))
        id = digest(self.identity, self._asked)[:32]
        if self.unanswered is None and id in self.given:
            return [types.ElicitResult.model_validate(self.given[id]["responses"][it["key"]]) for it in requests]
        question = {"type": "mcp_elicitation", "tool_name": self.name, "requests": requests}
        responses = _object({it["key"]: _response_schema(it) for it in requests})
        self.unanswered = self.unanswered or Asking(id, question, _object({"responses": responses}))
        return None


def _shown(key: str, params: types.ElicitRequestParams) -> dict[str, Any]:
    """Return a question in the shape of `langchain.mcp`'s interrupt, so that the same front ends can draw it."""
    if isinstance(params, types.ElicitRequestFormParams):
        return {"key": key, "message": params.message, "mode": "form", "requested_schema": params.requested_schema}
    return {"key": key, "message": params.message, "mode": "url", "url": str(params.url)}


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _response_schema(request: dict[str, Any]) -> dict[str, Any]:
    form = request.get("requested_schema", {})
    scalars = {"type": ["string", "number", "boolean", "array", "null"], "items": {"type": "string"}}
    response = _object({"action": {"enum": ["accept", "decline", "cancel"]}})
    response["properties"]["content"] = {"type": ["object", "null"], "additionalProperties": scalars}
    if form.get("properties"):
        response |= {"if": {"properties": {"action": {"const": "accept"}}}, "then": _object({"content": form})}
    return response
