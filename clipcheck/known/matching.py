"""Matches a run's results against known failures."""

import fnmatch
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

import msgspec

from clipcheck.core.results import BAD, JUDGED, LooseEntry, NowPassing, Result, Run
from clipcheck.core.verdict import TROUBLES
from clipcheck.known import deriving, seeds
from clipcheck.known.entries import Entry
from clipcheck.known.writing import as_toml

Key = tuple[str, str, str]
"""An implementation, one of an entry's patterns, and that entry's reason."""


class Matcher:
    """Marks expected failures, and notices the entries that no longer fail or that name no cause."""

    def __init__(self, entries: Sequence[Entry], run: Run) -> None:
        self._run = run
        applying = {impl: [entry for entry in entries if entry.applies_to(run, impl)] for impl in run.impls}
        self._entries = {
            impl: [seeds.on_listed_cases(entry, run) for entry in listed] for impl, listed in applying.items()
        }
        self._by_chance = {impl: seeds.on_other_cases(listed, run) for impl, listed in applying.items()}
        self._passed: Counter[Key] = Counter()
        self._failed: set[Key] = set()
        self._seen: defaultdict[str, set[str]] = defaultdict(set)
        self._loose: defaultdict[tuple[str, str], list[Entry]] = defaultdict(list)
        """For each implementation and file, the tight entries for the failures that its loose ones list."""

    def _listing(self, result: Result) -> list[tuple[Entry, str]]:
        """Return the entries that name the result's case, each with the pattern that does."""
        entries = self._entries.get(result.impl, ())
        return [(entry, pattern) for entry in entries if (pattern := entry.pattern_for(result))]

    def _candidates(self, result: Result) -> list[Entry]:
        if listing := self._listing(result):
            return [entry for entry, _ in listing if not entry.is_loose]
        return [entry for entry in self._by_chance.get(result.impl, ()) if entry.pattern_for(result)]

    def _loose_entries(self, result: Result) -> list[Entry]:
        """Return the entries without causes that would otherwise cover a failure which is not known."""
        listing = [entry for entry, _ in self._listing(result)]
        if result.status not in BAD or result.known or difference(result, listing):
            return []
        return [entry for entry in listing if entry.is_loose and entry.explains(result)]

    def covers(self, result: Result) -> bool:
        """Return whether entries cover each of a failure's problems, and each of its causes."""
        return not difference(result, self._candidates(result))

    def mark(self, result: Result) -> Result:
        """Return the result, marked as known if entries cover it, or with how it differs from those that list it."""
        if result.status not in BAD:
            return result
        if self.covers(result):
            reasons = dict.fromkeys(entry.reason for entry in self._candidates(result) if entry.explains(result))
            return msgspec.structs.replace(result, known=True, reason=" ".join(reasons))
        if loose := self._loose_entries(result):
            unlike = f"{loose[0].file} lists this case, but names no cause. The notes give the entry that does."
            return msgspec.structs.replace(result, unlike_known=unlike)
        near = [
            entry
            for entry, pattern in self._listing(result)
            if pattern == result.id or set(entry.checks) & set(result.problems)
        ]
        if not near:
            return result
        unlike = f"This case is listed as known, but this is another failure: {difference(result, near)}."
        return msgspec.structs.replace(result, unlike_known=unlike)

    def observe(self, result: Result) -> None:
        """Note which entries a marked result bears out, and which it passes in spite of."""
        if result.status != "skip":
            self._seen[result.impl].add(result.id)
        if result.status not in JUDGED:
            return
        listing = self._listing(result)
        for entry, pattern in listing:
            key = (result.impl, pattern, entry.reason)
            may_hide_it = result.status not in ("pass", "fail") or seeds.depends_on_chance(entry, self._run)
            if may_hide_it or set(entry.checks) & set(result.problems):
                self._failed.add(key)
            elif set(entry.checks) & {*result.checks, *TROUBLES}:
                self._passed[key] += 1
        for entry in self._loose_entries(result)[:1]:
            self._loose[result.impl, entry.file].append(deriving.entry_for(self._run, result, entry.reason))

    def now_passing(self, all_case_ids: Callable[[str], Iterable[str]]) -> list[NowPassing]:
        """Return the patterns whose cases all passed. `all_case_ids` gives those of an implementation's whole run.

        A pattern does not say which of its cases had the fault, so every one of them must have been run.
        """
        passed = sorted(key for key in self._passed if key not in self._failed)
        impls = {impl for impl, pattern, _ in passed if pattern not in self._seen[impl]}
        not_run = {impl: set(all_case_ids(impl)) - self._seen[impl] for impl in impls}
        return [
            NowPassing(impl=impl, cases=pattern, reason=reason, count=self._passed[impl, pattern, reason])
            for impl, pattern, reason in passed
            if pattern in self._seen[impl] or not fnmatch.filter(not_run[impl], pattern)
        ]

    def loose(self) -> list[LooseEntry]:
        """Return the files whose entries list failures without naming their causes, and what should replace those."""
        records = []
        for (impl, file), tight in sorted(self._loose.items()):
            replacement = "\n".join(map(as_toml, deriving.merged(tight)))
            records.append(LooseEntry(impl=impl, file=file, count=len(tight), replacement=replacement))
        return records


def difference(result: Result, entries: Sequence[Entry]) -> str:
    """Return how a failure differs from the faults of these entries, or nothing if together they cover it."""
    for problem in result.problems:
        differences = [entry.difference(result, problem) for entry in entries if problem in entry.checks]
        if not differences:
            return f"`{problem}` is new"
        if all(differences):
            return differences[0]
    explaining = [entry for entry in entries if entry.explains(result)]
    for cause in result.causes:
        if not any(entry.covers(cause) for entry in explaining):
            return f"it also has the cause `{cause.kind}`" + (f" on {cause.placement}" if cause.placement else "")
    return ""
