"""Reads known-failures files, and refuses what they cannot mean."""

import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from clipcheck.core.causes import CauseKind
from clipcheck.core.errors import InputError, check_names
from clipcheck.core.features import FEATURES
from clipcheck.core.text_files import convert, read_toml
from clipcheck.core.verdict import CHECKS, TROUBLES
from clipcheck.known.cause_patterns import CausePattern
from clipcheck.known.entries import ANY_CAUSE, Entry
from clipcheck.known.sizes import WITH_FACTOR

SCHEMA = 1
_PAGE = "known-failures.md"
_ENTRY_KEYS = [field.name for field in dataclasses.fields(Entry) if not field.kw_only]
_CAUSE_KEYS = [field.name for field in dataclasses.fields(CausePattern)]
_LISTS = ("impl", "cases", "checks", "features", "causes", "axes", "parameters")


class _KnownFile(msgspec.Struct, forbid_unknown_fields=True):
    schema: int = SCHEMA
    known: list[dict[str, Any]] = []


def shipped() -> list[Path]:
    """Return the paths of the files that ship with clipcheck."""
    return sorted(Path(__file__).parent.glob("*.toml"))


def read_shipped() -> list[Entry]:
    """Return the entries that ship with clipcheck."""
    return [dataclasses.replace(entry, is_shipped=True) for entry in read_entries(shipped())]


def read_entries(paths: Iterable[Path]) -> list[Entry]:
    """Return the entries of these files. Raises InputError for a file that cannot be used."""
    entries = []
    for path in paths:
        data = read_toml(path)
        if isinstance(schema := data.get("schema"), int) and schema != SCHEMA:
            raise InputError(f"{path} has schema {schema}, and this clipcheck reads {SCHEMA}. Upgrade clipcheck.")
        for number, table in enumerate(convert(data, _KnownFile, path, _PAGE).known, 1):
            entry = _read_entry(table, f"{path}, entry {number}")
            entries.append(dataclasses.replace(entry, file=str(path), is_loose="causes" not in table))
    return entries


def _spelled_out(table: dict[str, Any]) -> dict[str, Any]:
    """Return a table with its texts stripped, and with a list wherever a single item may stand for one."""

    def stripped(value: Any) -> Any:
        return value.strip() if isinstance(value, str) else value

    full = {}
    for key, value in table.items():
        items = value if isinstance(value, list) else [value]
        full[key] = list(map(stripped, items)) if key in _LISTS else stripped(value)
    return full


def _read_entry(table: dict[str, Any], where: str) -> Entry:
    check_names(where, "key", table, _ENTRY_KEYS)
    table = _spelled_out(table)
    written_causes = table.pop("causes", [ANY_CAUSE])
    if not written_causes:
        raise InputError(f'{where}: causes is empty. Name one, or write causes = "any" to cover every cause.')
    causes = [] if written_causes == [ANY_CAUSE] else [_read_cause(cause, where) for cause in written_causes]
    entry = convert(table | {"causes": causes}, Entry, where, _PAGE)
    check_names(where, "check", entry.checks, (*map(str, CHECKS), *TROUBLES))
    check_names(where, "feature", [feature.removeprefix("not ") for feature in entry.features], FEATURES)
    check_names(where, "backend", filter(None, [entry.backend]), ("gloo", "nccl"))
    for key, ranges, measured in (("factors", entry.factors, WITH_FACTOR), ("errors", entry.errors, CHECKS)):
        check_names(where, f"check in {key}", ranges, [name for name in entry.checks if name in measured])
        if not all(least <= most for least, most in ranges.values()):
            raise InputError(f"{where}: give each check its least and its most, as in {key} = {{ norm = [1.2, 2] }}.")
    for specifier in (entry.versions, entry.torch):
        try:
            SpecifierSet(specifier)
        except InvalidSpecifier as error:
            raise InputError(f'{where}: {specifier!r} is no version range. Write it as ">=2.9,<2.14".') from error
    return entry


def _read_cause(written: Any, where: str) -> CausePattern:
    table = written if isinstance(written, dict) else {"kind": written}
    check_names(where, "key in a cause", table, _CAUSE_KEYS)
    cause = convert(_spelled_out(table), CausePattern, f"{where}, in a cause", _PAGE)
    check_names(where, "cause", [cause.kind], [kind.value for kind in CauseKind])
    if math.isnan(cause.factor or 0):
        raise InputError(f"{where}: a cause's factor is nan. Write it as a number: factor = 2.")
    return cause
