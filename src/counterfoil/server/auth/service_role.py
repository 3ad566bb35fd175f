"""What the role `service` may ask of a server."""

import re

from starlette.types import Scope

from counterfoil.core.principal import SERVICE, Principal, refuse_service

# The last is a WebSocket's `hello`. Each other message is checked as the request that it stands for.
_REQUESTS = re.compile(r"POST /v1/threads/.+/signals/.+|POST /v1/completions|GET /v1/ws")


def confine(by: Principal, scope: Scope) -> None:
    """Refuse a service any request but a signal or a completion."""
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    if SERVICE in by.roles and not _REQUESTS.fullmatch(f"{scope.get('method')} {path}"):
        refuse_service(by)
