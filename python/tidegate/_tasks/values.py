"""Encodes inputs, results and answers as JSON, and decodes them according to their annotations.

Code always gets the decoded value, so the first execution and a replay see the same value. Pydantic is imported only
for a type that is not plain JSON.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .._errors import InvalidInputError, invalid
from .._json import encode
from .._native import ContextCall, plain_json
from .annotations import ANY_START_CHARS, json_start_chars

if TYPE_CHECKING:
    from pydantic import TypeAdapter

# Skips the checks of `json.loads`, since all stored text is valid JSON with no white space around it.
_scan_json = vars(json.JSONDecoder())["scan_once"]
_SECRET_MASK = '"**********"'
_MAX_ERRORS_SHOWN = 5


class ValueChangedError(InvalidInputError):
    """A value would change when read back from the journal."""


def _describe(error: Exception) -> str:
    """Formats a validation error without the value itself, which may be large or private."""
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return str(error)
    problems = error.errors(include_input=False)[:_MAX_ERRORS_SHOWN]
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ") for problem in problems
    )


def _has_secret(value: object) -> bool:
    if hasattr(value, "get_secret_value"):
        return True
    if isinstance(value, Mapping):
        return any(map(_has_secret, value.values()))
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(_has_secret, value))
    fields = getattr(value, "__dataclass_fields__", None) or getattr(type(value), "model_fields", ())
    return any(_has_secret(getattr(value, name, None)) for name in fields)


def _reject_secrets(field: str, value: object, text: str) -> str:
    if _SECRET_MASK in text and _has_secret(value):
        raise invalid(field, "has a secret, and the journal is not encrypted; pass its name, and read it in the step")
    return text


def _with_sorted_sets(original: Any, dumped: Any) -> Any:
    """Sorts sets, whose order differs between processes and would look like a changed input on replay."""
    if isinstance(original, set | frozenset) and isinstance(dumped, list):
        return sorted(dumped, key=json.dumps)
    if isinstance(original, dict) and isinstance(dumped, dict) and len(original) == len(dumped):
        return dict(zip(dumped, map(_with_sorted_sets, original.values(), dumped.values()), strict=True))
    if isinstance(original, list | tuple) and isinstance(dumped, list) and len(original) == len(dumped):
        return list(map(_with_sorted_sets, original, dumped))
    return dumped


def _is_same(given: Any, decoded: Any) -> bool:
    """Like `==`, but a tuple may have become a list, and a dataclass need not have `__eq__`."""
    if isinstance(given, list | tuple) and isinstance(decoded, list | tuple):
        return len(given) == len(decoded) and all(map(_is_same, given, decoded))
    if isinstance(given, dict) and isinstance(decoded, dict):
        return given.keys() == decoded.keys() and all(_is_same(item, decoded[key]) for key, item in given.items())
    if given == decoded:
        return True
    fields = getattr(given, "__dataclass_fields__", None) or getattr(type(given), "model_fields", None)
    if not fields or type(given) is not type(decoded):
        return False
    names = (*fields, "__pydantic_private__", "__pydantic_extra__")
    return all(_is_same(getattr(given, name, None), getattr(decoded, name, None)) for name in names)


def _forbid_unknown_fields(schema: Any) -> Any:
    """Forbids unknown fields, so that a misspelt optional field does not silently get its default."""
    if isinstance(schema, list):
        return list(map(_forbid_unknown_fields, schema))
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return strict | {name: _forbid_unknown_fields(part) for name, part in schema.items()}


def _dump(adapter: TypeAdapter[Any], value: object, *, exclude_none: bool = False) -> str:
    options: dict[str, Any] = {"round_trip": True, "by_alias": False, "exclude_none": exclude_none, "warnings": False}
    dumped = adapter.dump_python(value, mode="json", **options)
    return encode("value", _with_sorted_sets(adapter.dump_python(value, **options), dumped))


def encode_any(field: str, value: object) -> str:
    """Encodes a value that has no annotation to decode it by: a question, or an answer sent by a program."""
    try:
        text = encode(field, value)
    except InvalidInputError as error:
        from pydantic import TypeAdapter

        try:
            text = _dump(TypeAdapter(Any, config={"ser_json_inf_nan": "constants"}), value)
        except ValueError:
            raise error from None
    return _reject_secrets(field, value, text)


class Codec:
    """Encodes and decodes one type. `hint` returns the type, and is called lazily to allow forward references."""

    def __init__(self, hint: Callable[[], Any]) -> None:
        self._get_hint = hint
        self._error_advice = "annotate it with its type to have it stored"

    @cached_property
    def _hint(self) -> Any:
        try:
            return self._get_hint()
        except (NameError, AttributeError, TypeError, SyntaxError) as error:
            self._error_advice = f"its annotation cannot be read: {error}"
            return Any

    @cached_property
    def _start_chars(self) -> str | None:
        return json_start_chars(self._hint)

    @cached_property
    def _type_adapter(self) -> TypeAdapter[Any]:
        from pydantic import TypeAdapter

        return TypeAdapter(self._hint)

    @cached_property
    def _adapter(self) -> TypeAdapter[Any] | None:
        """`_type_adapter`, or `None` if the type is plain JSON or one that Pydantic cannot handle."""
        if self._start_chars:
            return None
        from pydantic import PydanticUserError

        try:
            return self._type_adapter
        except PydanticUserError as error:
            self._error_advice = f"its annotation cannot be used: {error.message}"
            return None

    @property
    def uses_pydantic(self) -> bool:
        return self._adapter is not None

    def _type_name(self) -> str:
        return self._hint.__name__ if isinstance(self._hint, type) else str(self._hint)

    def _type_mismatch_error(self, field: str, error: Exception) -> InvalidInputError:
        return invalid(field, f"does not fit {self._type_name()}: {_describe(error)}")

    def encode(self, field: str, value: object) -> str:
        if (adapter := self._adapter) is None:
            try:
                return plain_json(value) or _reject_secrets(field, value, encode(field, value))
            except InvalidInputError as error:
                if str(error).endswith("as JSON"):
                    raise InvalidInputError(f"{error}; {self._error_advice}", field=error.field) from None
                raise
        try:
            value = adapter.validate_python(value, by_name=True)
            text = _dump(adapter, value)
        except ValueError as error:
            raise self._type_mismatch_error(field, error) from None
        _reject_secrets(field, value, text)
        # Omit nulls, so that adding an optional field to a model does not change its recorded inputs.
        if ":null" in text and self._round_trips(without_nulls := _dump(adapter, value, exclude_none=True), value):
            return without_nulls
        if self._round_trips(text, value):
            return text
        raise ValueChangedError(
            f"`{field}`: would not be the same once it is read back as {self._type_name()}. Look for a validator that"
            " changes a valid value, a subclass, a union of like types, or a field that is excluded, private or Any",
            field=field,
        )

    def encode_input(self, value: object) -> str:
        """Encodes and checks the input of a step or a task."""
        if (start_chars := self._start_chars) and (text := plain_json(value)) and text[0] in start_chars:
            return text
        if isinstance(value, ContextCall):
            raise invalid("input", f"is {value.site[0]}({value.site[1]!r}) without `await`")
        return self.check("input", self.encode("input", value))

    def _round_trips(self, text: str, value: object) -> bool:
        try:
            return _is_same(value, self.decode("value", text))
        except InvalidInputError:
            return False

    def check(self, field: str, text: str) -> str:
        """Validates an encoded input before it is used. For plain JSON, only the outermost type is checked."""
        if self._adapter:
            self.decode(field, text)
        elif self._hint is not type(None) and text[0] not in (self._start_chars or ANY_START_CHARS):
            raise invalid(field, f"does not fit {self._type_name()}")
        return text

    def decode(self, field: str, text: str) -> Any:
        if self._adapter is None:
            return _scan_json(text, 0)[0]
        try:
            return self._adapter.validate_json(text, by_name=True)
        except ValueError as error:
            raise self._type_mismatch_error(field, error) from None

    @cached_property
    def schema(self) -> str:
        """The JSON Schema of this codec's type."""
        if self._hint is bool:
            return '{"type":"boolean"}'
        from pydantic import PydanticUserError

        try:
            return json.dumps(_forbid_unknown_fields(self._type_adapter.json_schema(by_alias=False)))
        except PydanticUserError as error:
            raise invalid("answer", f"must be a type that Pydantic can check: {error.message}") from None


PLAIN = Codec(lambda: Any)
