"""Reads a function's annotations, and determines which types are plain JSON and which need decoding."""

from __future__ import annotations

import collections.abc
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

_NUMBER = "-0123456789"
# The characters that a value of each type can start with in JSON. A `bool` is also accepted as a number.
_START_CHARS: dict[object, str] = {
    type(None): "n",
    bool: "tf",
    int: _NUMBER + "tf",
    float: _NUMBER + "tf",
    str: '"',
    dict: "{",
    collections.abc.Mapping: "{",
    collections.abc.MutableMapping: "{",
    list: "[",
    collections.abc.Sequence: '["',
    collections.abc.MutableSequence: "[",
    collections.abc.Iterable: '[{"',
}
ANY_START_CHARS = 'ntf"[{' + _NUMBER


def caller_locals() -> dict[str, Any]:
    """The locals of the function that is defining a step or task, which its annotations may refer to."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("tidegate."):
        frame = frame.f_back
    return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)


def resolve(annotation: object, function: Callable[..., Any], names: Mapping[str, Any]) -> Any:
    """Resolves one annotation alone, since the function's others may name types imported under `TYPE_CHECKING`."""
    if annotation is inspect.Parameter.empty:
        return Any
    module = sys.modules.get(getattr(function, "__module__", ""))
    scope = getattr(inspect.unwrap(function), "__globals__", vars(module) if module else {})
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    hint = typing.get_type_hints(holder, scope, dict(names), include_extras=True)["value"]
    # A wrapper around an async function is annotated as returning an awaitable. Use the awaited type.
    is_awaitable = get_origin(hint) in (collections.abc.Awaitable, collections.abc.Coroutine)
    return get_args(hint)[-1] if is_awaitable else hint


def _field_types(typed_dict: type) -> list[object]:
    try:
        return list(typing.get_type_hints(typed_dict).values())
    except NameError:
        return []


def json_start_chars(hint: Any, seen: set[int] | None = None) -> str | None:
    """If `hint` is a plain JSON type, returns the characters that its JSON can start with. Otherwise `None`."""
    seen = set() if seen is None else seen
    origin, arguments = get_origin(hint) or hint, get_args(hint)

    def are_plain(hints: collections.abc.Iterable[object]) -> bool:
        return all(json_start_chars(inner, seen) for inner in hints)

    if hint in (Any, object) or isinstance(hint, typing.TypeVar | typing.ForwardRef | str) or id(hint) in seen:
        return ANY_START_CHARS
    if origin is Annotated or getattr(origin, "_name", None) in ("Required", "NotRequired", "ReadOnly"):
        return json_start_chars(arguments[0], seen)
    if origin in (typing.Union, types.UnionType, Literal):
        starts = [json_start_chars(type(inner) if origin is Literal else inner, seen) for inner in arguments]
        return "".join(filter(None, starts)) if all(starts) else None
    # A NewType or a `type` statement.
    if not isinstance(origin, type) and (
        aliased := getattr(origin, "__supertype__", getattr(origin, "__value__", None))
    ):
        return json_start_chars(aliased, seen | {id(hint)})
    if isinstance(origin, type) and issubclass(origin, dict) and hasattr(origin, "__total__"):
        seen.add(id(hint))
        return "{" if are_plain(_field_types(origin)) else None
    start = _START_CHARS.get(origin)
    has_text_keys = start != "{" or not arguments or json_start_chars(arguments[0], seen) in ('"', ANY_START_CHARS)
    return start if has_text_keys and are_plain(arguments) else None
