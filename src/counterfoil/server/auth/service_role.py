"""What the role `service` may ask of a server.

Its key is held by another system, so it must not bring the rights that every other user has, such as starting runs.
"""

import re

from starlette.types import Scope

from counterfoil.core.errors import Forbidden
from counterfoil.core.principal import OPERATOR, SERVICE, Principal

# The last is a WebSocket's `hello`. Each other message is checked as the request that it stands for.
_REQUESTS = re.compile(r"POST /v1/threads/.+/signals/.+|POST /v1/completions|GET /v1/ws")


def confine(by: Principal, scope: Scope) -> None:
    """Refuse a service any request but a signal or a completion."""
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    if SERVICE in by.roles and not _REQUESTS.fullmatch(f"{scope.get('method')} {path}"):
        refuse(by)


def refuse(by: Principal) -> None:
    """Raise if the user is a service, and no operator."""
    if SERVICE in by.roles and OPERATOR not in by.roles:
        raise Forbidden(
            f"A user with the role {SERVICE!r} can only send signals and completions. For anything else, use one "
            "without that role."
        )
