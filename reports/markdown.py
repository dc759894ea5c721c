"""`report.md`: the report in brief, small enough for a GitHub step summary."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from clipcheck.reports import parity, recorded, summary_text, tally
from clipcheck.reports.advice import Advice, advice_of
from clipcheck.reports.failures import DIAGNOSIS_FAILED, check_lines
from clipcheck.reports.findings import Finding, ranked_findings
from clipcheck.reports.not_judged import Withheld, nothing_judged, withheld_from
from clipcheck.reports.reading import Results

MOST_BYTES = 1_000_000  # GitHub's limit is 1 MiB
_MOST_PARAMS = 60
_CUT = "\n\n*The rest is left out to keep this file small. The results file has everything.*\n"


def text(value: object) -> str:
    """Escape a user's text so that it stays text, in a paragraph or in a table."""
    flat = " ".join(str(value).split())
    flat = flat.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|~$#!@]|(?<=:)/(?=/)|(?<=www)\.|^[-+=]|(?<=^\d)[.)])", r"\\\1", flat)


def prose(value: str) -> str:
    """Escape as `text` does, but keep a plain name in backticks as code."""
    parts = re.split(r"`([\w.]+)`", value)
    # The padding keeps the spaces beside a name, and keeps what follows a name from counting as the start of a line.
    pieces = [text(f"{parts[0]}x")[:-1]]
    for name, following in zip(parts[1::2], parts[2::2], strict=True):
        pieces += [f"`{name}`", text(f"x{following}x")[1:-1]]
    return "".join(pieces)


def fenced(code: str) -> str:
    """Return a code block whose fence is longer than any run of backticks in the code."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}\n{code}\n{fence}"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table of cells that are already escaped."""
    return "\n".join("| " + " | ".join(row) + " |" for row in [heads, ["---"] * len(heads), *rows])


def _counts(counts: Counter[str]) -> str:
    words = tally.in_words(counts) or "-"
    return f"**{words}**" if tally.is_red(counts) else words


def _number(value: float | None, digits: int = 9) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def _findings(findings: Sequence[Finding]) -> Iterator[str]:
    for rank, own in itertools.groupby(findings, lambda finding: finding.rank):
        yield f"### {rank}"
        for finding in own:
            result = finding.example
            yield f"#### {prose(finding.heading)}"
            sentences = (result.diagnosis, finding.remark, finding.unlike_known, result.reason)
            yield from (prose(words) for words in sentences if words)
            yield prose(f"{finding.count}: {finding.extent}. {finding.other_placements}")
            yield fenced("\n".join([result.id, *check_lines(result), finding.rerun]))
            if undiagnosed := finding.undiagnosed:
                traceback = fenced(undiagnosed.diagnosis_error.rstrip())
                yield _folded(f"On {undiagnosed.id}, {DIAGNOSIS_FAILED}", traceback)


def _advice(advice: Sequence[Advice]) -> Iterator[str]:
    for each in advice:
        yield f"### {prose(each.heading)}"
        yield prose(f"{each.record.sentence} Seen in {summary_text.plural(each.cases, 'case')}.")
        yield fenced(each.rerun)


def _implementations(groups: Sequence[tally.Group]) -> str:
    rows = []
    for group in groups:
        cases = _counts(tally.count(group.results)) if group.is_judged else f"**{nothing_judged(group)}**"
        rows.append([text(group.label), cases, text(", ".join(group.files)) or "-"])
    return table(["implementation", "cases", "loaded from"], rows)


def _withheld(reasons: Sequence[Withheld]) -> str:
    rows = ([each.counted, prose(each.reason), prose(each.example.unlock), text(each.example.id)] for each in reasons)
    return table(["cases", "reason", "to have them judged", "for example"], rows)


def _matrix(group: tally.Group) -> str:
    layouts, norms, cells = group.matrix()
    rows = ([text(layout), *(_counts(cells.get((layout, n), Counter())) for n in norms)] for layout in layouts)
    return table(["layout", *(text(tally.norm_title(norm)) for norm in norms)], rows)


def _parity(found: parity.Table) -> str:
    rows = [["one device", *(_number(value) for value in (found.norm, found.norm, found.coefficient)), "-"]]
    for row in found.rows:
        cells = [text(row.result.status)] * len(parity.COLUMNS)
        for i, (name, cell) in enumerate(row.cells.items()):
            shown = f"{_number(cell.value, 2 if name == 'grads' else 9)} ({cell.grade})"
            cells[i] = f"**{shown}**" if cell.differs else shown
        rows.append([text(row.placement), *cells])
    return table(["layout", *parity.COLUMNS.values()], rows)


def _jobs(group: tally.Group) -> Iterator[str]:
    def cell(own: recorded.Cell) -> str:
        return f"**{text(own.text)}**" if own.mood else text(own.text)

    found = recorded.table_of(group)
    rows = ([text(row.label), *map(cell, row.cells)] for row in found.rows(_MOST_PARAMS))
    yield "## Parameter × layout"
    yield table(["", *(text(result.layout) for result in found.results)], rows)
    yield recorded.LEGEND
    yield from (prose(note) for note in [*found.notes, *found.gaps])


def _folded(summary: str, body: str, is_open: bool = False) -> str:
    plain = summary.replace("&", "&amp;").replace("<", "&lt;").replace("\n", " ")
    tag = "<details open>" if is_open else "<details>"
    return f"{tag}<summary>{plain}</summary>\n\n{body}\n\n</details>"


def _blocks(results: Results) -> Iterator[str]:
    groups, repeats = tally.groups_of(results)
    yield "# clipcheck report"
    yield f"**{text(summary_text.verdict(results, groups))}**"
    yield from (f"> {text(notice)}" for notice in summary_text.notices(results, groups, repeats))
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
            yield _folded(group.label, _withheld(reasons), len(withheld) <= 2 or not group.is_judged)
    if groups or not jobs:
        yield "## Conformance"
    for group in groups:
        if group.is_judged:
            yield _folded(
                group.label, _matrix(group), len(groups) <= 2 and group.has_failures and not group.is_generated
            )
    if tables := [(group, found) for group in groups for found in parity.tables(group)]:
        yield "## Cross-placement parity"
        yield "The same logical gradients on every layout. Each cell shows the rank furthest from one device."
        for group, found in tables:
            different = sum(any(cell.differs for cell in row.cells.values()) for row in found.rows)
            note = f": {different} different" if different else ""
            yield _folded(f"{group.label}, {found.title}{note}", _parity(found))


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
