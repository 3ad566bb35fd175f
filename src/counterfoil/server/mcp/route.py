"""The `/mcp` route, which is authenticated like all the others. It imports no MCP library until it is used."""

import asyncio
import logging
from importlib import import_module

from fastapi import Request, Response

from counterfoil.core.errors import InvalidInput
from counterfoil.mcp import extra
from counterfoil.server.http.problems import Refused
from counterfoil.server.http.routing import CallerDep, ServiceDep, router

log = logging.getLogger("counterfoil")

routes = router("mcp")


@routes.post("/mcp", include_in_schema=False)
@routes.post("/mcp/", include_in_schema=False)
async def serve_mcp(request: Request, service: ServiceDep, caller: CallerDep) -> Response:
    try:
        await asyncio.to_thread(_load)  # It takes a second or so, for which no other request should wait.
    except InvalidInput as error:
        log.warning("%s", error.message)  # MCP clients seldom show the body of a refusal.
        raise Refused(501, error.code, error.message) from None

    from counterfoil.server.mcp.transport import Exchange

    return Exchange(service, caller, await request.body())


def _load() -> None:
    extra.require("/mcp")
    try:
        import_module("counterfoil.server.mcp.transport")
    except ImportError as error:
        if (error.name or "").partition(".")[0] not in ("fastmcp", "mcp", "mcp_types"):
            raise
        raise extra.missing("/mcp") from None
