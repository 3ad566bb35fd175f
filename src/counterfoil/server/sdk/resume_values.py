"""Reading a `resume` in the shapes that front ends send.

LangChain's approval middleware takes `{"decisions": [...]}`, Agent Inbox sends a list, and `@ag-ui/langgraph` wraps
several answers, or a cancelled one, in keys of its own.
"""

from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from counterfoil.core import edit, limits
from counterfoil.core.approval import Answer
from counterfoil.core.errors import InvalidInput
from counterfoil.core.ids import is_whole
from counterfoil.graph.streaming import sdk_json
from counterfoil.store.effects import edits
from counterfoil.store.runs.queries import ApprovalDetails

APPROVE = '{"decisions": [{"type": "approve"}]}'

_AG_UI_MAP, _AG_UI_CANCELLED = "__agui_resume_map__", "__agui_cancelled__"
_INBOX_TYPES = ("accept", "response", "ignore", "edit")


@dataclass(frozen=True)
class Given:
    """A decision as a client gave it."""

    answer: Answer
    reason: str | None = None
    echo: dict[str, Any] | None = None
    """The action that the client says it showed, as `action` and `args`."""
    edited: dict[str, Any] | None = None
    """The action as the person changed it, in the same form."""

    @property
    def action(self) -> dict[str, Any] | None:
        return self.edited if self.echo is None else self.echo

    def changes(self, approval: ApprovalDetails) -> dict[str, Any]:
        """Return the arguments that differ from the approval's."""
        shown, given = sdk_json.plain(approval.arguments), (self.action or {}).get("args", {})
        return edit.changes(shown, {name: _from_text(value, shown.get(name)) for name, value in given.items()})

    def fits(self, approval: ApprovalDetails) -> bool:
        """Return whether the client can have been showing this approval."""
        if self.action is None:
            return True
        if self.action.get("action") != approval.name or not isinstance(given := self.action.get("args"), dict):
            return False
        if self.edited is None:
            return given.keys() == approval.arguments.keys() and not self.changes(approval)
        return self.changes(approval).keys() <= {*(approval.editable or ())}


def _from_text(value: Any, shown: Any) -> Any:
    """Read what was typed for a value that is not text. Agent Chat UI and Agent Inbox send their fields as they are."""
    if not isinstance(value, str) or isinstance(shown, str):
        return value
    try:
        parsed = from_json(value, allow_inf_nan=False)
    except ValueError:
        return value
    return parsed if shown is not None or isinstance(parsed, dict | list | None) else value


def by_id(resume: Any) -> dict[str, Any] | None:
    """Return a resume's values by the ids of their interrupts, or None if it is bare."""
    if not isinstance(resume, dict):
        return None
    if _is_cancellation(resume) and isinstance(id := resume.get("interrupt_id"), str):
        resume = {id: resume}
    elif isinstance(entries := resume.get(_AG_UI_MAP), dict):
        resume = {id: _of_ag_ui(id, entry) for id, entry in entries.items()}
    return resume if resume and all(map(is_whole, resume)) else None


def _is_cancellation(value: Any) -> bool:
    return isinstance(value, dict) and value.get(_AG_UI_CANCELLED) is True


def _of_ag_ui(id: str, entry: Any) -> Any:
    match entry:
        case {"status": "cancelled"}:
            return {_AG_UI_CANCELLED: True, "interrupt_id": id}
        case {"status": "resolved"}:  # A client that names its interrupt in one payload does so in several too.
            payload = entry.get("payload")
            return payload[id] if isinstance(payload, dict) and list(payload) == [id] else payload
    raise InvalidInput(f'command.resume: Each entry of {_AG_UI_MAP} needs the status "resolved" or "cancelled".')


def is_decision(value: Any) -> bool:
    """Return whether a value is meant to decide an action, even if it is malformed."""
    if isinstance(value, list):
        return bool(value) and all(isinstance(it, dict) and it.get("type") in _INBOX_TYPES for it in value)
    return isinstance(value, dict) and "decisions" in value


def decisions_in(value: Any) -> list[Given]:
    """Return a value's decisions, or none if any of them is malformed."""
    if _is_cancellation(value):
        return [Given(Answer.REJECT)]
    items = value.get("decisions") if isinstance(value, dict) else value
    if not isinstance(items, list):
        return []
    given = [it for it in map(_given, items) if it]
    return given if len(given) == len(items) else []


def _given(item: Any) -> Given | None:
    match item:
        case {"type": "approve"}:
            return Given(Answer.NEW)
        case {"type": "accept"} if isinstance(echo := item.get("args"), dict | None):
            return Given(Answer.NEW, echo=echo)
        case {"type": "edit", "edited_action": {"name": str(name), "args": dict(args)}} | {
            "type": "edit",
            "args": {"action": str(name), "args": dict(args)},
        }:
            return Given(Answer.NEW, edited={"action": name, "args": args})
        case {"type": "reject" | "response" | "ignore" as kind}:
            reason = item.get("message" if kind == "reject" else "args")
            if reason is None or (isinstance(reason, str) and len(reason) <= limits.REASON_LENGTH):
                return Given(Answer.REJECT, reason)
    return None


def decision_on(approval: ApprovalDetails, value: Any) -> Given:
    """Return the one decision in a value that was sent for this approval."""
    given = decisions_in(value)
    if len(given) != 1 or (given[0].edited is not None and not approval.editable):
        raise malformed(approval)
    if given[0].edited is not None and given[0].edited["action"] == approval.name:
        edits.require_editable(approval, given[0].changes(approval))
    if not given[0].fits(approval):
        message = f"command.resume: Approval {approval.id} is for another action, or other arguments, than it accepts."
        raise InvalidInput(f"{message} Read the thread's interrupts again.", code="bad_decision")
    return given[0]


def malformed(approval: ApprovalDetails) -> InvalidInput:
    how = "It cannot be edited: reject it and say what to change."
    if approval.editable:
        how = 'To change it, send the type "edit" with an "edited_action" that has its "name" and "args".'
    return InvalidInput(
        f'command.resume: Approval {approval.id} takes {APPROVE}, or the type "reject" with a "message" of up to '
        f"{limits.REASON_LENGTH} characters. {how}",
        code="bad_decision",
    )
