"""What a caller is told in place of a result.

A client takes `declined` to mean that nothing was done under its key. So a call that ends without a result, while its
effect holds its key, is reported as `unknown`.
"""

import logging
from dataclasses import dataclass
from typing import Any

from fastmcp.exceptions import ToolError
from fastmcp.tools import ToolResult

from counterfoil.core.effect import Declined
from counterfoil.mcp import wire


@dataclass(frozen=True)
class Outcome:
    status: wire.Status
    code: str
    message: str
    approval_id: str | None = None
    effect_id: str | None = None

    def as_result(self) -> ToolResult:
        """Return an error result. It has no structured content, which some clients check against the output schema."""
        ids = {"approval_id": self.approval_id, "effect_id": self.effect_id}
        told: dict[str, Any] = {"status": self.status, "code": self.code, **{k: id for k, id in ids.items() if id}}
        return ToolResult(self.message, meta={wire.OUTCOME: told}, is_error=True)

    def as_error(self) -> "Unanswered":
        return Refused(self) if self.status == "declined" else Unanswered(self)


class Unanswered(ToolError):
    """The call has no result. Unless it is also a `Declined`, that is not final, and catching it changes nothing."""

    def __init__(self, outcome: Outcome) -> None:
        Exception.__init__(self, outcome.message)  # The constructors of a refusal's bases each want something else.
        self.outcome, self.message, self.code = outcome, outcome.message, outcome.code
        self.log_level = logging.DEBUG  # FastMCP would log it as an error of the tool.


class Refused(Unanswered, Declined):
    pass


def pending(approval_id: str, why: str) -> Outcome:
    message = (
        f"Pending: this action needs a person's approval, and has not been done. {why} Once approval {approval_id} "
        "has been given, make the same call again with the same arguments."
    )
    return Outcome("pending", "approval_required", message, approval_id=approval_id)


def doubtful(approval_id: str, why: str) -> Outcome:
    message = (
        f"Pending: this action may already have been done, so it was not sent. {why} Do not try it another way. Once "
        f"a person has answered approval {approval_id}, make the same call again with the same arguments."
    )
    return Outcome("pending", "doubtful_call", message, approval_id=approval_id)


def unknown(code: str, why: str, effect_id: str | None = None) -> Outcome:
    message = (
        f"Unknown: this action may have been done. {why} Do not try it another way. "
        "The same call, with the same arguments, gets the outcome once there is one."
    )
    return Outcome("unknown", code, message, effect_id=effect_id)


def accepted(effect_id: str) -> Outcome:
    """Return the outcome of a call that is under way. `pending` would tell a client that nothing was done."""
    message = (
        "Accepted: this action is under way, and will finish later. Do not try it another way. "
        "The same call, with the same arguments, gets the outcome once there is one."
    )
    return Outcome("unknown", "accepted", message, effect_id=effect_id)


def declined(code: str, message: str, effect_id: str | None = None) -> Outcome:
    return Outcome("declined", code, message, effect_id=effect_id)
