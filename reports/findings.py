"""Groups failures by cause, so that hundreds of red cases read as a few findings."""

from dataclasses import dataclass

from clipcheck.core.results import BAD, Result, Run
from clipcheck.reports import tally
from clipcheck.reports.cause_text import TITLES
from clipcheck.reports.summary_text import plural


@dataclass(frozen=True)
class Finding:
    group: tally.Group
    run: Run
    smallest: Result
    results: list[Result]

    @property
    def title(self) -> str:
        return TITLES.get(self.smallest.cause) or self.smallest.cause or f"Fails {', '.join(self.smallest.problems)}"

    @property
    def extent(self) -> str:
        """'12 cases: L2, L3 on fsdp2, fsdp4 and 3 more layouts'."""
        layouts = sorted({result.layout for result in self.results}, key=tally.layout_order)
        norms = sorted({result.norm for result in self.results}, key=tally.norm_order)
        more = f" and {plural(len(layouts) - 4, 'more layout')}" if len(layouts) > 4 else ""
        where = f"{', '.join(map(tally.norm_title, norms))} on {', '.join(layouts[:4])}{more}"
        return f"{plural(len(self.results), 'case')}: {where}"

    @property
    def rerun(self) -> str:
        return self.run.rerun_command(self.smallest.impl, self.smallest.id)


def smallest_first(result: Result) -> tuple:
    """Fewest ranks, planted before trained, then the plainest."""
    plain = (result.suite != "planted", result.dtype != "fp32", result.variant != "basic", len(result.features))
    ranks, axes, _ = tally.layout_order(result.layout)
    return result.suite == "trained", ranks, axes, "cp" in result.layout, result.layout, *plain, result.id


def findings_of(group: tally.Group) -> list[Finding]:
    """New findings first, the largest first."""
    kinds: dict[tuple, list[tuple[Run, Result]]] = {}
    for run, result in group.cases.values():
        if result.status in BAD:
            detail = tuple(result.problems) if result.cause in ("", "unexplained") else result.cause_detail
            kinds.setdefault((result.known, result.cause, detail), []).append((run, result))
    found = [
        Finding(group, *min(members, key=lambda member: smallest_first(member[1])), [result for _, result in members])
        for members in kinds.values()
    ]
    return sorted(found, key=lambda finding: (finding.smallest.known, -len(finding.results), finding.smallest.id))
