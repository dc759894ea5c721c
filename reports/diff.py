"""What changed between two sets of results."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from clipcheck.core.results import BAD, JUDGED, Result, Run
from clipcheck.core.verdict import BITWISE, BOUNDED
from clipcheck.reports import tally
from clipcheck.reports.findings import smallest_first
from clipcheck.reports.reading import Results
from clipcheck.reports.summary_text import environment, plural

MOST_LISTED = 5


class ChangeKind(StrEnum):
    """The ways in which a case can change, in the order in which they are listed. The values are their headings."""

    BROKE = "Broke"
    GONE = "No longer run"
    LOST_BITWISE = "Lost bitwise parity"
    NEWLY_FAILING = "Newly judged, and failing"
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


@dataclass(frozen=True)
class Diff:
    """All the changes between two sets of results, and how many cases were judged in both."""

    changes: list[Change]
    compared: int
    notes: list[str]

    def regressions(self, bitwise: bool, allow_missing: bool) -> int:
        """Return how many cases got worse."""
        kinds = {ChangeKind.BROKE}
        if bitwise:
            kinds.add(ChangeKind.LOST_BITWISE)
        if not allow_missing:
            kinds.add(ChangeKind.GONE)
        return len({(change.pair, change.result.id) for change in self.changes if change.kind in kinds})


def _pairs(olds: Sequence[tally.Group], news: Sequence[tally.Group]) -> Iterator[tuple[tally.Group | None, ...]]:
    """Pair each implementation with itself across versions. Where both sides hold several, labels must match."""
    for impl in dict.fromkeys(group.impl for group in (*olds, *news)):
        before, after = ({g.label: g for g in groups if g.impl == impl} for groups in (olds, news))
        if min(len(before), len(after)) == 1 and not before.keys() & after.keys():
            yield from itertools.product(before.values(), after.values())
        else:
            yield from ((before.get(label), after.get(label)) for label in before | after)


def _changes(old: Result | None, new: Result | None) -> Iterator[tuple[ChangeKind, str]]:
    """Yield how one case changed. A regression stays one even if the failure is listed as known."""
    if old is None or old.status not in JUDGED:
        if new is not None and new.status in BAD:
            yield ChangeKind.NEWLY_FAILING, ", ".join(new.problems)
        return
    if new is None or new.status not in JUDGED:
        yield ChangeKind.GONE, f"{new.status}: {new.reason}" if new else "missing from the new results"
        return
    if worse := [name for name in new.problems if name not in old.problems]:
        # A case that raised had nothing checked, so a wrong value in its place is not known to be new.
        may_be_old = old.status not in _CHECKED and new.status == "fail"
        yield ChangeKind.NEWLY_FAILING if may_be_old else ChangeKind.BROKE, ", ".join(worse)
    better = [name for name in old.problems if name not in new.problems]
    if better and new.status in _CHECKED:
        yield ChangeKind.FIXED, ", ".join(better)
    were_bitwise = [name for name in new.checks if old.check(name).grade == BITWISE]
    if lost := [name for name in were_bitwise if new.check(name).grade == BOUNDED]:
        yield ChangeKind.LOST_BITWISE, ", ".join(lost)


def compare(old: Results, new: Results) -> Diff:
    """Return what changed, case by case."""
    changes, compared, notes = [], 0, []
    for before, after in _pairs(tally.groups_of(old)[0], tally.groups_of(new)[0]):
        pair = " to ".join(dict.fromkeys(group.label for group in (before, after) if group))
        olds, news = (group.cases if group else {} for group in (before, after))
        if before and after and before.run.seed != after.run.seed:
            notes.append(f"{pair}: the seeds differ, so the gradients do, and grades may too.")
        for case_id in olds | news:
            was, now = (cases[case_id][1] if case_id in cases else None for cases in (olds, news))
            if was and now and was.status in JUDGED and now.status in JUDGED:
                compared += 1
            for kind, what in _changes(was, now):
                run, result = olds[case_id] if kind in _OF_THE_OLD_RESULT else news[case_id]
                changes.append(Change(kind, pair, what, run, result))
    for name, results in (("old", old), ("new", new)):
        notes += results.warnings
        if results.cut_short:
            notes.append(f"The {name} run was cut short, so cases are missing.")
    return Diff(changes, compared, notes)


def _causes(change: Change) -> tuple[str, ...]:
    """Return the kinds of cause that explain the change."""
    result = change.result
    if change.kind in (ChangeKind.GONE, ChangeKind.LOST_BITWISE) or not result.cause:
        return ()
    return tuple(cause.kind for cause in result.causes) or (result.cause,)


def _alike_lines(alike: Sequence[Change], every_case: bool) -> Iterator[str]:
    """Yield the lines for changes that differ only in their case."""
    members = sorted(alike, key=lambda change: smallest_first(change.result))
    first = members[0]
    yield f"  {first.pair}: {first.what} ({plural(len(members), 'case')})"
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
    verdict = f"{plural(regressions, 'case')} regressed" if regressions else "No regression"
    yield f"\n{verdict}. {plural(diff.compared, 'case')} judged in both."
