"""Turns records into strict JSON, which has no non-finite numbers."""

import json
import math
from collections.abc import Mapping
from typing import Any

import msgspec

from clipcheck.core.results import (
    CallRecord,
    CauseRecord,
    CheckRecord,
    End,
    GradientRecord,
    ImplRecord,
    ParamRecord,
    RankRecord,
    Result,
    StepRecord,
)

ALWAYS_WRITTEN: dict[type, tuple[str, ...]] = {
    Result: ("failed", "known", "diagnosis", "seconds"),
    CheckRecord: ("grade",),
    ParamRecord: ("name",),
    GradientRecord: ("name",),
    CallRecord: ("number",),
    StepRecord: ("norm", "loss", "due_norm", "due_loss"),
    RankRecord: (),
    CauseRecord: (),
    ImplRecord: ("kind", "eps", "package", "version", "shim", "target", "keywords"),
    End: ("seconds", "harness_errors", "now_passing"),
}
"""These records leave out their other empty fields. A record that is not listed writes every field."""
_DEFAULTS = {kind: {field.name: field.default for field in msgspec.structs.fields(kind)} for kind in ALWAYS_WRITTEN}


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
    fields, kind = msgspec.structs.asdict(record), type(record)
    if kind in ALWAYS_WRITTEN:
        fields = {name: value for name, value in fields.items() if _is_written(kind, name, value)}
    if isinstance(record, Result) and record.first_step:
        # In schema 1, every check of the first step has these two fields, even where they are empty.
        fields["first_step"] = {
            name: _written_fields(check) | {"values": check.values, "due": check.due}
            for name, check in record.first_step.items()
        }
    if tag := record.__struct_config__.tag:
        return {"kind": tag, **fields}
    return fields


def _is_written(kind: type, name: str, value: Any) -> bool:
    if name in ALWAYS_WRITTEN[kind]:
        return True
    if isinstance(value, list | tuple | dict):
        return bool(value)
    return value != _DEFAULTS[kind][name]


def to_json(value: Any) -> str:
    """Return the value as compact JSON. It is ASCII, so a file that is cut off never ends inside a character."""
    return json.dumps(to_json_value(value), allow_nan=False, separators=(",", ":"))
