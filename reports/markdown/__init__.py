"""`report.md`: the report in brief, small enough for a GitHub step summary."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from clipcheck.reports import recorded, summary_text, tally, terms
from clipcheck.reports.advice import GroupedAdvice, advice_of
from clipcheck.reports.failures import DIAGNOSIS_FAILED, check_lines
from clipcheck.reports.findings import Finding, ranked_findings
from clipcheck.reports.markdown import comparisons
from clipcheck.reports.markdown.syntax import fenced, folded, glossary, prose, table, text
from clipcheck.reports.not_judged import Withheld, nothing_judged, withheld_from
from clipcheck.reports.reading import Results

MOST_BYTES = 1_000_000  # GitHub's limit is 1 MiB
_CUT = "\n\n*The rest is left out to keep this file small. The results file has everything.*\n"


def _counts(counts: Counter[str]) -> str:
    words = tally.in_words(counts) or "-"
    return f"**{words}**" if tally.is_red(counts) else words


def _findings(findings: Sequence[Finding]) -> Iterator[str]:
    for rank, members in itertools.groupby(findings, lambda finding: finding.rank):
        yield f"### {rank}"
        for finding in members:
            result = finding.example
            yield f"#### {prose(finding.heading)}"
            sentences = (result.diagnosis, finding.remark, finding.unlike_known, result.reason)
            yield from (prose(words) for words in sentences if words)
            layouts = ", ".join(f"{layout} ({count:,})" for layout, count in finding.layouts.items())
            yield prose(f"{finding.count}: {finding.norms} on {layouts}. {finding.other_placements}")
            yield fenced("\n".join([result.id, *check_lines(result), finding.rerun]))
            if used := terms.used_in([finding.heading, *sentences, *check_lines(result)]):
                yield glossary(used)
            if undiagnosed := finding.undiagnosed:
                traceback = fenced(undiagnosed.diagnosis_error.rstrip())
                yield folded(f"On {undiagnosed.id}, {DIAGNOSIS_FAILED}", traceback)


def _advice(advice: Sequence[GroupedAdvice]) -> Iterator[str]:
    for item in advice:
        yield f"### {prose(item.heading)}"
        yield prose(f"{item.record.sentence} Seen in {summary_text.plural(item.cases, 'case')}.")
        yield fenced(item.rerun)


def _implementations(groups: Sequence[tally.ImplResults]) -> str:
    rows = []
    for group in groups:
        cases = _counts(tally.count(group.results)) if group.is_judged else f"**{nothing_judged(group)}**"
        rows.append([text(group.label), cases, text(", ".join(group.files)) or "-"])
    return table(["implementation", "cases", "loaded from"], rows)


def _withheld(reasons: Sequence[Withheld]) -> str:
    rows = ([item.counted, prose(item.reason), prose(item.example.unlock), text(item.example.id)] for item in reasons)
    return table(["cases", "reason", "to have them judged", "for example"], rows)


def _matrix(group: tally.ImplResults) -> str:
    layouts, norms, cells = group.matrix()
    rows = ([text(layout), *(_counts(cells.get((layout, n), Counter())) for n in norms)] for layout in layouts)
    return table(["layout", *(text(tally.norm_title(norm)) for norm in norms)], rows)


def _jobs(group: tally.ImplResults) -> Iterator[str]:
    def cell(shown: recorded.Cell) -> str:
        return f"**{text(shown.text)}**" if shown.mood else text(shown.text)

    jobs = recorded.table_of(group)
    rows = ([text(row.label), *map(cell, row.cells)] for row in jobs.about_jobs)
    yield "## Recorded jobs"
    yield table(["", *(text(result.layout) for result in jobs.results)], rows)
    yield from (prose(note) for note in [*jobs.notes, *jobs.gaps])


def _blocks(results: Results) -> Iterator[str]:
    groups, repeats = tally.groups_of(results)
    yield "# clipcheck report"
    yield f"**{text(summary_text.verdict(results, groups))}**"
    yield from (f"> {text(notice)}" for notice in summary_text.notices(results, groups, repeats))
    if entries := summary_text.tight_entries(results):
        yield fenced(entries)
    findings, jobs = ranked_findings(groups), [group for group in groups if group.has_jobs]
    groups = [group for group in groups if not group.has_jobs]
    if groups or not jobs:
        yield _implementations(groups)
    if findings:
        yield "## Findings"
        yield "The worst comes first. Each shows its most ordinary case."
        yield from _findings(findings)
    for group in jobs:
        yield from _jobs(group)
    if advice := advice_of(groups):
        yield "## Advice"
        yield "None of this fails a case."
        yield from _advice(advice)
    if withheld := [(group, reasons) for group in groups if (reasons := withheld_from(group))]:
        yield "## Not judged"
        for group, reasons in withheld:
            yield folded(group.label, _withheld(reasons), len(withheld) <= 2 or not group.is_judged)
    if groups or not jobs:
        yield "## Conformance"
    for group in groups:
        if group.is_judged:
            yield folded(
                group.label, _matrix(group), len(groups) <= 2 and group.has_failures and not group.is_generated
            )
    yield from comparisons.blocks([*jobs, *groups])


def render(results: Results) -> str:
    """Return the whole of report.md, cut between blocks if it would be too large."""
    blocks: list[str] = []
    size = len(_CUT)
    for block in _blocks(results):
        size += len(block.encode(errors="replace")) + 2
        if size > MOST_BYTES:
            return "\n\n".join(blocks) + _CUT
        blocks.append(block)
    return "\n\n".join(blocks) + "\n"
