"""Turns records into strict JSON, which has no non-finite numbers."""

import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import msgspec

from clipcheck.core.results import ALWAYS_PRESENT, Result


def to_json_value(value: Any) -> Any:
    """Return the value as plain lists and dicts, with non-finite numbers as the strings "nan", "inf" and "-inf"."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, msgspec.Struct):
        return to_json_value(_written_fields(value))
    if isinstance(value, Mapping):
        return {key: to_json_value(item) for key, item in value.items()}
    return [to_json_value(item) for item in value]


def _written_fields(record: msgspec.Struct) -> dict[str, Any]:
    """Return a record's tag and fields. msgspec's own `omit_defaults` would keep a list where the default is ()."""
    config, fields = record.__struct_config__, msgspec.structs.asdict(record)
    for name, default in _optional_fields(type(record)).items():
        value = fields[name]
        is_default = not value if isinstance(value, list | tuple | dict) else value == default
        if is_default:
            del fields[name]
    return {config.tag_field: config.tag, **fields} if config.tag_field else fields


@functools.cache
def _optional_fields(kind: type[msgspec.Struct]) -> dict[str, Any]:
    """Return the fields that are left out where they tell nothing, with their defaults."""
    if not kind.__struct_config__.omit_defaults:
        return {}
    kept = ALWAYS_PRESENT if kind is Result else ()
    return {field.name: field.default for field in msgspec.structs.fields(kind) if field.name not in kept}


def _as_container(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return _written_fields(value)
    return dict(value) if isinstance(value, Mapping) else list(value)


_ENCODER = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":"), default=_as_container)


def to_json(value: Any) -> str:
    """Return the value as compact JSON. It is ASCII, so a file that is cut off never ends inside a character."""
    try:
        return _ENCODER.encode(value)
    except ValueError:  # it holds a number that is not finite
        return _ENCODER.encode(to_json_value(value))
