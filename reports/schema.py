"""Generates the JSON Schema of a line of a results file.

python -m clipcheck.reports.schema > reports/results.schema.json
"""

import json
from typing import Any

import msgspec

from clipcheck.core.results import ALWAYS_PRESENT, NON_FINITE, SCHEMA, Line

_REQUIRED = {"Run": ("schema", "versions", "device", "backend", "seed", "command"), "Result": ALWAYS_PRESENT}


def _allow_non_finite(node: dict[str, Any]) -> dict[str, Any]:
    """Let a `Number` be a string too. msgspec sets the type of a float itself, whatever its annotation says."""
    if node.get("pattern") == NON_FINITE:
        return node | {"type": ["number", "string"]}
    return node


def line_schema() -> dict[str, Any]:
    """Return the schema of what is written. It requires more fields than the reader does."""
    schema = json.loads(json.dumps(msgspec.json.schema(Line)), object_hook=_allow_non_finite)
    for record, names in _REQUIRED.items():
        schema["$defs"][record]["required"].extend(names)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"One line of a clipcheck results file, schema {SCHEMA}",
        **schema,
    }


def schema_text() -> str:
    """Return the content of results.schema.json."""
    return json.dumps(line_schema(), indent=2) + "\n"


if __name__ == "__main__":
    print(schema_text(), end="")
