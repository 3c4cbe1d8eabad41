"""Shortens what a LangGraph node returns. Many return the whole conversation, which must not be stored every time."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Callable
from typing import Any

from langgraph.types import Command


@dataclasses.dataclass
class Kept:
    """Stands for a value that the node was given, or for that list's first `count` items followed by `new`."""

    count: int | None = None
    new: list[Any] | None = None


def value_in(state: object, key: object) -> Any:
    return state.get(key) if isinstance(state, dict) else getattr(state, str(key), None)


def _map_values(convert: Callable[[Any, Any], Any], update: Any, state: object) -> Any:
    """Converts the update, or else each of its values, given what the state has in its place."""
    if isinstance(update, Command):
        return dataclasses.replace(update, update=_map_values(convert, update.update, state))
    if isinstance(update, dict) and update is not state:
        return {key: convert(value, value_in(state, key)) for key, value in update.items()}
    return convert(update, state)


def _shorten(value: Any, old: Any) -> Any:
    if value is old:
        return value if isinstance(value, int | float | None) else Kept()
    if isinstance(value, list) and isinstance(old, list):
        count = sum(itertools.takewhile(bool, map(operator.is_, value, old)))
        return Kept(count, value[count:]) if count else value
    return value


def _restore(value: Any, old: Any) -> Any:
    if not isinstance(value, Kept):
        return value
    return old if value.new is None else old[: value.count] + value.new


def shorten(update: Any, state: object) -> Any:
    return _map_values(_shorten, update, state)


def restore(update: Any, state: object) -> Any:
    return _map_values(_restore, update, state)
