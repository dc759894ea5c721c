"""One entry of a known-failures file, and what it covers."""

import fnmatch
import functools
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated

from msgspec import Meta
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from clipcheck.core.results import CauseRecord, Result, Run
from clipcheck.core.torch_versions import release_before
from clipcheck.known import sizes
from clipcheck.known.cause_patterns import CausePattern, Text

ANY_CAUSE = "any"
_Texts = Annotated[tuple[Text, ...], Meta(min_length=1)]


@dataclass(frozen=True)
class Entry:
    """One `[[known]]` table. docs/ci.md describes its keys. The keyword-only fields are no keys."""

    impl: _Texts
    cases: _Texts
    checks: _Texts
    reason: Text
    versions: Text = ""
    torch: Text = ""
    backend: Text = ""
    features: tuple[Text, ...] = ()
    message: Text = ""
    causes: tuple[CausePattern, ...] = ()
    factors: Mapping[str, sizes.Range] = field(default_factory=dict)
    errors: Mapping[str, sizes.Range] = field(default_factory=dict)
    seed: Annotated[int, Meta(ge=0)] | None = None
    _: KW_ONLY
    file: str = field(default="", compare=False)
    """Where the entry was read from."""
    is_loose: bool = False
    """Whether its file leaves `causes` out, where it could have said "any". Then it covers nothing."""
    is_shipped: bool = False
    """Whether it ships with clipcheck. Then it allows for a nightly or an NGC build that predates a release's fixes."""

    def applies_to(self, run: Run, impl: str) -> bool:
        """Return whether the entry is for this implementation, on the run's backend and versions."""
        if impl not in self.impl or self.backend not in ("", run.backend):
            return False
        torch, declared = run.versions.get("torch"), run.declared(impl)
        is_of_torch = declared.version == torch or not (declared.version or declared.package)
        earlier = release_before(torch or "") if self.is_shipped else []
        for release in (torch, *earlier):
            version = release if is_of_torch else declared.version
            if _within(version, self.versions) and _within(release, self.torch):
                return True
        return False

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

    def has_cause(self, kinds: frozenset[str]) -> bool:
        """Return whether any of the entry's causes is of one of these kinds."""
        return any(cause.kind in kinds for cause in self.causes)

    def covers(self, cause: CauseRecord) -> bool:
        """Return whether the entry names this cause. One for any cause covers all."""
        return not self.causes or any(pattern.matches(cause) for pattern in self.causes)

    def explains(self, result: Result) -> set[str]:
        """Return those of the result's problems that the entry covers."""
        return {name for name in result.problems if name in self.checks and not self.difference(result, name)}

    def difference(self, result: Result, problem: str) -> str:
        """Return how one problem of the result differs from the entry's fault, or nothing if it is that fault."""
        messages = [result.trouble, *(check.message for check in result.checks.values())]
        if self.message not in " ".join(messages):
            return f"its message does not hold {self.message!r}"
        causes = result.causes
        if self.causes and not any(map(self.covers, causes)):
            if not causes:
                return "it has no cause"
            nearest = min(self.causes, key=lambda pattern: pattern.kind != causes[0].kind)
            return nearest.difference(causes[0])
        for name, ranges, measure in (
            ("factor", self.factors, sizes.factor_of),
            ("error", self.errors, sizes.error_of),
        ):
            if problem in ranges and not ranges[problem].holds(size := measure(result, problem)):
                seen = "unknown" if size is None else f"{size:.8g}"
                return f"the {name} of `{problem}` is {seen}, not {ranges[problem]}"
        return ""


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
