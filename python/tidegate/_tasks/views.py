"""Read-only views of runs and inbox items. Times are seconds since the Unix epoch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

State: TypeAlias = Literal["running", "sleeping", "needs_person", "compensating", "completed", "failed", "cancelled"]
# "parked" means that the task's code has a bug, or no longer matches the run's journal.
Reason: TypeAlias = Literal["question", "failed", "in_doubt", "undo_approval", "undo_failed", "parked", "damaged"]
Choice: TypeAlias = Literal["answer", "approve", "reject", "retry", "skip", "abort"]


@dataclass(frozen=True, slots=True)
class RunInfo:
    """A run in a listing."""

    id: str
    task: str
    state: State
    parent: str | None
    created_at: float
    updated_at: float
    error: str | None
    pruned: bool
    """Whether the run's journal has been deleted."""
    waiting_for_worker: bool = False


@dataclass(frozen=True, slots=True)
class Item:
    """An inbox item that awaits a person's decision. `step` is empty if it concerns the whole run."""

    run: str
    task: str
    step: str
    entry: int
    """The number of the journal entry that opened the item."""
    reason: Reason
    message: str
    value: Any
    """The question or the step's input, unless it is larger than 64 KB."""
    choices: list[Choice]
    opened_at: float
    deadline: float | None
    excerpt: str | None = None
    """The start of the value, if it is larger than 64 KB."""
    schema: dict[str, Any] | None = None
    """The JSON Schema that a question's answer must match."""
    traceback: str | None = None
    diff: str | None = None
    """How the code differs from the journal: `-` marks what was recorded, and `+` what the code does."""
    warning: str | None = None
    """What may happen if `skip` lets a parked run go on with the new code: repeated side effects, or a failure."""


@dataclass(frozen=True, slots=True)
class Transition:
    """A change in a run's state."""

    run: str
    task: str
    state: State
    at: float


@dataclass(frozen=True, slots=True)
class Progress:
    """A value that a step has emitted."""

    number: int
    """Its number in the run, from 1. Pass it to `Run.events` as `after` to resume."""
    step: str
    attempt: int
    """A step that runs again emits its values again, with a higher `attempt`."""
    value: Any


@dataclass(frozen=True, slots=True)
class Schedule:
    """A schedule in a listing."""

    name: str
    task: str
    input: Any
    cron: str
    zone: str
    last_run: str | None
    """The id of the run that it started last."""
    next_at: float | None
