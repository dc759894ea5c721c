"""`report.md`: the report in brief, small enough for a comment on a pull request."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clipcheck.reports import recorded, summary_text, tally, terms
from clipcheck.reports.advice import GroupedAdvice, advice_of
from clipcheck.reports.failures import DIAGNOSIS_FAILED, check_lines
from clipcheck.reports.findings import Finding, ranked_findings
from clipcheck.reports.markdown import comparisons
from clipcheck.reports.markdown.syntax import fenced, folded, glossary, prose, table, text
from clipcheck.reports.not_judged import Withheld, nothing_judged, withheld_from
from clipcheck.reports.reading import Results

MOST_CHARACTERS = 65_536  # GitHub's limit for a comment
_CUT = "*More is left out here to keep this short. report.html has everything.*"
_LONGEST_TEXT, _MOST_ROWS = 2000, 60


class _Section(NamedTuple):
    """Blocks of which the last are dropped first."""

    share: float
    """Of the whole file, it is sure of so much. What others leave goes to the earliest."""
    blocks: list[str]


def _cut(words: str) -> str:
    return words if len(words) <= _LONGEST_TEXT else f"{words[:_LONGEST_TEXT]} ..."


def _counts(counts: Counter[str]) -> str:
    words = tally.in_words(counts) or "-"
    return f"**{words}**" if tally.is_red(counts) else words


def _finding(finding: Finding) -> Iterator[str]:
    result = finding.example
    yield f"#### {prose(_cut(finding.heading))}"
    sentences = (result.diagnosis, finding.remark, finding.unlike_known, result.reason, finding.consequences)
    yield from (prose(_cut(words)) for words in sentences if words)
    if not finding.group.has_jobs:
        layouts = ", ".join(f"{layout} ({count:,})" for layout, count in finding.layouts.items())
        yield prose(_cut(f"{finding.count}: {finding.norms} on {layouts}. {finding.other_placements}"))
    yield fenced("\n".join([_cut("\n".join([result.id, *check_lines(result)])), _cut(finding.rerun)]))
    if used := terms.used_in([finding.heading, *sentences, *check_lines(result)]):
        yield glossary(used)
    if undiagnosed := finding.undiagnosed:
        traceback = fenced(undiagnosed.diagnosis_error.rstrip()[-_LONGEST_TEXT:])
        yield folded(_cut(f"On {undiagnosed.id}, {DIAGNOSIS_FAILED}"), traceback)
    if finding.where:
        yield prose(_cut(finding.where))
    if finding.fix:
        yield f"**Fix:** {prose(_cut(finding.fix))}"


def _findings(findings: Sequence[Finding]) -> Iterator[str]:
    """Each finding is one block, so that none is cut before its fix."""
    headings, rank = ["## Findings", "The worst comes first. Each shows its most ordinary case."], ""
    for finding in findings:
        if finding.rank != rank:
            rank = finding.rank
            headings.append(f"### {rank}")
        yield "\n\n".join([*headings, *_finding(finding)])
        headings = []


def _advice(advice: Sequence[GroupedAdvice]) -> Iterator[str]:
    if advice:
        yield "## Advice\n\nNone of this fails a case."
    for item in advice:
        seen = f"{item.record.sentence} Seen in {summary_text.plural(item.cases, 'case')}."
        yield "\n\n".join([f"### {prose(item.heading)}", prose(seen), fenced(item.rerun)])


def _some_rows(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rest = f"\n\nreport.html has {len(rows) - _MOST_ROWS:,} more." if len(rows) > _MOST_ROWS else ""
    return table(heads, rows[:_MOST_ROWS]) + rest


def _implementations(groups: Sequence[tally.ImplResults]) -> str:
    rows = []
    for group in sorted(groups, key=lambda group: group.is_judged and not tally.is_red(tally.count(group.results))):
        cases = _counts(tally.count(group.results)) if group.is_judged else f"**{nothing_judged(group)}**"
        rows.append([text(group.label), cases, text(", ".join(group.files)) or "-"])
    return _some_rows(["implementation", "cases", "loaded from"], rows)


def _withheld(reasons: Sequence[Withheld]) -> str:
    rows = [[item.counted, prose(item.reason), prose(item.example.unlock), text(item.example.id)] for item in reasons]
    return _some_rows(["cases", "reason", "to have them judged", "for example"], rows)


def _matrix(group: tally.ImplResults) -> str:
    layouts, norms, cells = group.matrix()
    rows = [[text(layout), *(_counts(cells.get((layout, n), Counter())) for n in norms)] for layout in layouts]
    return _some_rows(["layout", *(text(tally.norm_title(norm)) for norm in norms)], rows)


def _jobs(group: tally.ImplResults) -> Iterator[str]:
    def cell(shown: recorded.Cell) -> str:
        return f"**{text(shown.text)}**" if shown.mood else text(shown.text)

    jobs = recorded.table_of(group)
    rows = ([text(row.label), *map(cell, row.cells)] for row in jobs.about_jobs)
    yield "## Recorded jobs"
    yield table(["", *(text(result.layout) for result in jobs.results)], rows)
    yield from (prose(note) for note in [*(f"Not judged: {gap}" for gap in jobs.gaps), *jobs.checked, *jobs.caveats])


def _not_judged(groups: Sequence[tally.ImplResults]) -> Iterator[str]:
    withheld = [(group, reasons) for group in groups if (reasons := withheld_from(group))]
    if withheld:
        yield "## Not judged"
    for group, reasons in withheld:
        yield folded(group.label, _withheld(reasons), len(withheld) <= 2 or not group.is_judged)


def _conformance(groups: Sequence[tally.ImplResults]) -> Iterator[str]:
    if groups:
        yield "## Conformance"
    for group in groups:
        if group.is_judged:
            is_open = len(groups) <= 2 and group.has_failures and not group.is_generated
            yield folded(group.label, _matrix(group), is_open)


def _sections(results: Results) -> list[_Section]:
    groups, repeats = tally.groups_of(results)
    jobs, suites = [group for group in groups if group.has_jobs], [group for group in groups if not group.has_jobs]
    notices = [f"> {text(_cut(notice))}" for notice in summary_text.notices(results, groups, repeats)]
    if entries := summary_text.tight_entries(results):
        notices.append(fenced(entries))
    return [
        _Section(0.16, ["# clipcheck report", f"**{text(_cut(summary_text.verdict(results, groups)))}**"]),
        _Section(0.05, notices),
        _Section(0.10, [_implementations(suites)] if suites else []),
        _Section(0.45, list(_findings(ranked_findings(groups)))),
        _Section(0.06, [block for group in jobs for block in _jobs(group)]),
        _Section(0.02, list(_advice(advice_of(suites)))),
        _Section(0.10, list(_not_judged(suites))),
        _Section(0.00, list(_conformance(suites))),
        _Section(0.06, list(comparisons.blocks([*jobs, *suites]))),
    ]


def _size(blocks: Sequence[str]) -> int:
    return sum(len(block) + 2 for block in blocks)


def _fitting(blocks: Sequence[str], room: float) -> list[str]:
    sizes = list(itertools.accumulate(len(block) + 2 for block in blocks))
    return list(blocks[: bisect.bisect_right(sizes, room)])


def render(results: Results) -> str:
    """Return the whole of report.md. A section that is too long is cut between blocks, and says so."""
    sections = _sections(results)
    room = MOST_CHARACTERS - len(sections) * _size([_CUT])
    kept = [_fitting(section.blocks, section.share * room) for section in sections]
    blocks = []
    for number, section in enumerate(sections):
        kept[number] = _fitting(section.blocks, room - sum(map(_size, kept)) + _size(kept[number]))
        blocks += kept[number] if len(kept[number]) == len(section.blocks) else [*kept[number], _CUT]
    return "\n\n".join(blocks) + "\n"
