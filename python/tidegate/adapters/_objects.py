"""Stores objects that have no annotation, such as a tool's result or exception, as JSON that names their classes.

Unlike `pickle`, decoding imports nothing and calls no constructor that the stored data names.
"""

from __future__ import annotations

import base64
import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import math
import pathlib
import sys
import types
import uuid
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticCustomError

from .._errors import InvalidInputError
from .._tasks.mistakes import is_user_code
from . import _http

_TAG = "$type"
_HTTP = "http"
RECORD_CLASSES: set[type] = {types.SimpleNamespace}
"""Library classes, other than dataclasses and models, whose attributes are all of their state."""

_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, repr, float),
    "bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (datetime.timedelta, datetime.timedelta.total_seconds, lambda value: datetime.timedelta(0, value)),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "path": (pathlib.PurePath, str, pathlib.Path),
}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": collections.deque}


def is_record(kind: type) -> bool:
    """Whether instances are stored attribute by attribute. Other library objects may be clients, which hold keys."""
    if dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel) or kind in RECORD_CLASSES:
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_user_code(file) if file else kind.__module__ == "__main__"


def attributes(value: object) -> dict[str, Any]:
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    named = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    return named | dict(getattr(value, "__dict__", {}))


def _name_of(kind: type) -> str:
    members, name = getattr(sys.modules.get(kind.__module__), "__dict__", {}), kind.__qualname__
    if members.get(name, kind) is not kind:  # A class may take another's name, as Pydantic AI's HTTP errors do.
        name = next((key for key, member in members.items() if member is kind), name)
    return f"{kind.__module__}:{name}"


def _find_class(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type):
        return found
    # A class that a function defines, or a generic model, is not an attribute of its module.
    kinds = [object]
    seen: set[int] = set()
    while kinds:
        kind = kinds.pop()
        if _name_of(kind) == name:
            return kind
        unseen = [child for child in type.__subclasses__(kind) if id(child) not in seen]
        seen.update(map(id, unseen))
        kinds += unseen
    raise InvalidInputError(f"a recorded value has the class {name}, which this program has not defined")


def _encode_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: encode(value) for name, value in values.items()}


def _encode_model(model: BaseModel) -> dict[str, Any]:
    fields, given = type(model).model_fields, model.model_fields_set
    values = {name: value for name, value in vars(model).items() if name in fields}
    values = {name: value for name, value in values.items() if name in given or value is not fields[name].default}
    more = {"$extra": model.__pydantic_extra__, "$private": model.__pydantic_private__}
    return _encode_values(values | {key: value for key, value in more.items() if value}) | (
        {"$unset": unset} if (unset := sorted(values.keys() - given)) else {}
    )


def _decode_model(kind: type[BaseModel], values: dict[str, Any]) -> BaseModel:
    extra, private, unset = (values.pop(key, None) for key in ("$extra", "$private", "$unset"))
    fields = {
        name: values[name] if name in values else field.get_default(call_default_factory=True, validated_data=values)
        for name, field in kind.model_fields.items()
    }
    model = kind.__new__(kind)
    model.__setstate__(
        {
            "__dict__": fields,
            "__pydantic_fields_set__": {*values, *(extra or ())} - set(unset or ()),
            "__pydantic_extra__": extra or ({} if kind.model_config.get("extra") == "allow" else None),
            "__pydantic_private__": private,
        }
    )
    return model


def _encode_or_repr(value: object) -> Any:
    try:
        return encode(value)
    except (InvalidInputError, RecursionError):
        return f"<{type(value).__name__}>"


def _encode_error_attribute(name: str, value: object) -> Any:
    """Leaves out what may have a key: some of an HTTP exchange, and the agents in the Agents SDK's `run_data`."""
    if exchange := _http.to_json(value):
        return {_TAG: _HTTP} | exchange
    if name == "headers" and isinstance(value, dict):
        return encode(_http.safe_headers(value))
    return None if name == "run_data" else encode(value)


def is_response(stored: object) -> bool:
    return isinstance(stored, dict) and stored.get(_TAG) == _HTTP and "status" in stored


