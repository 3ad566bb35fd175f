"""Effects as the tools of a user's own FastMCP server. This module loads without FastMCP; the others need it."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import Principal
from counterfoil.policy.document import Policy

if TYPE_CHECKING:
    from fastmcp import FastMCP
    from fastmcp.server.auth import AccessToken

    from counterfoil.mcp.serving.request import Request


def govern(
    server: "FastMCP[Any]",
    db: str | os.PathLike[str] | None = None,
    *,
    policy: Policy | str | os.PathLike[str] | None = None,
    principal: "Callable[[AccessToken | None], Principal] | None" = None,
) -> None:
    """Set up the effects among a FastMCP server's tools, and tell clients that a repeated call is safe.

    Without this call, effects are enforced all the same, with the defaults below. But a plain tool that calls effects
    then has errors of text alone, and can hide a `pending` from its client. A client's key has up to 200 characters,
    counts for one principal and tool, and is `current().request_id`.

    Args:
        db: A SQLite or PostgreSQL URL, opened at the first effect. By default `$COUNTERFOIL_DB`, or
            `counterfoil.db` in this folder.
        policy: A `Policy`, or the path of a policy file, which is followed as it changes. By default
            `$COUNTERFOIL_POLICY`.
        principal: Who is calling, given the request's access token, or None where there is no authentication.
            By default the token's subject, with its claims `tenant` and `roles`.
    """
    from counterfoil.mcp import extra

    extra.require("govern()")
    try:
        from fastmcp import FastMCP
    except ModuleNotFoundError as error:
        raise extra.missing("govern()") from error
    from counterfoil.mcp.serving.middleware import GovernMiddleware
    from counterfoil.mcp.serving.setup import Setup

    if not isinstance(server, FastMCP):
        raise InvalidInput(f"govern() takes a fastmcp.FastMCP server. Got {server!r:.80}.")
    if any(isinstance(it, GovernMiddleware) for it in server.middleware):
        raise InvalidInput(f"The server {server.name!r} is already governed. Call govern() once.")
    server.add_middleware(GovernMiddleware(Setup(db, policy, principal)))


def present_request() -> "Request | None":
    """Return the MCP tool call that this code is part of, if any. A FastMCP that is not loaded cannot be the caller."""
    if "fastmcp.server.context" not in sys.modules:
        return None
    from counterfoil.mcp.serving.request import present

    return present()
