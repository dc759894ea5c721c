"""Summarises the cases that were unsupported or skipped, by reason."""

from typing import NamedTuple

from clipcheck.core.results import JUDGED, Result
from clipcheck.reports import tally
from clipcheck.reports.case_traits import ordinary_first

STATUS_WORDS = {"unsupported": "unsupported", "skip": "skipped"}


class Withheld(NamedTuple):
    """The cases of one implementation that were not judged for one reason."""

    results: list[Result]
    """The most ordinary comes first."""

    @property
    def example(self) -> Result:
        """Return the most ordinary of them."""
        return self.results[0]

    @property
    def cases(self) -> int:
        """Return how many there are."""
        return len(self.results)

    @property
    def counted(self) -> str:
        """Return words such as '12 unsupported'."""
        return f"{self.cases:,} {STATUS_WORDS[self.example.status]}"

    @property
    def reason(self) -> str:
        """Return why they were not judged, with a full stop."""
        return f"{self.example.reason.rstrip('. ') or 'no reason was recorded'}."


def withheld_from(group: tally.ImplResults) -> list[Withheld]:
    """Return what was not judged of an implementation, the commonest reason first."""
    reasons: dict[tuple[str, str, str], list[Result]] = {}
    for result in group.results:
        if result.status not in JUDGED:
            reasons.setdefault((result.status, result.reason, result.unlock), []).append(result)
    found = [Withheld(sorted(results, key=ordinary_first)) for results in reasons.values()]
    return sorted(found, key=lambda withheld: (-withheld.cases, withheld.reason))


def nothing_judged(group: tally.ImplResults) -> str:
    """Return what stands in place of the counts of an implementation that has no judged case."""
    if group.cases:
        return f"NOT JUDGED: {tally.in_words(tally.count(group.results))}"
    return "NOT JUDGED: no case was run"
