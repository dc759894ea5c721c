"""What changed between two sets of results."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clipcheck.core.results import BAD, JUDGED, Result, Run
from clipcheck.core.verdict import BITWISE, BOUNDED
from clipcheck.reports import tally
from clipcheck.reports.findings import smallest_first
from clipcheck.reports.reading import Results
from clipcheck.reports.summary_text import environment, plural

BROKE, GONE, LOST_BITWISE, NEWLY_FAILING, FIXED = KINDS = (
    "Broke",
    "No longer run",
    "Lost bitwise parity",
    "Newly judged, and failing",
    "Fixed",
)
MOST_LISTED = 5


class Change(NamedTuple):
    kind: str
    pair: str
    what: str
    run: Run
    result: Result
    """The new result or, for what was fixed or has gone, the old one."""


@dataclass(frozen=True)
class Diff:
    changes: list[Change]
    compared: int
    notes: list[str]

    def regressions(self, bitwise: bool, allow_missing: bool) -> int:
        kinds = {BROKE, *[LOST_BITWISE] * bitwise, *[GONE] * (not allow_missing)}
        return len({(change.pair, change.result.id) for change in self.changes if change.kind in kinds})


def _pairs(olds: Sequence[tally.Group], news: Sequence[tally.Group]) -> Iterator[tuple[tally.Group | None, ...]]:
    """An implementation is compared with itself across versions. Where both sides hold several, labels must match."""
    for impl in dict.fromkeys(group.impl for group in (*olds, *news)):
        before, after = ({g.label: g for g in groups if g.impl == impl} for groups in (olds, news))
        if min(len(before), len(after)) == 1 and not before.keys() & after.keys():
            yield from itertools.product(before.values(), after.values())
        else:
            yield from ((before.get(label), after.get(label)) for label in before | after)


def _changes(old: Result | None, new: Result | None) -> Iterator[tuple[str, str]]:
    """Whether a failure is listed as known makes no difference: a regression stays one when it is recorded."""
    if old is None or old.status not in JUDGED:
        if new is not None and new.status in BAD:
            yield NEWLY_FAILING, ", ".join(new.problems)
    elif new is None or new.status not in JUDGED:
        yield GONE, f"{new.status}: {new.reason}" if new else "missing from the new results"
    else:
        # A case that raised had nothing checked, so a wrong value in its place is not known to be new.
        if worse := [name for name in new.problems if name not in old.problems]:
            yield BROKE if old.status in ("pass", "fail") or new.status != "fail" else NEWLY_FAILING, ", ".join(worse)
        if new.status in ("pass", "fail") and (better := [name for name in old.problems if name not in new.problems]):
            yield FIXED, ", ".join(better)
        were_bitwise = [name for name in new.checks if old.check(name).grade == BITWISE]
        if lost := [name for name in were_bitwise if new.check(name).grade == BOUNDED]:
            yield LOST_BITWISE, ", ".join(lost)


def compare(old: Results, new: Results) -> Diff:
    changes, compared, notes = [], 0, []
    for before, after in _pairs(tally.groups_of(old)[0], tally.groups_of(new)[0]):
        pair = " to ".join(dict.fromkeys(group.label for group in (before, after) if group))
        olds, news = (group.cases if group else {} for group in (before, after))
        if before and after and before.run.seed != after.run.seed:
            notes.append(f"{pair}: the seeds differ, so the gradients do, and grades may too.")
        for case_id in olds | news:
            was, now = (cases[case_id][1] if case_id in cases else None for cases in (olds, news))
            compared += bool(was and now and was.status in JUDGED and now.status in JUDGED)
            for kind, what in _changes(was, now):
                changes.append(Change(kind, pair, what, *(olds if kind in (FIXED, GONE) else news)[case_id]))
    for name, results in (("old", old), ("new", new)):
        notes += results.warnings + [f"The {name} run was cut short, so cases are missing."] * results.cut_short
    return Diff(changes, compared, notes)


def lines(old: Results, new: Results, diff: Diff, regressions: int, every_case: bool) -> Iterator[str]:
    for name, results in (("old", old), ("new", new)):
        yield f"{name}: {'; '.join(dict.fromkeys(environment(section.run) for section in results.sections))}"
    yield from diff.notes
    for kind in KINDS:
        alike: dict[tuple[str, str, str], list[Change]] = {}
        for change in (change for change in diff.changes if change.kind == kind):
            cause = change.result.cause if kind not in (GONE, LOST_BITWISE) else ""
            alike.setdefault((change.pair, change.what, cause), []).append(change)
        if alike:
            yield f"\n{kind}"
        for (pair, what, cause), members in alike.items():
            members.sort(key=lambda change: smallest_first(change.result))
            first, listed = members[0], members if every_case else members[:MOST_LISTED]
            yield f"  {pair}: {what} ({plural(len(members), 'case')})"
            if cause and first.result.diagnosis:
                yield f"    {'was' if kind == FIXED else 'cause'}: {first.result.diagnosis}"
            yield from (f"    {change.result.id}" for change in listed)
            if len(listed) < len(members):
                yield f"    and {len(members) - len(listed):,} more; --all lists them"
            if kind not in (FIXED, GONE):
                yield f"    rerun: {first.run.rerun_command(first.result.impl, first.result.id)}"
    verdict = f"{plural(regressions, 'case')} regressed" if regressions else "No regression"
    yield f"\n{verdict}. {plural(diff.compared, 'case')} judged in both."