def _encode_error(error: BaseException) -> dict[str, Any]:
    if isinstance(error, ValidationError):
        details = [(it["type"], it["msg"], it["loc"], _encode_or_repr(it["input"])) for it in error.errors()]
        return {"$title": error.title, "$details": encode(details)}
    values: dict[str, Any] = {"$args": list(map(_encode_or_repr, error.args)), "$text": str(error)}
    for name, value in attributes(error).items():
        with contextlib.suppress(InvalidInputError, RecursionError):
            values[name] = _encode_error_attribute(name, value)
    return values


def _decode_error(kind: Any, values: dict[str, Any]) -> BaseException:
    if kind is ValidationError:
        details: Any = [
            {"type": PydanticCustomError(code, message), "loc": location, "input": decode(input)}
            for code, message, location, input in values["$details"]
        ]
        return ValidationError.from_exception_data(values["$title"], details)
    arguments, text = values.pop("$args"), values.pop("$text")

    def build(kind: Any) -> BaseException:
        error: BaseException = kind.__new__(kind, *arguments)
        error.args = tuple(arguments)
        return _with_attributes(error, values)  # type: ignore[no-any-return]

    with contextlib.suppress(Exception):
        if str(error := build(kind)) == text:
            return error
    # The message depends on something that was not stored.
    members = {"__str__": lambda _: text, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return build(type(kind.__name__, (kind,), members))


def _with_attributes(value: Any, values: dict[str, Any]) -> Any:
    for name, item in values.items():
        object.__setattr__(value, name, item)
    return value


def encode(value: Any) -> Any:
    """Returns plain JSON from which `decode` builds an equal value. Raises `InvalidInputError` if there is none."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return {_TAG: _name_of(kind), "value": encode(value.value)}
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return list(map(encode, value))
    if isinstance(value, dict):
        if _TAG not in value and all(type(key) is str for key in value):
            return _encode_values(value)
        return {_TAG: "dict", "value": [[encode(key), encode(item)] for key, item in value.items()]}
    if kind in _COLLECTIONS.values() or isinstance(value, tuple):
        name = kind.__name__ if kind in _COLLECTIONS.values() else _name_of(kind)
        return {_TAG: name, "value": list(map(encode, value))}
    for name, (base, to_json, _) in _SCALARS.items():
        if isinstance(value, base):
            return {_TAG: name, "value": to_json(value)}
    if isinstance(value, BaseException):
        return {_TAG: _name_of(kind)} | _encode_error(value)
    if is_record(kind):
        return {_TAG: _name_of(kind)} | (
            _encode_model(value) if isinstance(value, BaseModel) else _encode_values(attributes(value))
        )
    raise InvalidInputError(f"an object of the class {_name_of(kind)} cannot be stored")


def decode(stored: Any) -> Any:
    if isinstance(stored, list):
        return list(map(decode, stored))
    if not isinstance(stored, dict):
        return stored
    values = {key: decode(item) for key, item in stored.items() if key != _TAG}
    if (name := stored.get(_TAG)) is None:
        return values
    if name == _HTTP:
        return _http.from_json(values)
    if name in _SCALARS:
        return _SCALARS[name][2](values["value"])
    if name in _COLLECTIONS or name == "dict":
        return _COLLECTIONS.get(name, dict)(values["value"])
    kind = _find_class(name)
    if issubclass(kind, enum.Enum):
        return kind(values["value"])
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values["value"])
    if issubclass(kind, BaseException):
        return _decode_error(kind, values)
    if issubclass(kind, BaseModel):
        return _decode_model(kind, values)
    if is_record(kind):
        return _with_attributes(object.__new__(kind), values)
    raise InvalidInputError(f"an object of the class {name} cannot be restored")


def for_people(value: Any) -> Any:
    """Returns a value as plain JSON for the inbox: the same on every replay, though not always complete."""
    if isinstance(value, dict):
        return {str(key): for_people(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(for_people, value))
    if isinstance(value, set | frozenset):
        return sorted(map(for_people, value), key=str)
    if isinstance(value, BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        return for_people(attributes(value))
    stored = _encode_or_repr(value)
    return stored.get("value", f"<{type(value).__name__}>") if isinstance(stored, dict) else stored
