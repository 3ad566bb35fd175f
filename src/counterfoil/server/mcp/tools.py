"""The MCP tools that one caller has. They go through the code of `/v1`, and so under its rules."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from mcp import MCPError
from mcp.types import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    CallToolRequestParams,
    CallToolResult,
    ListToolsResult,
    Tool,
    ToolAnnotations,
)

from counterfoil.core.errors import Conflict, CounterfoilError, Unavailable, describe
from counterfoil.core.values import checked_name, digest
from counterfoil.graph.loading.loaded_graph import LoadedGraph
from counterfoil.mcp import wire
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.auth.authorization import DENIALS
from counterfoil.server.http import problems
from counterfoil.server.mcp import results, schemas
from counterfoil.server.runs import assistants
from counterfoil.server.sdk.routes.graphs import described
from counterfoil.server.service import Service
from counterfoil.server.v1 import actions, lists
from counterfoil.store.db.database import off_loop
from counterfoil.store.runs import runs

log = logging.getLogger("counterfoil")

_STATE = results.State.model_json_schema()
_RUN_ID = {"type": "object", "properties": {"run_id": {"type": "string"}}, "required": ["run_id"]}


class Tools:
    def __init__(self, service: Service, caller: Caller) -> None:
        self._service, self._caller = service, caller
        self._asking = "counterfoil_get_run"
        while self._asking in service.graphs.sources:  # A graph can have any name.
            self._asking += "_"

    async def listed(self, _context: object, _page: object) -> ListToolsResult:
        asking = Tool(
            name=self._asking,
            description="The state of a run that another of these tools began, with its output once it has ended.",
            input_schema=_RUN_ID,
            output_schema=_STATE,
            annotations=ToolAnnotations(read_only_hint=True),
        )
        try:
            return ListToolsResult(
                tools=[*await asyncio.gather(*map(self._tool, self._service.graphs.sources)), asking]
            )
        except Exception as error:
            problem = _told(error)
            raise MCPError(INTERNAL_ERROR, problem.detail, {"code": problem.code}) from None

    async def _tool(self, graph: str) -> Tool:
        """Describe a graph as a tool. A caller who may not read its assistant can still run it, and gets its name."""
        service, schema, description = self._service, schemas.ANY_OBJECT, None
        with suppress(*DENIALS):
            found = await assistants.read(service, self._caller, graph)
            description = service.server_manifest.graphs.get(graph)
            try:
                schema = await described(service, self._caller, found, schemas.of_input)
            except Unavailable:
                raise
            except Exception as error:  # One factory's failure should not hide the other graphs.
                log.warning("The graph %r is listed at /mcp without its schema. %s", graph, describe(error))
        return Tool(
            name=graph,
            description=description or f"Run the graph {graph}.",
            input_schema=schemas.of_arguments(schema),
            output_schema=_STATE,
            _meta={wire.EFFECT: True},
        )

    async def called(self, _context: object, call: CallToolRequestParams) -> CallToolResult:
        arguments = call.arguments or {}
        if call.name == self._asking:
            return await self._ask(arguments)
        if call.name not in self._service.graphs.sources:
            raise MCPError(INVALID_PARAMS, f"There is no tool {call.name!r:.200}.")
        return await self._run(call.name, arguments, (call.meta or {}).get(wire.KEY))

    async def _ask(self, arguments: dict[str, Any]) -> CallToolResult:
        try:
            run_id = checked_name(arguments.get("run_id"), "run_id")
            await lists.require_readable(self._service, self._caller, run_id)
            return await self._outcome(run_id)
        except Exception as error:
            return _refusal(error, None)

    async def _run(self, graph: str, arguments: dict[str, Any], key: object) -> CallToolResult:
        request_id = run_id = None
        try:
            if key is not None:  # A tenant's users share one space of request ids.
                request_id = f"mcp-{digest(self._caller.by.id, checked_name(key, wire.KEY))}"
            body = actions.Start(graph=graph, input=await self._input(graph, arguments))
            run_id = await actions.start(self._service, self._caller, body, request_id)
            await self._service.make_graph_of(run_id)
            return await self._outcome(run_id)
        except Exception as error:
            if run_id is not None or isinstance(error, Unavailable) or not isinstance(error, CounterfoilError):
                return _refusal(error, "unknown")
            return _refusal(error, "declined" if await self._is_unused(request_id) else None)

    async def _input(self, graph: str, arguments: dict[str, Any]) -> Any:
        if arguments.keys() != {schemas.WRAPPER}:
            return arguments
        service, schema = self._service, schemas.ANY_OBJECT
        if isinstance(source := service.graphs.named(graph), LoadedGraph):
            schema = await asyncio.to_thread(schemas.of_input, graph, source.graph)
        else:
            with suppress(*DENIALS):  # No factory runs for a caller whom no handler has admitted.
                found = await assistants.read(service, self._caller, graph)
                schema = await described(service, self._caller, found, schemas.of_input)
        return arguments[schemas.WRAPPER] if schemas.is_wrapped(schema) else arguments

    async def _is_unused(self, request_id: str | None) -> bool:
        """Return whether no run has this request id. A repeat can be refused though its first attempt began a run."""
        unlike_any = runs.Request(self._caller.by, None, "", None, "", None, b"", request_id=request_id)
        try:
            return await self._service.read(lambda tx: runs.find_request(tx, unlike_any)) is None
        except (Conflict, Unavailable):
            return False

    async def _outcome(self, run_id: str) -> CallToolResult:
        """Wait a while for the run, and return its state. The dispatcher drives it, so giving up changes nothing."""
        worker = self._service.worker
        try:
            async with asyncio.timeout(self._service.options.mcp_wait):
                run = await worker.see_through(run_id)
        except TimeoutError:
            run = await off_loop(worker.read_run, run_id)
        return results.of_run(run, self._asking)


def _told(error: Exception) -> problems.ProblemDetails:
    if not isinstance(error, CounterfoilError):
        log.error("A request to /mcp met an unexpected error.", exc_info=error)
    return problems.details_of(error)


def _refusal(error: Exception, status: wire.Status | None) -> CallToolResult:
    problem = _told(error)
    return results.of_refusal(problem.code, problem.detail, status)
