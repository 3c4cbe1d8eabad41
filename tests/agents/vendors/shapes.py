"""Checks JSON against the request types of the vendors' SDKs, which are generated from their API definitions."""

import enum
import functools
import json
import types
import typing
from collections.abc import Iterable, Mapping

import jsonschema
import pydantic
from typing_extensions import Required, get_type_hints, is_typeddict


class Mismatch(typing.NamedTuple):
    kind: str  # unknown, missing or invalid
    path: tuple


@functools.cache
def fields(shape):
    """The type of each field, and the names of those that are required."""
    if not is_typeddict(shape):
        named = shape.model_fields.items()
        return {key: field.annotation for name, field in named for key in (name, field.alias)}, set()
    marked = get_type_hints(shape, include_extras=True)
    return get_type_hints(shape), {name for name, hint in marked.items() if typing.get_origin(hint) is Required}


def mismatches(value, shape, optional=frozenset(), path=()):
    """Lists where `value` departs from `shape`. Fields named in `optional` may be absent, and null counts as absent."""
    origin, arguments = typing.get_origin(shape) or shape, typing.get_args(shape)
    invalid = [Mismatch("invalid", path)]
    if origin in (typing.Any, object):
        return []
    if origin in (typing.Union, types.UnionType):
        # The variant that was meant has the right tag, and fits furthest.
        def distance(found):
            tags = [(*path, "type"), (*path, "role"), path]
            return any(each.kind != "unknown" and each.path in tags for each in found), found == invalid, len(found)

        return min((mismatches(value, variant, optional, path) for variant in arguments), key=distance)
    if origin is typing.Literal:
        return [] if value in arguments else invalid
    if is_typeddict(origin) or issubclass(origin, pydantic.BaseModel):
        if not isinstance(value, dict):
            return invalid
        hints, required = fields(origin)
        if "type" in hints and "type" in value and (wrong := mismatches(value["type"], hints["type"], (), path)):
            return [Mismatch(wrong[0].kind, (*path, "type"))] * (len(value) + 1)
        found = [Mismatch("missing", (*path, name)) for name in sorted(required - optional - value.keys())]
        for name, inner in value.items():
            if name not in hints:
                found.append(Mismatch("unknown", (*path, name)))
            elif inner is not None:
                found += mismatches(inner, hints[name], optional, (*path, name))
        return found
    if issubclass(origin, enum.Enum):
        return [] if str(value).upper() in {member.value.upper() for member in origin} else invalid
    if origin in (str, bytes, int, float, bool, types.NoneType):
        return [] if type(value) in {bytes: [str], float: [int, float]}.get(origin, [origin]) else invalid
    if issubclass(origin, Mapping) and isinstance(value, dict):
        entries = value.items()
    elif issubclass(origin, Iterable) and not issubclass(origin, Mapping) and isinstance(value, list):
        entries = enumerate(value)
    else:
        return invalid
    inner_shape = arguments[-1] if arguments else object
    return [each for key, inner in entries for each in mismatches(inner, inner_shape, optional, (*path, key))]


def objects(value):
    """Every JSON object in `value`, at any depth."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from objects(inner)


def without(value, *names):
    return {name: inner for name, inner in value.items() if name not in names}


def is_json_schema(schema):
    return _is_json_schema(json.dumps(schema))


@functools.cache
def _is_json_schema(text):
    validator = jsonschema.Draft202012Validator
    return validator(validator.META_SCHEMA).is_valid(json.loads(text))
