"""Known failures: reading their files, and matching them against results. docs/known-failures.md has the format."""

import dataclasses
import fnmatch
import functools
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from clipcheck.core.errors import InputError, suggest
from clipcheck.core.features import FEATURES
from clipcheck.core.verdict import CHECKS, TROUBLES
from clipcheck.core.results import BAD, JUDGED, NowPassing, Result, Run
from clipcheck.core.text_files import read_text
from clipcheck.core.torch_versions import release_before

SCHEMA = 1
_LISTS = ("impl", "cases", "checks", "features")
_REQUIRED = ("impl", "cases", "checks", "reason")


@dataclass(frozen=True)
class Entry:
    impl: tuple[str, ...]
    cases: tuple[str, ...]
    checks: tuple[str, ...]
    reason: str
    versions: str = ""
    torch: str = ""
    backend: str = ""
    features: tuple[str, ...] = ()
    message: str = ""

    def applies_to(self, run: Run, impl: str) -> bool:
        if impl not in self.impl or self.backend not in ("", run.backend):
            return False
        torch, own = run.versions.get("torch"), run.declared(impl).version
        return any(
            _within(release if own in (None, "", torch) else own, self.versions) and _within(release, self.torch)
            for release in self._releases(torch)
        )

    def _releases(self, torch: str | None) -> Sequence[str | None]:
        """The releases of torch that the installed one is taken for."""
        return [torch]

    @functools.cached_property
    def _patterns(self) -> tuple[frozenset[str], list[tuple[str, re.Pattern[str]]]]:
        globs = [pattern for pattern in self.cases if re.search(r"[*?\[]", pattern)]
        return frozenset(self.cases), [(glob, re.compile(fnmatch.translate(glob))) for glob in globs]

    def pattern_for(self, result: Result) -> str | None:
        """The first of the entry's patterns that names the case."""
        if any((f.removeprefix("not ") in result.features) == f.startswith("not ") for f in self.features):
            return None
        exact, globs = self._patterns
        return result.id if result.id in exact else next((g for g, regex in globs if regex.match(result.id)), None)

    def explains(self, result: Result) -> set[str]:
        text = " ".join([result.trouble, *(check.message for check in result.checks.values())])
        return set(self.checks).intersection(result.problems) if self.message in text else set()


class ShippedEntry(Entry):
    """A nightly or an NGC build may predate the fixes of the release that it is named after."""

    def _releases(self, torch: str | None) -> Sequence[str | None]:
        return [torch, *release_before(torch or "")]


def _within(version: str | None, specifier: str) -> bool:
    if not specifier:
        return True
    try:
        return SpecifierSet(specifier).contains(Version(version or "").base_version)
    except InvalidVersion:
        return False


class Matcher:
    """Marks expected failures, and notices the entries that no longer fail."""

    def __init__(self, entries: Sequence[Entry], run: Run) -> None:
        self._entries = {impl: [e for e in entries if e.applies_to(run, impl)] for impl in run.impls}
        self._passed: Counter[tuple[str, str, str]] = Counter()
        self._failed: set[tuple[str, str, str]] = set()

    def _matches(self, result: Result) -> Iterator[tuple[Entry, str]]:
        for entry in self._entries.get(result.impl, ()):
            if pattern := entry.pattern_for(result):
                yield entry, pattern

    def mark(self, result: Result) -> Result:
        """A failure is known only if everything that went wrong in it is."""
        if result.status not in BAD:
            return result
        explained = [(entry, checks) for entry, _ in self._matches(result) if (checks := entry.explains(result))]
        if set(result.problems) - {check for _, checks in explained for check in checks}:
            return result
        reasons = dict.fromkeys(entry.reason for entry, _ in explained)
        return msgspec.structs.replace(result, known=True, reason=" ".join(reasons))

    def observe(self, result: Result) -> None:
        for entry, pattern in self._matches(result) if result.status in JUDGED else ():
            key = (result.impl, pattern, entry.reason)
            if entry.explains(result):
                self._failed.add(key)
            elif result.status in ("pass", "fail") and (
                set(entry.checks) & {*result.checks, *TROUBLES}
            ):  # after an error nothing was checked, so nothing passed
                self._passed[key] += 1

    def now_passing(self) -> list[NowPassing]:
        return [
            NowPassing(impl=impl, cases=pattern, reason=reason, count=count)
            for (impl, pattern, reason), count in sorted(self._passed.items())
            if (impl, pattern, reason) not in self._failed
        ]


def shipped() -> list[Path]:
    return sorted(Path(__file__).parent.glob("*.toml"))


def read_shipped() -> list[Entry]:
    return [ShippedEntry(**dataclasses.asdict(entry)) for entry in read_entries(shipped())]


def read_entries(paths: Iterable[Path]) -> list[Entry]:
    return [entry for path in paths for entry in _read_file(path)]


def _read_file(path: Path) -> list[Entry]:
    try:
        data = tomllib.loads(read_text(path))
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
    _check_names(where, "check", entry.checks, (*CHECKS, *TROUBLES))
    _check_names(where, "feature", [feature.removeprefix("not ") for feature in entry.features], FEATURES)
    _check_names(where, "backend", [entry.backend] if entry.backend else [], ("gloo", "nccl"))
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
