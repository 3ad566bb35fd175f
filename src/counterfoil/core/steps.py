"""A run's steps, as a tree: a step has tasks, and a task may call subgraphs and `@task`s."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

TaskStatus = Literal["done", "failed", "waiting", "running", "unfinished"]


@dataclass(frozen=True)
class StepTask:
    """One execution of a node, or one call of a `@task`."""

    id: str | None
    """None for one that has left nothing on record yet."""
    node: str
    status: TaskStatus
    error: str | None
    """What it raised, even if its caller caught that."""
    subgraphs: list["GraphCall"]
    tasks: list["StepTask"]
    """The `@task`s that it called."""


@dataclass(frozen=True)
class Step:
    """The tasks that ran side by side from one checkpoint."""

    checkpoint: str
    next_checkpoint: str | None
    """None unless the step finished."""
    number: int
    """The input's is 0."""
    created_at: datetime
    tasks: list[StepTask]


@dataclass(frozen=True)
class GraphCall:
    """What one call of a graph did in a run."""

    ns: str
    """The namespace of its checkpoints, which is empty for the run's own graph."""
    steps: list[Step]
    is_finished: bool


@dataclass(frozen=True)
class RunSteps(GraphCall):
    is_whole: bool
    """False if earlier steps have been pruned or deleted, or are too many to list."""


@dataclass(frozen=True)
class StepState:
    """The state at a checkpoint, and what one task of its step was given and wrote."""

    values: dict[str, Any]
    unreadable: list[str]
    """The keys that are stored as changes, which only a graph that this server lacks could add up."""
    given: Any
    """What a `Send` gave the task, or else the graph's input if the step is the first."""
    wrote: dict[str, Any] | None
    """By key of the state. What a `@task` or an `@entrypoint` returned is under `return`."""
