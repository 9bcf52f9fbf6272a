"""Checked conversion of plain values into frozen dataclasses. Every error is one line that names the key."""

import dataclasses
import difflib
import math
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}


class Range(NamedTuple):
    wording: str
    holds: Callable[[float], bool]


Size = Annotated[int, Range("of at least 1", lambda value: value >= 1)]
Count = Annotated[int, Range("of at least 0", lambda value: value >= 0)]
Seed = Annotated[int, Range("from 0 to 2**31 - 1", lambda value: 0 <= value < 2**31)]
Positive = Annotated[float, Range("above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Range("of at least 0", lambda value: value >= 0)]
Fraction = Annotated[float, Range("from 0 to 1", lambda value: 0 <= value <= 1)]
ProperFraction = Annotated[float, Range("from 0 to under 1", lambda value: 0 <= value < 1)]


def parse(section: type[T], values: Any, prefix: str = "") -> T:
    """Build the dataclass `section` from nested plain values. Keys that are absent take their defaults."""
    if not isinstance(values, Mapping):
        raise ValueError(f"{prefix.rstrip('.') or 'a config'} must be a group of keys, not {values!r}")
    hints = _hints(section)
    for name in values:
        if name not in hints:
            raise ValueError(unknown_key(f"{prefix}{name}", [prefix + known for known in hints]))
    for name in hints.keys() - values.keys() - defaults(section).keys():
        raise ValueError(f"{prefix}{name} is missing")
    return section(**{name: _parse_value(hints[name], values[name], prefix + name) for name in values})


def defaults(section: type) -> dict[str, Any]:
    """The nested default values of the dataclass `section`."""
    found = {}
    for field, hint in zip(dataclasses.fields(section), _hints(section).values(), strict=True):
        if dataclasses.is_dataclass(hint):
            found[field.name] = defaults(typing.cast(type, hint))
        elif field.default_factory is not dataclasses.MISSING:
            found[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            found[field.name] = field.default
    return found


def key_types(section: type, prefix: str = "") -> dict[str, Any]:
    """The type of every dotted key under the dataclass `section`."""
    found: dict[str, Any] = {}
    for name, hint in _hints(section).items():
        nested = dataclasses.is_dataclass(hint)
        found |= key_types(hint, f"{prefix}{name}.") if nested else {prefix + name: hint}
    return found


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def unknown_key(key: str, known: Iterable[str]) -> str:
    known = list(known)
    nearest = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known)
    return f"unknown key {key}" + (f"; did you mean {nearest[0]}?" if nearest else "")


def _hints(section: type) -> dict[str, Any]:
    return typing.get_type_hints(section, include_extras=True)


def _parse_value(hint: Any, value: Any, key: str) -> Any:
    if dataclasses.is_dataclass(hint):
        return parse(typing.cast(type, hint), value, f"{key}.")
    if typing.get_origin(hint) is tuple:
        parts = typing.get_args(hint)
        if not isinstance(value, list | tuple) or len(value) != len(parts):
            raise ValueError(f"{key} must be a list of {len(parts)} values, not {value!r}")
        return tuple(_parse_value(part, item, key) for part, item in zip(parts, value, strict=True))
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = typing.get_args(hint) if is_union else (hint,)
    for option in options:
        if _fits(option, value):
            return float(value) if typing.get_args(option)[:1] == (float,) else value
    raise ValueError(f"{key} must be {' or '.join(map(_describe, options))}, not {value!r}")


def _fits(hint: Any, value: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _fits(arguments[0], value) and arguments[1].holds(value)
    if origin is Literal:
        return value in arguments
    if hint is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is (origin or hint)


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return f"{_KINDS[arguments[0]]} {arguments[1].wording}"
    if origin is Literal:
        return " or ".join(arguments)
    return _KINDS.get(hint, "a group of keys")
