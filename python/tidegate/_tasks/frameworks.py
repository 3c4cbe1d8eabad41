"""Stops a task's code from calling an agent framework without its adapter, since a replay would repeat the calls."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from .._errors import InvalidInputError
from .definitions import EXECUTION

IS_ADAPTED: ContextVar[bool] = ContextVar("tidegate.is_adapted", default=False)
"""Whether the running code was called through an adapter."""


class _Framework(NamedTuple):
    module: str
    owner: str
    entry_points: tuple[str, ...]
    adapter: str
    call: str

    def error(self) -> InvalidInputError:
        return InvalidInputError(
            "an agent that is called directly would repeat its model calls and tools on replay; write"
            f" `from tidegate.adapters.{self.adapter} import durable` and `await {self.call}`"
        )


_FRAMEWORKS = (
    _Framework("pydantic_ai.agent", "Agent", ("_prepare_run",), "pydantic_ai", "durable(agent).run(...)"),
    _Framework(
        "agents.run",
        "AgentRunner",
        ("run", "run_sync", "run_streamed"),
        "openai_agents",
        "durable(Runner).run(agent, ...)",
    ),
    _Framework("langgraph.pregel.main", "Pregel", ("stream", "astream"), "langgraph", "durable(graph).ainvoke(...)"),
)
_unguarded = list(_FRAMEWORKS)


def _has_capability(agent: object) -> bool:
    """Whether this is a Pydantic AI agent that was built with the adapter's capability."""
    adapter = sys.modules.get("tidegate.adapters.pydantic_ai")
    return bool(adapter and hasattr(agent, "root_capability") and adapter.TidegateDurability.from_agent(agent))


def _guarded(framework: _Framework, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guard(self: object, *arguments: object, **keywords: object) -> Any:
        if EXECUTION.get() and not IS_ADAPTED.get() and not _has_capability(self):
            raise framework.error()
        return method(self, *arguments, **keywords)

    return guard


def guard_frameworks() -> None:
    """Guards the frameworks that the program has imported so far. It imports none itself."""
    for framework in _unguarded[:]:
        if owner := getattr(sys.modules.get(framework.module), framework.owner, None):
            _unguarded.remove(framework)
            for name in filter(functools.partial(hasattr, owner), framework.entry_points):
                setattr(owner, name, _guarded(framework, getattr(owner, name)))


def reject_framework_on_stack() -> None:
    """Gives the same advice where the guards do not reach, as for a framework that was only just imported."""
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(None)}
    for framework in _FRAMEWORKS:
        if framework.module.partition(".")[0] in packages and not IS_ADAPTED.get():
            raise framework.error()
