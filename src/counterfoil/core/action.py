"""What one call of an effect asks for, and where in the graph it was made."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from counterfoil.core import limits
from counterfoil.core.approval import LIFETIME, Deciders
from counterfoil.core.budget import Caps
from counterfoil.core.edit import Edit
from counterfoil.core.values import as_facts, as_json, content_digest, digest

_ARGUMENTS = "The set of arguments"
NOT_VALID = "The arguments are not valid, so nothing was done."


@dataclass(frozen=True)
class Reversal:
    """What the call of an undo says of its original."""

    name: str
    original_id: str | None = None
    """The original against which the call was checked. None if the ledger had none."""
    is_listed: bool = False
    """Whether the call names its original, as those of `undo()` do. Otherwise their key finds it."""
    mismatch: str | None = None
    """Why its arguments do not fit the original's."""


@dataclass(frozen=True)
class Action:
    """One call of an effect, with its options already evaluated, since no user code runs inside a transaction."""

    name: str
    key: str | None
    arguments: dict[str, Any]
    arguments_digest: str
    origin: str = ""
    """The effect's import path."""
    literal_key: str | None = None
    """The key as the given arguments spell it, where that differs. 0.1.0 stored keys so."""
    version: str | None = None
    facts: dict[str, Any] | None = None
    """The arguments as a policy's conditions see them, where that differs."""
    amount: Any = None
    size: Decimal = Decimal(0)
    """What the amount counts for."""
    caps: Caps = field(default_factory=Caps)
    allowed: bool = True
    """What `authorize` said."""
    denial: str | None = None
    """Why a policy forbids the send. Unlike `authorize`, that does not withhold what has already happened."""
    approval_reason: str | None = None
    """Why an approval is needed, if the effect's own rule or the policy wants one."""
    deciders: Deciders = field(default_factory=Deciders)
    expires: float = LIFETIME
    resend_window: float | None = None
    """How long after the first send another may begin."""
    has_lookup: bool = False
    reversal: Reversal | None = None
    """Set if the effect is an undo."""
    undo: str | None = None
    """The name of the effect that undoes this one."""
    summary: str | None = None
    editable: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    """The tools through which it is called."""
    edit: Edit | None = None
    """Set where the arguments are an approver's. `arguments_digest` is still that of the call's own."""

    @property
    def undoes(self) -> str | None:
        return None if self.reversal is None else self.reversal.original_id


class Claims:
    """Which recorded calls, and which effects, one attempt's calls of an effect have accounted for."""

    def __init__(self) -> None:
        self.slots: dict[tuple[str, int], int] = {}
        """By a recorded call's digest and slot, the ordinal of the call that took it."""
        self.effects: dict[str, int] = {}
        """By an effect's id, how many calls it answers."""
        self._by_ordinal: dict[int, str] = {}

    def claim(self, ordinal: int, effect_id: str) -> None:
        self.release(ordinal)
        self._by_ordinal[ordinal] = effect_id
        self.effects[effect_id] = self.effects.get(effect_id, 0) + 1

    def release(self, ordinal: int) -> None:
        if (effect_id := self._by_ordinal.pop(ordinal, None)) is not None:
            self.effects[effect_id] -= 1
            if not self.effects[effect_id]:
                del self.effects[effect_id]


@dataclass(frozen=True)
class PassedOver:
    """Calls of tasks or subgraphs that an ancestor made in an earlier attempt, and has not come back to."""

    caller: str
    """The path of the outermost such ancestor."""
    includes: Callable[[str], bool]
    """Says whether the work at a path belongs to one of them."""
    is_present: Callable[[str], bool]
    """Says whether it belongs to a call that those ancestors have made, or come back to, in their present attempts."""


@dataclass(frozen=True)
class Site:
    """A call site, which is the same when the call is replayed."""

    scope: str
    """The task, and the tool call within it."""
    ordinal: int = 0
    """How many calls of this effect the attempt made before."""
    claims: Claims = field(default_factory=Claims)
    path: str = ""
    """The task and its ancestors, outermost first, joined by `|`."""
    node: str = ""
    """Empty where the scope is not one node's."""
    tool_call_id: str | None = None
    """The outermost tool call that led here."""
    retried_under: str | None = None
    """The path of the outermost ancestor that is being tried again."""
    unsettled_under: str | None = None
    """The path of the outermost ancestor under which a replay may give this work other task ids."""
    fresh: set[str] = field(default_factory=set)
    """Effects that belong to the present attempt, and so are no sign of work being done again."""
    passed_over: PassedOver | None = None
    redoes: Callable[[str], bool] | None = None
    """Under an ancestor that is being tried again, says whether the work at a path was a failed attempt's at this."""
    given: Callable[[], Set[str]] = frozenset
    """Returns the texts and numbers in the task's input."""
    has_come_to: Callable[[str, str], bool] = lambda scope, original_id: False
    """Says whether a scope's present attempt has come to the undo of an effect."""


@dataclass(frozen=True)
class ToolCall:
    """One of the tool calls of a model's message, which run side by side."""

    path: str
    scope: str | None
    """None where the task at `path` runs no other."""
    checkpoint_id: str
    """That of the step in which they run."""
    has_twin: bool = False
    """Whether the message also calls the same tool with other arguments."""


@dataclass(frozen=True)
class Reach:
    """Which of its run's effects a call of `undo()` covers."""

    branch: str | None = None
    """Only those under this path, of the innermost task around the call that a `Send` made or that fans out."""
    tool_calls: Sequence[ToolCall] = ()
    """The tool calls that it is part of. What was sent beside them is left out."""
    redoes: Callable[[str], bool] | None = None
    """Says whether the work at a path was a failed attempt's at the same branch."""


def stored_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    return dict(as_json(arguments, _ARGUMENTS, limits.ARGUMENT_BYTES))


def facts_in(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments as a policy's conditions see them."""
    return dict(as_facts(arguments, _ARGUMENTS, limits.ARGUMENT_BYTES))


def digest_of(arguments: dict[str, Any]) -> str:
    return content_digest(arguments, _ARGUMENTS, limits.INPUT_BYTES)


def identity(tenant: str, thread: str, action: Action, site: Site, slot: int) -> str:
    """Return what makes two calls the same effect: the key, or else the site, the arguments and which time it is.

    Two undos are the same if their original is.
    """
    if action.undoes is not None:
        return digest(tenant, action.undoes)
    if action.key is not None:
        return digest(tenant, action.name, action.key)
    return digest(tenant, action.name, thread, site.scope, slot, action.arguments_digest)


def call_digest(key: str | None, arguments_digest: str) -> str:
    return digest(key, arguments_digest)[:32]


key_salt = ""
"""Set by a crash test, each of whose reruns must be new to the services."""


def idempotency_key(identity: str, used: int) -> str:
    """Return the key for the service. It changes after a definite failure or an undo, since services cache replies."""
    return digest(identity + key_salt, used)[:32]
