"""One attempt at a server's tool, and what its ending means.

| It raises | Because |
|---|---|
| `NotSent` | The server could not be reached, or did not let the call in. |
| `Refused` | The tool has changed, or gave an error. This says nothing of an earlier attempt. |
| `Declined` | A governed server says that nothing was done under this key. |
| `Asking` | A person has to answer first. |
| `NoOutcome` | The call left, and nothing says how it went. An error that tells of a timeout does not. |
"""

import asyncio
import itertools
import logging
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from mcp import MCPError, types

from counterfoil.core.effect import Declined, NotSent
from counterfoil.core.errors import CounterfoilError, InvalidInput
from counterfoil.core.values import as_json, digest
from counterfoil.gate.call import disabled_effects
from counterfoil.gate.call.service_question import Asking
from counterfoil.gate.usage import span_recorder
from counterfoil.mcp import pins, results, sessions, wire
from counterfoil.mcp.exchange import Exchange
from counterfoil.mcp.failures import TURNED_AWAY, NoOutcome, Refused, may_have_acted
from counterfoil.mcp.pins import Pin
from counterfoil.mcp.schemas import Schema
from counterfoil.mcp.sessions import Hold
from counterfoil.mcp.settings import ToolSettings

log = logging.getLogger("counterfoil")

_NOT_LET_IN = (HTTPStatus.UNAUTHORIZED, HTTPStatus.TOO_MANY_REQUESTS)
_MESSAGE_LENGTH = 2000


def still_pinned(name: str, pinned: Pin, found: Pin | None) -> str | None:
    """Withhold a tool that differs from its pin, and return why, for the operator. A model is never shown that."""
    entry = name, pins.version(pinned)
    if found is not None and pins.version(found) == entry[1]:
        disabled_effects.effects.discard(entry)
        return None
    disabled_effects.effects.add(entry)
    if found is None:
        return f"The MCP tool {name} is pinned, but its server no longer has it."
    return f"The MCP tool {name} has changed, and is withheld until it is pinned again.\n{pins.diff(pinned, found)}"


class Remote:
    def __init__(self, hold: Hold, tool: str, pin: Pin, settings: ToolSettings) -> None:
        self._hold, self.server = hold, hold.server
        self.tool, self.name, self.pin, self.settings = tool, f"{self.server.name}/{tool}", pin, settings
        self.version = pins.version(pin)
        self.input = Schema(pin.get("inputSchema"), "input schema")
        self._output = Schema(pin["outputSchema"], "output schema") if "outputSchema" in pin else None
        if broken := ", ".join(path for it in (self.input, self._output) if it for path in it.broken_at):
            log.warning("The MCP tool %.200r has a broken schema, so %.500s is not checked.", self.name, broken)
        self.timeout = float(settings.timeout or self.server.settings.timeout)

    def hint(self, name: str) -> bool:
        return self.server.settings.trusted and self.pin.get("annotations", {}).get(name) is True

    @property
    def is_read(self) -> bool:
        ours = self.settings
        return self.hint("readOnlyHint") and not ours.is_governed if ours.read is None else ours.read

    @property
    def is_withheld(self) -> bool:
        return (self.name, self.version) in disabled_effects.effects

    async def look_again(self) -> None:
        """List the server's tools again, and release this withheld tool if it matches its pin once more."""
        with suppress(NotSent):
            async with sessions.of(self.server).checked() as (_, listing):
                still_pinned(self.name, self.pin, listing.get(self.tool))

    def flaw_in(self, result: dict[str, Any]) -> str | None:
        if self._output is None or result.get(results.LEFT_OUT):
            return None
        flaw = self._output.flaw_in(result["structuredContent"]) if "structuredContent" in result else "it has none"
        return flaw and f"The structured result of {self.name} does not fit its output schema ({flaw})."

    async def attempt(
        self, arguments: dict[str, Any], identity: str, answers: Mapping[str, Any], key: str | None
    ) -> dict[str, Any]:
        meta = None if key is None else {wire.KEY: key}
        exchange = Exchange(self.name, arguments, meta, identity, answers, self.server.credentials)
        if (tracer := span_recorder.tracer()) is None:
            return await self._send(exchange)
        attributes = {"mcp.method.name": "tools/call", "gen_ai.tool.name": self.tool}
        span = tracer.begin("mcp", f"tools/call {self.tool}", attributes | {"counterfoil.mcp.server": self.server.name})
        try:
            with span.running():
                return await self._send(exchange)
        except Exception as error:
            span.finish(None if isinstance(error, Asking) else error)
            raise
        finally:
            span.finish()

    async def _send(self, exchange: Exchange) -> dict[str, Any]:
        async with sessions.of(self.server).checked() as (connection, listing):
            if change := still_pinned(self.name, self.pin, listing.get(self.tool)):
                log.error("%s", change)
                raise Refused(disabled_effects.DENIAL, code="tool_changed")
            try:
                async with asyncio.timeout(self.timeout):
                    result = await connection.call(exchange)
            except Exception as error:
                why = f"The MCP tool {self.name} gave no result. {connection.explain(error)}"
                raise self._meaning_of(error, exchange)(why) from None
        if exchange.unanswered is not None:
            raise exchange.unanswered
        if result.is_error:
            raise self._error(result, exchange)
        try:
            data = as_json(results.stored(result), f"The result of {self.name}", self.settings.max_result_bytes)
        except InvalidInput as error:
            return results.left_out(f"The call was carried out. {error.message.partition('. ')[0]}, so it is left out.")
        return dict(self.server.credentials.hidden_in(data))

    def _meaning_of(self, error: Exception, exchange: Exchange) -> type[CounterfoilError]:
        if exchange.has_begun or (exchange.http_status or 0) >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return NoOutcome
        if exchange.http_status in _NOT_LET_IN:
            return NotSent
        is_turned_away = isinstance(error, InvalidInput) or exchange.http_status == HTTPStatus.FORBIDDEN
        is_turned_away |= isinstance(error, MCPError) and error.code in TURNED_AWAY
        return Refused if is_turned_away and not self._doubts_errors(exchange) else NoOutcome

    def _doubts_errors(self, exchange: Exchange) -> bool:
        return self.settings.errors == "unknown" and exchange.meta is not None

    def _error(self, result: types.CallToolResult, exchange: Exchange) -> Exception:
        text = self.server.credentials.hidden_in(results.text_of(results.stored(result)))[:_MESSAGE_LENGTH]
        is_vague = may_have_acted(text)
        text = text or f"The MCP tool {self.name} gave an error with no text."
        outcome = (result.meta or {}).get(wire.OUTCOME) if self.pin.get("governed") else None
        status = outcome.get("status") if isinstance(outcome, dict) and exchange.meta else None
        if outcome and status == "pending":
            ids = (digest(exchange.identity, status, round)[:32] for round in itertools.count())
            question = {"type": "mcp_approval", "tool_name": self.name, "message": text}
            question["approval_id"] = str(outcome.get("approval_id"))[:200]
            return Asking(next(id for id in ids if id not in exchange.given), question, covers_earlier_attempts=True)
        if outcome and status == "declined":
            return Declined(text, code=str(outcome.get("code") or "declined")[:200])
        is_doubtful = status == "unknown" or self._doubts_errors(exchange) or (is_vague and bool(exchange.meta))
        return NoOutcome(f"The MCP tool {self.name} gave an error: {text}") if is_doubtful else Refused(text)
