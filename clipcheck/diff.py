"""What changed between two sets of results."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from clipcheck.core.causes import CauseKind
from clipcheck.core.results import BAD, JUDGED, Result, Run
from clipcheck.core.verdict import BITWISE, BOUNDED
from clipcheck.known import Matcher, deriving, matching
from clipcheck.reports import tally
from clipcheck.reports.case_traits import ordinary_first
from clipcheck.reports.reading import Results
from clipcheck.reports.summary_text import environment, plural

MOST_LISTED = 5


class ChangeKind(StrEnum):
    """The ways in which a case can change, in the order in which they are listed. The values are their headings."""

    BROKE = "Broke"
    CHANGED = "Fails in another way"
    GONE = "No longer run"
    LOST_BITWISE = "Lost bitwise parity"
    NEWLY_FAILING = "Newly judged, and failing"
    NEWLY_KNOWN = "Newly judged, and a known failure"
    BY_CHANCE = "Reached by an old fault, under the other seed"
    FIXED = "Fixed"


_OF_THE_OLD_RESULT = (ChangeKind.FIXED, ChangeKind.GONE)
_CHECKED = ("pass", "fail")


class Change(NamedTuple):
    """One way in which one case changed."""

    kind: ChangeKind
    pair: str
    what: str
    run: Run
    result: Result
    """The new result or, for what was fixed or has gone, the old one."""
    how: str = ""
    """For a failure that has changed, how it differs from the old one."""


@dataclass(frozen=True)
class Diff:
    """All the changes between two sets of results, and how many cases were judged in both."""

    changes: list[Change]
    compared: int
    notes: list[str]
    gaps: list[str]
    """Why the two sides cannot be compared whole, so that finding no regression proves nothing."""

    def regressions(self, bitwise: bool, allow_missing: bool) -> int:
        """Return how many cases got worse."""
        kinds = {ChangeKind.BROKE, ChangeKind.CHANGED, ChangeKind.NEWLY_FAILING}
        if bitwise:
            kinds.add(ChangeKind.LOST_BITWISE)
        if not allow_missing:
            kinds.add(ChangeKind.GONE)
        return self.count(*kinds)

    def count(self, *kinds: ChangeKind) -> int:
        """Return how many cases changed in any of these ways."""
        return len({(change.pair, change.result.id) for change in self.changes if change.kind in kinds})


def _pairs(
    olds: Sequence[tally.ImplResults], news: Sequence[tally.ImplResults]
) -> Iterator[tuple[tally.ImplResults | None, ...]]:
    """Pair each implementation with itself across versions. Where both sides hold several, labels must match."""
    for impl in dict.fromkeys(group.impl for group in (*olds, *news)):
        before, after = ({g.label: g for g in groups if g.impl == impl} for groups in (olds, news))
        if min(len(before), len(after)) == 1 and not before.keys() & after.keys():
            yield from itertools.product(before.values(), after.values())
        else:
            yield from ((before.get(label), after.get(label)) for label in before | after)


class _OldAndNew:
    """One implementation's old and new results."""

    def __init__(self, before: tally.ImplResults | None, after: tally.ImplResults | None) -> None:
        self.label = " to ".join(dict.fromkeys(group.label for group in (before, after) if group))
        self.olds, self.news = (group.cases if group else {} for group in (before, after))
        self.seeds_differ = bool(before and after and before.run.seed != after.run.seed)
        self._old_faults: Matcher | None = None
        if after and self.seeds_differ:
            failures = [deriving.entry_for(run, result) for run, result in self.olds.values() if result.status in BAD]
            self._old_faults = Matcher(deriving.merged(failures), after.run)

    @property
    def compared(self) -> int:
        """Return how many cases were judged on both sides."""
        both = self.olds.keys() & self.news.keys()
        return sum(
            self.olds[case_id][1].status in JUDGED and self.news[case_id][1].status in JUDGED for case_id in both
        )

    def changes(self) -> Iterator[Change]:
        """Yield every change of every case."""
        for case_id in self.olds | self.news:
            for kind, what, how in self._of_case(case_id):
                run, result = self.olds[case_id] if kind in _OF_THE_OLD_RESULT else self.news[case_id]
                yield Change(kind, self.label, what, run, result, how)

    def _of_case(self, case_id: str) -> Iterator[tuple[ChangeKind, str, str]]:
        """A regression stays one even if the failure is listed as known."""
        old, new = (cases[case_id][1] if case_id in cases else None for cases in (self.olds, self.news))
        if old is None or old.status not in JUDGED:
            if new is not None and new.status in BAD:
                yield ChangeKind.NEWLY_KNOWN if new.known else ChangeKind.NEWLY_FAILING, ", ".join(new.problems), ""
            return
        if new is None or new.status not in JUDGED:
            yield ChangeKind.GONE, f"{new.status}: {new.reason}" if new else "missing from the new results", ""
            return
        if new.status in BAD:
            yield from self._of_failure(self.olds[case_id][0], old, new)
        better = [name for name in old.problems if name not in new.problems]
        if better and (new.status == "pass" or old.status == new.status == "fail"):
            yield ChangeKind.FIXED, ", ".join(better), ""
        were_bitwise = [name for name in new.checks if old.check(name).grade == BITWISE]
        if lost := [name for name in were_bitwise if new.check(name).grade == BOUNDED]:
            yield ChangeKind.LOST_BITWISE, ", ".join(lost), ""

    def _of_failure(self, old_run: Run, old: Result, new: Result) -> Iterator[tuple[ChangeKind, str, str]]:
        worse = ", ".join(name for name in new.problems if name not in old.problems)
        if self._old_faults and self._old_faults.covers(new):
            if worse:
                yield ChangeKind.BY_CHANCE, worse, ""
        elif old.status in BAD and old.status not in _CHECKED and new.status == "fail":
            yield ChangeKind.CHANGED, worse, f"it was {old.status}, and is now a wrong value"
        elif worse:
            yield ChangeKind.BROKE, worse, ""
        else:
            how = matching.difference(new, [deriving.entry_for(old_run, old)])
            if how and not _is_only_explained_better(old, new):
                yield ChangeKind.CHANGED, ", ".join(new.problems), how


