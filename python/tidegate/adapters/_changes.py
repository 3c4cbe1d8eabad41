"""Records how a step changes the objects that it shares with the task's code, and repeats that on replay."""

from __future__ import annotations

import enum
import logging
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._errors import InvalidInputError
from ._objects import attributes, decode, encode, is_record

_log = logging.getLogger("tidegate")
_MISSING = object()


class _Snapshot(NamedTuple):
    value: Any
    parts: dict[Any, _Snapshot] | None


def parts_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, set):
        return dict.fromkeys(value)
    is_leaf = isinstance(value, str | int | float | enum.Enum | None) or not is_record(type(value))
    return None if is_leaf else attributes(value)


def _snapshot(value: Any, seen: set[int]) -> _Snapshot:
    parts = None if id(value) in seen else parts_of(value)
    if parts is None:
        return _Snapshot(value, None)
    seen.add(id(value))
    return _Snapshot(value, {key: _snapshot(part, seen) for key, part in parts.items()})


def _is_same_leaf(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(new, str | int | float) and old == new)


def _compare(old: _Snapshot, new: _Snapshot, path: list[Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yields each change within an object, with the container that it happened in."""
    before, after = old.parts, new.parts
    if before is None or after is None:
        return
    if isinstance(new.value, list) and len(after) < len(before):
        yield new.value, {"path": path, "items": list(new.value)}
        return
    for key in before.keys() - after.keys():
        yield new.value, {"path": path, "remove": key}
    for key, part in after.items():
        if key not in before:
            yield new.value, {"path": path, "add": key, "value": part.value}
            continue
        was = before[key].value
        # `items = [*items, item]` is recorded as an addition, so that the journal does not grow quadratically.
        if was is part.value or (type(was) is type(part.value) is list and part.value[: len(was)] == was):
            yield from _compare(before[key], part, [*path, key])
        elif not _is_same_leaf(was, part.value):
            number = {"was": was} if isinstance(was, int | float) else {}
            yield new.value, {"path": path, "set": key, "value": part.value} | number


class _Applied:
    """Which recorded changes each container already has. A container can outlive the execution that changed it."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[object, set[str]]] = {}
        self._sweep_at = 64

    def to(self, container: object) -> set[str]:
        if len(self._by_id) >= self._sweep_at:
            # Lists and dicts have no weak references. Two references are this table's and the argument.
            self._by_id = {key: entry for key, entry in self._by_id.items() if sys.getrefcount(entry[0]) > 2}
            self._sweep_at = 2 * len(self._by_id) + 64
        return self._by_id.setdefault(id(container), (container, set()))[1]


_applied = _Applied()


@dataclass
class _Baseline:
    snapshot: _Snapshot
    watchers: int = 0


class Watcher:
    """Watches objects while a step runs. Concurrent steps share a baseline, so that a change is recorded once."""

    _baselines: dict[tuple[int, int], _Baseline] = {}

    def __init__(self, owner: object, shared: tuple[object, ...]) -> None:
        self._keys = [(id(owner), id(value)) for value in shared]
        for key, value in zip(self._keys, shared, strict=True):
            if key not in self._baselines:
                self._baselines[key] = _Baseline(_snapshot(value, set()))
            self._baselines[key].watchers += 1

    def changes(self) -> dict[str, Any]:
        """Returns what to add to the step's outcome."""
        id, changes = uuid.uuid4().hex, []
        for index, key in enumerate(self._keys):
            baseline = self._baselines[key]
            old, baseline.snapshot = baseline.snapshot, _snapshot(baseline.snapshot.value, set())
            for container, change in _compare(old, baseline.snapshot, [index]):
                _applied.to(container).add(id)
                try:
                    changes.append(encode(change))
                except (InvalidInputError, RecursionError) as error:
                    changes.append({"path": encode(change["path"]), "lost": str(error)})
        return {"changes": {"id": id, "list": changes}} if changes else {}

    def close(self) -> None:
        for key in self._keys:
            self._baselines[key].watchers -= 1
            if not self._baselines[key].watchers:
                del self._baselines[key]


def is_new_to(observer: object, id: str) -> bool:
    """Whether this is the first time that `observer` is told of `id`."""
    seen = _applied.to(observer)
    is_new = id not in seen
    seen.add(id)
    return is_new


def _get(container: Any, key: Any) -> Any:
    try:
        return container[key] if isinstance(container, dict | list | tuple) else getattr(container, key)
    except (LookupError, AttributeError, TypeError):
        return _MISSING


def _apply(container: Any, change: dict[str, Any], is_distributed: bool) -> str | None:
    """Makes one change. Returns what is wrong, if the container may not end up as the step left it."""
    if container is _MISSING or "lost" in change:
        return change.get("lost", "the object no longer has that part")  # type: ignore[no-any-return]
    key: Any = change.get("set", change.get("add", change.get("remove")))
    value, current = change.get("value"), _get(container, key)
    if "items" in change:
        container[:] = change["items"]
    elif isinstance(container, set):
        (container.discard if "remove" in change else container.add)(key)
    elif "remove" in change:
        (container if isinstance(container, dict) else vars(container)).pop(key, None)
    elif isinstance(container, list) and "add" in change:
        # In one process, an item that is already there came from the task's code, which ran beside the step.
        if is_distributed or current != value:
            container.append(value)
    elif isinstance(container, dict | list):
        container[key] = value
    else:
        object.__setattr__(container, key, value)
    if is_distributed and change.get("was", current) != current:
        return f"a step on another worker changed {key!r} at the same time, and the later value is kept"
    return None


def apply(changes: dict[str, Any], shared: tuple[object, ...], name: str, *, is_distributed: bool) -> None:
    """Makes a step's recorded changes, unless the objects already have them."""
    changed = []
    for change in map(decode, changes["list"]):
        container: Any = shared
        for key in change["path"]:
            container = _get(container, key)
        if changes["id"] not in _applied.to(container):
            changed.append(container)
            if problem := _apply(container, change, is_distributed):
                _log.warning("a change that the step %r made to a shared object is not restored: %s", name, problem)
    for container in changed:
        _applied.to(container).add(changes["id"])
