"""What the roles `service` and `auditor` may ask of a server. A route that is not listed here is closed to them."""

import re

from starlette.types import Scope

from counterfoil.core.principal import AUDITOR, SERVICE, Principal, confining_roles, refuse_confined

# `GET /v1/ws` is a WebSocket's `hello`. Each other message is checked as the request that it stands for.
_REQUESTS = {
    SERVICE: re.compile(r"POST /v1/threads/.+/signals/.+|POST /v1/completions|GET /v1/ws"),
    AUDITOR: re.compile(r"GET /v1/(me|audit|ws|ids/[^/]+|(approvals|effects)(/[^/]+)?|effects/[^/]+/background)"),
}


def confine(by: Principal, scope: Scope) -> None:
    """Refuse a confined user any request that is not listed for their role."""
    if confining_roles(by):
        request = f"{scope.get('method')} {scope['path'].removeprefix(scope.get('root_path', ''))}"
        refuse_confined(by, [role for role, requests in _REQUESTS.items() if requests.fullmatch(request)])
