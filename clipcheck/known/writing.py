"""Writes a known-failures file from results."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from clipcheck.known import deriving
from clipcheck.known.entries import ANY_CAUSE, Entry
from clipcheck.known.reading import SCHEMA
from clipcheck.reports import tally
from clipcheck.reports.findings import findings_of
from clipcheck.reports.reading import Results


def _toml(value: Any) -> str:
    """Return a value on one line. A TOML string is a JSON string that holds neither DEL nor half a surrogate pair."""
    if isinstance(value, str):
        return json.dumps(value.encode(errors="replace").decode(), ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{key} = {_toml(item)}' for key, item in _filled(value).items())} }}"
    return repr(value)


def _filled(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value not in (None, "", (), {})}


def as_toml(entry: Entry) -> str:
    """Return an entry for one implementation. A failure that has no cause is told from others only by its size."""
    single: dict[str, Any] = {"impl": entry.impl[0], "reason": entry.reason, "checks": entry.checks}
    single |= {
        "factors": entry.factors,
        "errors": entry.errors,
        "seed": entry.seed,
        "causes": "" if entry.causes else ANY_CAUSE,
    }
    lines = [f"{key} = {_toml(value)}" for key, value in _filled(single).items()]
    listed = {"causes": tuple(map(dataclasses.asdict, entry.causes)), "cases": entry.cases}
    for key, items in _filled(listed).items():
        lines += [f"{key} = [", *(f"    {_toml(item)}," for item in items), "]"]
    return "\n".join(["[[known]]", *lines, ""])


def _entries(group: tally.ImplResults) -> Iterator[Entry]:
    """Yield an entry for each failure. Its reason is that of its finding or, with several causes, of them all."""
    reasons: dict[str, list[str]] = {}
    for finding in findings_of(group):
        reason = finding.example.reason or finding.example.diagnosis or finding.title
        for result in finding.results:
            reasons.setdefault(result.id, []).append(reason)
    for case_id, sentences in reasons.items():
        yield deriving.entry_for(*group.cases[case_id], " ".join(dict.fromkeys(sentences)))


def known_file(results: Results) -> str:
    """Return a file that names each failure's case, checks, causes and rough size, so that no other can hide."""
    entries = deriving.merged(entry for group in tally.groups_of(results)[0] for entry in _entries(group))
    blocks = [f"# Written by `clipcheck known`. Remove each entry when its fault is fixed.\nschema = {SCHEMA}\n"]
    if any(section.run.device == "sim" for section in results.sections):
        blocks.insert(0, "# Seen on simulated GPUs. No GPU was used.")
    return "\n".join([*blocks, *map(as_toml, entries)])
