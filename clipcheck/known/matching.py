"""Matches a run's results against known failures."""

from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from clipcheck.core.results import BAD, JUDGED, NowPassing, Result, Run
from clipcheck.core.verdict import TROUBLES
from clipcheck.known.entries import Entry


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
        """Return the result, marked as known if entries cover everything that went wrong in it."""
        if result.status not in BAD:
            return result
        explained = [(entry, checks) for entry, _ in self._matches(result) if (checks := entry.explains(result))]
        if set(result.problems) - {check for _, checks in explained for check in checks}:
            return result
        reasons = dict.fromkeys(entry.reason for entry, _ in explained)
        return msgspec.structs.replace(result, known=True, reason=" ".join(reasons))

    def observe(self, result: Result) -> None:
        """Note which entries the result bears out, and which it passes in spite of."""
        if result.status not in JUDGED:
            return
        was_checked = result.status in ("pass", "fail")  # after an error nothing was checked, so nothing passed
        for entry, pattern in self._matches(result):
            key = (result.impl, pattern, entry.reason)
            if entry.explains(result):
                self._failed.add(key)
            elif was_checked and set(entry.checks) & {*result.checks, *TROUBLES}:
                self._passed[key] += 1

    def now_passing(self) -> list[NowPassing]:
        """Return the patterns of which every observed case passed."""
        return [
            NowPassing(impl=impl, cases=pattern, reason=reason, count=count)
            for (impl, pattern, reason), count in sorted(self._passed.items())
            if (impl, pattern, reason) not in self._failed
        ]
