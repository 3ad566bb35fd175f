"""A server's tool declared as an effect, from its settings and its pin."""

from collections.abc import Callable
from typing import Any

from counterfoil.core.errors import InvalidInput
from counterfoil.gate.declare.definition import Definition
from counterfoil.gate.declare.options import Options, names_in
from counterfoil.mcp import results
from counterfoil.mcp.failures import Refused
from counterfoil.mcp.remote import Remote
from counterfoil.mcp.schemas import SchemaParameters

# A governed server keeps its keys for good, but an approval's usual life is long enough to wait for one.
_GOVERNED_WINDOW = "24h"
# Doing an idempotent thing again is harmless only until somebody else has changed what it set.
_IDEMPOTENT_WINDOW = "10m"

GivenKey = str | Callable[..., Any] | None


class RemoteEffect(Definition):
    _given_key: GivenKey

    def __init__(self, body: Callable[..., Any], remote: Remote, undoes: "RemoteEffect | None") -> None:
        ours, self._server = remote.settings, remote.server.identity
        self._given_key = key = _key(ours.key, undoes._given_key) if undoes else ours.key
        window = _GOVERNED_WINDOW if remote.pin.get("governed") else None
        window = window or (_IDEMPOTENT_WINDOW if remote.hint("idempotentHint") or remote.is_read else None)
        options = Options(
            key=_template(key, remote) if isinstance(key, str) else key,
            name=remote.name,
            approve=False if remote.is_read else ours.approve,
            role=ours.role,
            expires=float(ours.expires),
            authorize=ours.authorize,
            lookup=ours.lookup,
            settle=float(ours.settle) if ours.settle else None,
            dedupe_window=float(ours.dedupe_window) if ours.dedupe_window else window,
            declines=Refused,
            timeout=None,  # The attempt has its own, which leaves out the time in which nothing has been sent.
            verify=None,
            amount=_argument(ours.amount, remote) if isinstance(ours.amount, str) else ours.amount,
            version=remote.version,
            editable=ours.editable,
            summary=ours.summary,
            undoes=undoes,
        )
        for name in ours.editable:
            _require_argument(name, "editable", remote)
        parameters = SchemaParameters(body, remote.name, lambda *_: False, remote.input)
        super().__init__(body, options, lambda *_: False, parameters=parameters)
        self._remote = remote

    def as_result(self, given: Any) -> Any:
        return results.normal(given)

    def flaw_in(self, result: Any, *_: Any) -> str | None:
        return self._remote.flaw_in(results.normal(result))

    def is_same_effect(self, other: Definition) -> bool:
        """Return whether both are one tool. Two graphs may each load a server, or a factory with each user's keys."""
        if not isinstance(other, RemoteEffect):
            return False
        return self._server == other._server or self.is_transient or other.is_transient


def _key(stated: GivenKey, original: GivenKey) -> GivenKey:
    """Return an undo's key, which is its original's unless it states one."""
    if isinstance(stated, str) and isinstance(original, str) and stated != original:
        raise InvalidInput(f"An undo finds its original by their key. Leave out its `key`, which is then {original!r}.")
    return stated or original


def _require_argument(name: str, option: str, remote: Remote) -> None:
    if name not in remote.input.properties:
        known = ", ".join(remote.input.properties) or "none"
        raise InvalidInput(f"Its `{option}` names {name!r}, which is not one of its arguments ({known}).")


def _template(template: str, remote: Remote) -> Callable[..., str]:
    try:
        fields = names_in(template)
    except ValueError as error:
        raise InvalidInput(f"Its `key` is malformed: {error}.") from None
    if not fields:
        raise InvalidInput('Its `key` would make every call the same action. Put an argument in braces: "{id}".')
    for name in fields:
        _require_argument(name, "key", remote)

    def key(**arguments: Any) -> str:
        try:
            return template.format_map(arguments)
        except (LookupError, AttributeError, TypeError, ValueError):
            raise InvalidInput(f"This call needs {', '.join(fields)}, to tell it from others.") from None

    return key


def _argument(name: str, remote: Remote) -> Callable[..., Any]:
    _require_argument(name, "amount", remote)
    return lambda **arguments: arguments.get(name)
