"""The SDK run, which is what the LangGraph SDK calls a run: from a start or a decision to the next stop."""

import uuid
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NotRequired, TypedDict


class SdkRunStatus(StrEnum):
    HELD = "held"  # Accepted, but its time has not come or its thread is taken. Only a resume has a run yet.
    OPEN = "open"
    SUCCESS = "success"  # Also where the run stopped to wait.
    ERROR = "error"
    INTERRUPTED = "interrupted"  # Cancelled.


UNFINISHED = (SdkRunStatus.HELD, SdkRunStatus.OPEN)


class SdkRunOptions(TypedDict):
    """The options of an SDK run. When no request opened it, they are those of the previous SDK run."""

    assistant_id: str
    metadata: dict[str, Any]
    multitask_strategy: str
    stream_mode: list[str]
    subgraphs: bool
    webhook: str | None
    request_digest: NotRequired[str]
    """Set where a repeat of the request can be recognised."""
    chosen_id: NotRequired[str]
    """The id of the SDK run that the request made, where that follows from its `Idempotency-Key`."""


@dataclass(frozen=True)
class NewSdkRun:
    by: str
    options: SdkRunOptions
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
