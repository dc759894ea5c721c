"""Groups advice, which fails nothing, by implementation and kind."""

from collections.abc import Iterable
from typing import NamedTuple

from clipcheck.core.results import AdviceRecord, Result, Run
from clipcheck.reports import tally
from clipcheck.reports.case_traits import awkwardness, ordinary_first


class GroupedAdvice(NamedTuple):
    """One kind of advice for one implementation, as its most ordinary case gave it."""

    group: tally.ImplResults
    run: Run
    example: Result
    record: AdviceRecord
    results: list[Result]
    """All the cases that gave it, the most ordinary first."""

    @property
    def cases(self) -> int:
        """Return how many cases gave it."""
        return len(self.results)

    @property
    def title(self) -> str:
        """Return the record's title, or its kind if it has none."""
        return self.record.title or self.record.kind

    @property
    def heading(self) -> str:
        """Return the title, with the implementation."""
        return f"{self.group.label}: {self.title}"

    @property
    def rerun(self) -> str:
        """Return the command that runs the example again."""
        return self.run.rerun_command(self.example.impl, self.example.id)


def advice_of(groups: Iterable[tally.ImplResults]) -> list[GroupedAdvice]:
    """Return the advice for all implementations, that on ordinary inputs first."""
    grouped = []
    for group in groups:
        kinds: dict[str, list[tuple[Run, Result, AdviceRecord]]] = {}
        for run, result in group.cases.values():
            for record in result.advice:
                kinds.setdefault(record.kind, []).append((run, result, record))
        for members in kinds.values():
            members.sort(key=lambda member: ordinary_first(member[1]))
            results = {result.id: result for _, result, _ in members}
            grouped.append(GroupedAdvice(group, *members[0], results=list(results.values())))
    return sorted(grouped, key=lambda advice: (awkwardness(advice.example), -advice.cases, advice.heading))
