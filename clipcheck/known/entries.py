"""One entry of a known-failures file, and what it covers."""

import fnmatch
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from clipcheck.core.results import Result, Run
from clipcheck.core.torch_versions import release_before
from clipcheck.known.wordings import wordings


@dataclass(frozen=True)
class Entry:
    """One `[[known]]` table. docs/known-failures.md describes its keys."""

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
        """Return whether the entry is for this implementation, on the run's backend and versions."""
        if impl not in self.impl or self.backend not in ("", run.backend):
            return False
        torch, own = run.versions.get("torch"), run.declared(impl).version
        for release in self._releases(torch):
            version = own if own and own != torch else release
            if _within(version, self.versions) and _within(release, self.torch):
                return True
        return False

    def _releases(self, torch: str | None) -> Sequence[str | None]:
        """Return the releases of torch that the installed one is taken for."""
        return [torch]

    @functools.cached_property
    def _patterns(self) -> tuple[frozenset[str], list[tuple[str, re.Pattern[str]]]]:
        globs = [pattern for pattern in self.cases if re.search(r"[*?\[]", pattern)]
        return frozenset(self.cases), [(glob, re.compile(fnmatch.translate(glob))) for glob in globs]

    def pattern_for(self, result: Result) -> str | None:
        """Return the first of the entry's patterns that names the case, if the case has the entry's features."""
        if not all(_holds(feature, result) for feature in self.features):
            return None
        exact, globs = self._patterns
        if result.id in exact:
            return result.id
        return next((glob for glob, regex in globs if regex.match(result.id)), None)

    def explains(self, result: Result) -> set[str]:
        """Return those of the result's problems that the entry covers."""
        if not any(self.message in text for text in wordings(result)):
            return set()
        return set(self.checks).intersection(result.problems)


class ShippedEntry(Entry):
    """An entry that ships with clipcheck. It allows for a nightly or an NGC build that predates a release's fixes."""

    def _releases(self, torch: str | None) -> Sequence[str | None]:
        return [torch, *release_before(torch or "")]


def _holds(feature: str, result: Result) -> bool:
    if feature.startswith("not "):
        return feature.removeprefix("not ") not in result.features
    return feature in result.features


def _within(version: str | None, specifier: str) -> bool:
    if not specifier:
        return True
    try:
        return SpecifierSet(specifier).contains(Version(version or "").base_version)
    except InvalidVersion:
        return False
