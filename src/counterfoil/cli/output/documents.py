"""What `--json` prints. Scripts rely on these fields, so they are listed here and not read off the records."""

import json
from dataclasses import is_dataclass
from typing import Any

from counterfoil.core.approval import Approval, ApprovalDecision
from counterfoil.core.approval_outcome import ApprovalOutcome
from counterfoil.core.effect import Effect
from counterfoil.core.errors import Problem, RunProblem
from counterfoil.core.run import Checkpoint, Event, Parent, Question, Run, Usage, Wait
from counterfoil.core.undo import UndoPlan, UndoStep

_FIELDS: dict[type, str] = {
    Run: "id thread graph tenant status requester request_id error approvals questions effects usage models "
    "policy_hash trace_id created_at updated_at waits undoes request parent attempts undo_on limited",
    Approval: "id status effect arguments role roles approvers approved_by self_approval requester why "
    "doubtful already_sent same_as rest_of_node replaces effect_id run_id thread node policy_hash created_at "
    "expires_at decided_by decided_at reason summary editable asked outcome decisions",
    ApprovalDecision: "by via kind reason at",
    ApprovalOutcome: "status reason result replaced_by settled_by",
    Effect: "id status name arguments result error key idempotency_key attempts amount approved_by run_id thread node "
    "policy_hash created_at updated_at summary asked reference undoes undone_by approved_via",
    Question: "id value response_schema run_id thread node created_at status answer answered_by refusal",
    Wait: "id kind name node until created_at run_id thread",
    UndoPlan: "id run_id thread steps without_undo ends obstacle",
    UndoStep: "effect undo arguments needs_operator",
    Event: "seq kind data run_id at",
    Checkpoint: "id parent_id step next values created_at",
    Problem: "code message traceback",
    RunProblem: "code message traceback node task",
    Parent: "run_id kind checkpoint",
    Usage: "model_calls tool_calls input_tokens output_tokens steps cost active_time",
}


def plain(value: Any) -> Any:
    """Return a value as JSON data. Whatever has no JSON form becomes its `repr`."""
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="strings", fallback=repr)


def document(record: Any) -> Any:
    if isinstance(record, list):
        return [document(item) for item in record]
    if is_dataclass(record) and type(record) in _FIELDS:
        return {name: document(getattr(record, name)) for name in _FIELDS[type(record)].split()}
    return plain(record)


def with_output(run: Run) -> dict[str, Any]:
    return {**document(run), "output": plain(run.output)}


def emit(data: Any) -> None:
    print(json.dumps(data, indent=2))  # ASCII only, so it is as safe in a terminal as in a pipe.
