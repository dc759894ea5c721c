"""Groups failures by cause, so that hundreds of red cases read as a few findings."""

from dataclasses import dataclass

import msgspec

from clipcheck.core.results import BAD, Result, Run
from clipcheck.reports import tally
from clipcheck.reports.cause_text import TITLES
from clipcheck.reports.summary_text import plural


@dataclass(frozen=True)
class Finding:
    """The failures of one implementation that share a cause.

    Its results are narrowed to that cause: their `cause`, `cause_detail` and `diagnosis` speak of no other.
    """

    group: tally.Group
    run: Run
    smallest: Result
    results: list[Result]

    @property
    def title(self) -> str:
        return TITLES.get(self.smallest.cause) or self.smallest.cause or f"Fails {', '.join(self.smallest.problems)}"

    @property
    def extent(self) -> str:
        """Return how far the finding reaches, as in '12 cases: L2, L3 on fsdp2, fsdp4 and 3 more layouts'."""
        layouts = sorted({result.layout for result in self.results}, key=tally.layout_order)
        norms = sorted({result.norm for result in self.results}, key=tally.norm_order)
        more = f" and {plural(len(layouts) - 4, 'more layout')}" if len(layouts) > 4 else ""
        where = f"{', '.join(map(tally.norm_title, norms))} on {', '.join(layouts[:4])}{more}"
        return f"{plural(len(self.results), 'case')}: {where}"

    @property
    def rerun(self) -> str:
        """Return the command that runs the smallest case again."""
        return self.run.rerun_command(self.smallest.impl, self.smallest.id)

    @property
    def heading(self) -> str:
        """Return the title, with the implementation and whether the failure is known."""
        heading = f"{self.group.label}: {self.title}"
        return f"{heading} (known)" if self.smallest.known else heading

    @property
    def undiagnosed(self) -> Result | None:
        """Return the smallest of the results on which the diagnosis raised, if there is one."""
        return min((result for result in self.results if result.diagnosis_error), key=smallest_first, default=None)


def smallest_first(result: Result) -> tuple:
    """Return a sort key that puts planted cases before trained ones, then the fewest ranks, then the plainest."""
    plain = (result.suite != "planted", result.dtype != "fp32", result.variant != "basic", len(result.features))
    ranks, axes, _ = tally.layout_order(result.layout)
    return result.suite == "trained", ranks, axes, "cp" in result.layout, result.layout, *plain, result.id


def _by_cause(result: Result) -> list[Result]:
    """Return a copy of the result for each of its causes, or the result itself if it lists none."""
    sentences: dict[tuple[str, str], list[str]] = {}
    for cause in result.causes:
        sentences.setdefault((cause.kind, cause.detail), []).append(cause.sentence)
    narrowed = [
        msgspec.structs.replace(result, cause=kind, cause_detail=detail, diagnosis=" ".join(own))
        for (kind, detail), own in sentences.items()
    ]
    return narrowed or [result]


def findings_of(group: tally.Group) -> list[Finding]:
    """Return the findings, new before known and the largest first. A failure counts under each of its causes."""
    kinds: dict[tuple, list[tuple[Run, Result]]] = {}
    for run, whole in group.cases.values():
        if whole.status not in BAD:
            continue
        for result in _by_cause(whole):
            detail = tuple(result.problems) if result.cause in ("", "unexplained") else result.cause_detail
            kinds.setdefault((result.known, result.cause, detail), []).append((run, result))
    found = [
        Finding(group, *min(members, key=lambda member: smallest_first(member[1])), [result for _, result in members])
        for members in kinds.values()
    ]
    return sorted(found, key=lambda finding: (finding.smallest.known, -len(finding.results), finding.smallest.id))
