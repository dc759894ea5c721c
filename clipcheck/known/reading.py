"""Reads known-failures files, and refuses what they cannot mean."""

import dataclasses
import math
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from clipcheck.core.causes import CauseKind
from clipcheck.core.errors import InputError, suggest
from clipcheck.core.features import FEATURES
from clipcheck.core.text_files import parse_nested, read_text
from clipcheck.core.verdict import CHECKS, TROUBLES
from clipcheck.known.cause_patterns import CausePattern
from clipcheck.known.entries import ANY_CAUSE, Entry, ShippedEntry
from clipcheck.known.sizes import WITH_FACTOR, Range

SCHEMA = 1
_LISTS = ("impl", "cases", "checks", "features")
_KEYS = [field.name for field in dataclasses.fields(Entry) if field.name not in ("file", "is_loose")]
_REQUIRED = ("impl", "cases", "checks", "reason")


def shipped() -> list[Path]:
    """Return the paths of the files that ship with clipcheck."""
    return sorted(Path(__file__).parent.glob("*.toml"))


def read_shipped() -> list[Entry]:
    """Return the entries that ship with clipcheck."""
    return [ShippedEntry(**vars(entry)) for entry in read_entries(shipped())]


def read_entries(paths: Iterable[Path]) -> list[Entry]:
    """Return the entries of these files. Raises InputError for a file that cannot be used."""
    return [entry for path in paths for entry in _read_file(path)]


def _read_file(path: Path) -> list[Entry]:
    try:
        data = parse_nested(tomllib.loads, read_text(path), str(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Mend that line and run again.") from error
    schema = data.pop("schema", SCHEMA)
    if not isinstance(schema, int):
        raise InputError(f"{path}: schema is {schema!r}. Write it as a number: schema = {SCHEMA}.")
    if schema != SCHEMA:
        raise InputError(f"{path} has schema {schema!r}, and this clipcheck reads {SCHEMA}. Upgrade clipcheck.")
    tables = data.pop("known", [])
    if data or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        stray = f"has an unknown key, {next(iter(data))!r}" if data else "does not hold a list of entries"
        raise InputError(f"{path} {stray}. Start each entry with a line that reads [[known]].")
    return [_read_entry(table, path, f"{path}, entry {number}") for number, table in enumerate(tables, 1)]


def _read_entry(table: dict[str, Any], path: Path, where: str) -> Entry:
    _check_keys(where, table, _KEYS)
    values: dict[str, Any] = {"file": str(path), "is_loose": "causes" not in table}
    for key, value in table.items():
        if key == "causes":
            values[key] = _read_causes(value, where)
        elif key in ("factors", "errors"):
            values[key] = _read_ranges(key, value, where)
        elif key == "seed":
            values[key] = _read_seed(value, where)
        else:
            values[key] = _read_texts(key, value, where) if key in _LISTS else _read_text(key, value, where)
    for key in _REQUIRED:
        if not values.get(key):
            raise InputError(f"{where} has no {key}. Every entry needs {', '.join(_REQUIRED)}.")
    entry = Entry(**values)
    _check_names(where, "check", entry.checks, (*map(str, CHECKS), *TROUBLES))
    _check_names(where, "feature", [feature.removeprefix("not ") for feature in entry.features], FEATURES)
    _check_names(where, "check in factors", entry.factors, [name for name in entry.checks if name in WITH_FACTOR])
    _check_names(where, "check in errors", entry.errors, [name for name in entry.checks if name in CHECKS])
    if entry.backend:
        _check_names(where, "backend", [entry.backend], ("gloo", "nccl"))
    for specifier in (entry.versions, entry.torch):
        try:
            SpecifierSet(specifier)
        except InvalidSpecifier as error:
            raise InputError(f'{where}: {specifier!r} is no version range. Write it as ">=2.9,<2.14".') from error
    return entry


def _read_text(key: str, value: Any, where: str, kind: str = "text") -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{where}: {key} has {value!r}. It should be {kind}, in quotes and not empty.")
    return value.strip()


def _read_texts(key: str, value: Any, where: str) -> tuple[str, ...]:
    items = value if isinstance(value, list) else [value]
    return tuple(_read_text(key, item, where, "text, or a list of texts") for item in items)


def _read_seed(value: Any, where: str) -> int:
    if type(value) is not int or value < 0:
        raise InputError(f"{where}: seed is {value!r}. Write it as a whole number: seed = 0.")
    return value


def _is_number(value: Any) -> bool:
    return (type(value) is float and not math.isnan(value)) or (type(value) is int and abs(value) < 2**63)


def _read_causes(value: Any, where: str) -> tuple[CausePattern, ...]:
    items = value if isinstance(value, list) else [value]
    if items == [ANY_CAUSE]:
        return ()
    if not items:
        raise InputError(f'{where}: causes is empty. Name one, or write causes = "any" to cover every cause.')
    return tuple(_read_cause(item if isinstance(item, dict) else {"kind": item}, where) for item in items)


def _read_cause(table: dict[str, Any], where: str) -> CausePattern:
    _check_keys(f"{where}, in a cause", table, [field.name for field in dataclasses.fields(CausePattern)])
    if "kind" not in table:
        raise InputError(f'{where}: a cause has no kind. Write it as {{ kind = "raises", exception = "KeyError" }}.')
    values: dict[str, Any] = {}
    for key, value in table.items():
        if key in ("axes", "parameters"):
            values[key] = _read_texts(key, value, where)
        elif key != "factor":
            values[key] = _read_text(key, value, where)
        elif _is_number(value):
            values[key] = float(value)
        else:
            raise InputError(f"{where}: a cause's factor is {value!r}. Write it as a number: factor = 2.")
    _check_names(where, "cause", [values["kind"]], [kind.value for kind in CauseKind])
    return CausePattern(**values)


def _read_ranges(key: str, table: Any, where: str) -> dict[str, Range]:
    def is_range(ends: Any) -> bool:
        return isinstance(ends, list) and len(ends) == 2 and all(map(_is_number, ends)) and ends[0] <= ends[1]

    if not isinstance(table, dict) or not all(map(is_range, table.values())):
        raise InputError(
            f"{where}: {key} is {table!r}. Give each check its least and its most: {key} = {{ norm = [1.2, 2.0] }}."
        )
    return {check: Range(*map(float, ends)) for check, ends in table.items()}


def _check_keys(where: str, table: dict[str, Any], keys: list[str]) -> None:
    for key in table:
        if key not in keys:
            raise InputError(f"{where}: unknown key {key!r}.{suggest(key, keys)} The keys are {', '.join(keys)}.")


def _check_names(where: str, what: str, names: Iterable[str], choices: Collection[str]) -> None:
    for name in names:
        if name not in choices:
            use = f"Use: {', '.join(choices)}." if choices else "Leave it out, or add it to checks."
            raise InputError(f"{where}: unknown {what} {name!r}.{suggest(name, choices)} {use}")