def _is_only_explained_better(old: Result, new: Result) -> bool:
    """Return whether the same values got no cause before, as when clipcheck itself was upgraded in between."""
    old_values, new_values = ([side.check(name).message for name in side.failed] for side in (old, new))
    return old.cause == CauseKind.UNEXPLAINED and all(old_values) and old_values == new_values


def _gaps(name: str, results: Results) -> Iterator[str]:
    if results.cut_short:
        yield f"The {name} run was cut short, so cases are missing."
    if errors := results.harness_errors:
        yield f"In the {name} run the harness itself failed on {plural(errors, 'case')}."
    if left_out := sum(result.is_left_out for _, result in results):
        yield f"The {name} run left out {plural(left_out, 'case')} after repeated timeouts."


def compare(old: Results, new: Results) -> Diff:
    """Return what changed, case by case."""
    olds, news = tally.groups_of(old)[0], tally.groups_of(new)[0]
    pairs = [_OldAndNew(before, after) for before, after in _pairs(olds, news)]
    notes = [
        f"{pair.label}: the seeds differ, so the gradients do, and grades may too."
        for pair in pairs
        if pair.seeds_differ
    ]
    gaps = [*_gaps("old", old), *_gaps("new", new)]
    gaps += [f"The new run judged no case of {group.label}." for group in news if not group.is_judged]
    for _, result in new:
        if result.not_judged or result.is_unjudged_job:
            gaps.append(f"{result.layout} was not judged in full. {(*result.not_judged, result.reason)[0]}")
    changes = [change for pair in pairs for change in pair.changes()]
    return Diff(changes, sum(pair.compared for pair in pairs), [*notes, *old.warnings, *new.warnings], gaps)


def _causes(change: Change) -> tuple[str, ...]:
    """Return the kinds of cause that explain the change."""
    result = change.result
    if change.kind in (ChangeKind.GONE, ChangeKind.LOST_BITWISE):
        return ()
    return tuple(dict.fromkeys(cause.kind for cause in result.causes))


def _alike_lines(alike: Sequence[Change], every_case: bool) -> Iterator[str]:
    """Yield the lines for changes that differ only in their case."""
    members = sorted(alike, key=lambda change: ordinary_first(change.result))
    first = members[0]
    yield f"  {first.pair}: {first.what} ({plural(len(members), 'case')})"
    if first.how:
        yield f"    change: {first.how}"
    if _causes(first) and first.result.diagnosis:
        label = "was" if first.kind is ChangeKind.FIXED else "cause"
        yield f"    {label}: {first.result.diagnosis}"
    listed = members if every_case else members[:MOST_LISTED]
    yield from (f"    {change.result.id}" for change in listed)
    if len(listed) < len(members):
        yield f"    and {len(members) - len(listed):,} more; --all lists them"
    if first.kind not in _OF_THE_OLD_RESULT:
        yield f"    rerun: {first.run.rerun_command(first.result.impl, first.result.id)}"


def lines(old: Results, new: Results, diff: Diff, regressions: int, every_case: bool) -> Iterator[str]:
    """Yield what `clipcheck diff` prints."""
    for name, results in (("old", old), ("new", new)):
        yield f"{name}: {'; '.join(dict.fromkeys(environment(section.run) for section in results.sections))}"
    yield from diff.notes
    for kind in ChangeKind:
        alike: dict[tuple, list[Change]] = {}
        for change in diff.changes:
            if change.kind is kind:
                alike.setdefault((change.pair, change.what, _causes(change)), []).append(change)
        if alike:
            yield f"\n{kind}"
        for members in alike.values():
            yield from _alike_lines(members, every_case)
    yield f"\n{_verdict(diff, regressions)}"


def _verdict(diff: Diff, regressions: int) -> str:
    if regressions:
        text = f"{plural(regressions, 'case')} regressed."
    elif diff.gaps:
        text = "A regression cannot be ruled out."
    else:
        text = "No regression."
    text += f" {plural(diff.compared, 'case')} judged in both."
    if failing := diff.count(ChangeKind.NEWLY_FAILING):
        text += f" {plural(failing, 'case')} failed that the old run did not judge."
    if diff.gaps:
        text += f" {' '.join(diff.gaps)} Compare two whole runs."
    return text
