"""Reads known-failures files, and refuses what they cannot mean."""

import dataclasses
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from clipcheck.core.errors import InputError, suggest
from clipcheck.core.features import FEATURES
from clipcheck.core.text_files import parse_nested, read_text
from clipcheck.core.verdict import CHECKS, TROUBLES
from clipcheck.known.entries import Entry, ShippedEntry

SCHEMA = 1
_LISTS = ("impl", "cases", "checks", "features")
_REQUIRED = ("impl", "cases", "checks", "reason")


def shipped() -> list[Path]:
    """Return the paths of the files that ship with clipcheck."""
    return sorted(Path(__file__).parent.glob("*.toml"))


def read_shipped() -> list[Entry]:
    """Return the entries that ship with clipcheck."""
    return [ShippedEntry(**dataclasses.asdict(entry)) for entry in read_entries(shipped())]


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
    return [_read_entry(table, f"{path}, entry {number}") for number, table in enumerate(tables, 1)]


def _read_entry(table: dict[str, Any], where: str) -> Entry:
    keys = [field.name for field in dataclasses.fields(Entry)]
    values: dict[str, Any] = {}
    for key, value in table.items():
        if key not in keys:
            raise InputError(f"{where}: unknown key {key!r}.{suggest(key, keys)} The keys are {', '.join(keys)}.")
        items = value if isinstance(value, list) and key in _LISTS else [value]
        if not all(isinstance(item, str) and item.strip() for item in items):
            kind = "text, or a list of texts" if key in _LISTS else "text"
            raise InputError(f"{where}: {key} is {value!r}. It should be {kind}, in quotes and not empty.")
        values[key] = tuple(item.strip() for item in items) if key in _LISTS else value.strip()
    for key in _REQUIRED:
        if not values.get(key):
            raise InputError(f"{where} has no {key}. Every entry needs {', '.join(_REQUIRED)}.")
    entry = Entry(**values)
    _check_names(where, "check", entry.checks, (*map(str, CHECKS), *TROUBLES))
    _check_names(where, "feature", [feature.removeprefix("not ") for feature in entry.features], FEATURES)
    if entry.backend:
        _check_names(where, "backend", [entry.backend], ("gloo", "nccl"))
    for specifier in (entry.versions, entry.torch):
        try:
            SpecifierSet(specifier)
        except InvalidSpecifier as error:
            raise InputError(f'{where}: {specifier!r} is no version range. Write it as ">=2.9,<2.14".') from error
    return entry


def _check_names(where: str, what: str, names: Iterable[str], choices: Iterable[str]) -> None:
    for name in names:
        if name not in choices:
            raise InputError(f"{where}: unknown {what} {name!r}.{suggest(name, choices)} Use: {', '.join(choices)}.")
