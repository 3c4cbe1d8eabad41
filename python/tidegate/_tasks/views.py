"""Runs and items, as programs are shown them. Times are seconds since the Unix epoch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

State: TypeAlias = Literal["running", "sleeping", "needs_person", "compensating", "completed", "failed", "cancelled"]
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
    waiting_for_worker: bool = False


@dataclass(frozen=True, slots=True)
class Item:
    """An open matter in the inbox. `step` is empty if it is about the whole run."""

    run: str
    task: str
    step: str
    entry: int
    reason: Reason
    message: str
    value: Any
    """The question, or the step's input, unless it has over 64 KB."""
    choices: list[Choice]
    opened_at: float
    deadline: float | None
    excerpt: str | None = None
    """The start of a value that has over 64 KB."""
    schema: dict[str, Any] | None = None
    """The JSON Schema that a question's answer has to fit."""
    traceback: str | None = None
    diff: str | None = None
    """What the journal has, after `-`, and what the code has now, after `+`."""
    warning: str | None = None
    """Which effects `skip` may repeat."""


@dataclass(frozen=True, slots=True)
class Transition:
    """A run has entered a state."""

    run: str
    task: str
    state: State
    at: float
