"""Groups failures by fault and ranks them by harm, so that hundreds of red cases read as a few findings."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from clipcheck.core.causes import CauseKind
from clipcheck.core.results import BAD, GENERATED, RECORDED, CauseRecord, Result, Run
from clipcheck.core.verdict import CheckName
from clipcheck.reports import cause_text, tally
from clipcheck.reports.case_traits import PassedCases, awkwardness, is_rare, ordinary_first
from clipcheck.reports.cause_text.phrases import axis_name, capitalised, listed, placement_words
from clipcheck.reports.fault_sites import FaultSite, FaultSites, Form
from clipcheck.reports.harm import Harm, harm_of
from clipcheck.reports.summary_text import plural

_COMMON_FORMS = (Form.ANY, Form.SPLIT_HERE, Form.SHARDED, Form.PLAIN)
_IN_ORDER_OF_A_STEP = {
    CheckName.COUNTED_ONCE: "the microbatches' weights",
    CheckName.TOKEN_WEIGHTS: "the tokens' weights",
    CheckName.SYNCED: "the gradients before the clip",
    CheckName.NORM: "the norm",
    CheckName.LOGGED: "the norm",
    CheckName.COEFFICIENT: "the clip coefficient",
    CheckName.GRADS: "the gradients that the optimizer gets",
    CheckName.PARITY: "the gradients that the optimizer gets",
    CheckName.UPDATE: "the update",
}


@dataclass(frozen=True)
class Finding:
    """The failures of one implementation that one fault gives.

    Its results are narrowed to that fault: their causes and their `diagnosis` speak of no other.
    """

    group: tally.ImplResults
    run: Run
    example: Result
    """The most ordinary of the cases that do the worst harm."""
    results: list[Result]
    site: FaultSite
    placements: list[str]
    """Every placement that its causes name, that of the most ordinary case first."""
    shared: str
    """What its cases share and some passed cases lack, as in 'only in 16 bits'. It may be empty."""
    place: int = 0
    """In a recorded job, how many of its causes come earlier in a step."""
    consequences: str = ""
    """In a recorded job, what else is wrong that its first fault would explain."""

    @property
    def harm(self) -> Harm:
        """Return the worst harm among its cases."""
        return harm_of(self.example)

    @property
    def rank(self) -> str:
        """Return the heading under which it stands with the findings that are as grave."""
        words = f"{self.harm.words}, on a rare input" if is_rare(self.example) else self.harm.words
        return f"Known: {words}" if self.example.known else capitalised(words)

    @property
    def title(self) -> str:
        """Return the kind of fault and its detail, with the placement and the axis if it depends on them."""
        result = self.example
        raised = next((rank.detail for rank in result.ranks if rank.state == "raised"), "")
        title = cause_text.title(result.cause, result.cause_detail, raised) or f"Fails {', '.join(result.problems)}"
        if self.site.form is not Form.ANY:
            title += f", {self.placements[0].partition(' on (')[0]}"
        return f"{title} along {axis_name(self.site.axis)}" if self.site.axis else title

    @property
    def fix(self) -> str:
        """Return what to change. The results of earlier releases do not say."""
        return self.example.causes[0].fix

    @property
    def where(self) -> str:
        """Return where a recorded job makes the call in question, if that is known."""
        return self.example.causes[0].site

    @property
    def heading(self) -> str:
        """Return the title, with the implementation or the recorded jobs."""
        owner = listed([result.layout for result in self.results]) if self.group.has_jobs else self.group.label
        return f"{owner}: {self.title}"

    @property
    def count(self) -> str:
        """Return the number of its cases and what they share, as in '12 cases, only in 16 bits'."""
        return ", ".join(filter(None, [plural(len(self.results), "case"), self.shared]))

    @property
    def layouts(self) -> dict[str, int]:
        """Return how many of its cases each layout has, the smallest layout first."""
        counts = Counter(result.layout for result in self.results)
        return {layout: counts[layout] for layout in sorted(counts, key=tally.layout_order)}

    @property
    def norms(self) -> str:
        """Return the norms of its cases, as in 'L2, L3'."""
        norms = sorted({result.norm for result in self.results}, key=tally.norm_order)
        return ", ".join(map(tally.norm_title, norms))

    @property
    def extent(self) -> str:
        """Return how far it reaches, as in 'L2, L3 on fsdp2, fsdp4 and 3 more layouts'."""
        layouts = list(self.layouts)
        more = f" and {plural(len(layouts) - 4, 'more layout')}" if len(layouts) > 4 else ""
        return f"{self.norms} on {', '.join(layouts[:4])}{more}"

    @property
    def other_placements(self) -> str:
        """Return a sentence on the placements that the title does not name, or nothing if there is only one."""
        if self.site.form is Form.ANY and len(self.placements) > 1:
            return f"Seen on {'; '.join(self.placements)}."
        return f"Also seen on {'; '.join(self.placements[1:])}." if self.placements[1:] else ""

    @property
    def remark(self) -> str:
        """Return what is left of a generated case after shrinking. Other cases have nothing to add."""
        return " ".join(self.example.notes) if self.example.suite == GENERATED else ""

    @property
    def rerun(self) -> str:
        """Return the command that runs the most ordinary case again."""
        return self.run.rerun_command(self.example.impl, self.example.id)

    @property
    def undiagnosed(self) -> Result | None:
        """Return the most ordinary of the results on which the diagnosis raised, if there is one."""
        return next((result for result in self.results if result.diagnosis_error), None)

    @property
    def unlike_known(self) -> str:
        """Return how the most ordinary of its cases that is listed as known differs from the listed failure."""
        return next((result.unlike_known for result in self.results if result.unlike_known), "")


class _FindingKey(NamedTuple):
    """What the failures of one finding have in common."""

    site: FaultSite
    known: bool
    detail: tuple[str, ...]
    """The cause's detail or, if no cause was found, the failed checks."""


class _Member(NamedTuple):
    """A failure, narrowed to those of its causes that are one fault."""

    run: Run
    result: Result
    causes: Sequence[CauseRecord]
    place: int
    consequences: str

    @property
    def simplest(self) -> Result:
        """The result as that of the simplest case that fails too. What else a combined case has is there by chance."""
        cause = self.causes[0]
        if not cause.simpler_case:
            return self.result
        dtype = cause.simpler_case.split("/")[3]
        return msgspec.structs.replace(self.result, id=cause.simpler_case, dtype=dtype, features=cause.simpler_features)

    @property
    def order(self) -> tuple:
        """Of two cases that are as ordinary, one that shows the fault along a single axis is the clearer.

        A case that fails only `parity` comes last, since its own layout may be right.
        """
        only_parity = list(self.result.problems) == [CheckName.PARITY]
        axes = min(len(cause.axes) for cause in self.causes)
        gravity = is_rare(self.result), harm_of(self.result)
        return only_parity, *gravity, awkwardness(self.result), axes, ordinary_first(self.result)


def _causes(result: Result) -> Sequence[CauseRecord]:
    """Return a failure's causes. If none was found, one without a kind stands in, so that it still makes a finding."""
    return result.causes or [CauseRecord(kind="", sentence=result.diagnosis or "")]


def _faults(result: Result) -> Sequence[CauseRecord]:
    """Return a failure's causes, without the differences that a job's first fault leaves unexplained."""
    first, *later = _causes(result)
    is_job = result.suite == RECORDED
    return [first, *(cause for cause in later if not (is_job and cause.kind == CauseKind.UNEXPLAINED))]


def _consequences(result: Result) -> str:
    """The earliest check of a step that fails is the fault itself."""
    later = list(dict.fromkeys(words for name, words in _IN_ORDER_OF_A_STEP.items() if name in result.failed))[1:]
    sentences = [cause.sentence for cause in _causes(result) if cause not in _faults(result)]
    if later and len(_faults(result)) == 1:
        sentences.insert(0, f"So these are wrong too: {listed(later, len(later))}.")
    return " ".join(sentences)


def _narrowed(run: Run, result: Result, causes: Sequence[CauseRecord]) -> _Member:
    is_job = result.suite == RECORDED
    place = _causes(result).index(causes[0]) if is_job else 0
    consequences = _consequences(result) if is_job and not place else ""
    causes = sorted(causes, key=lambda cause: len(cause.axes))
    first = causes[0]
    sentences = " ".join(cause.sentence for cause in causes if len(cause.axes) == len(first.axes))
    narrowed = msgspec.structs.replace(
        result, cause=first.kind, cause_detail=first.detail, causes=causes, diagnosis=sentences or None
    )
    return _Member(run, narrowed, causes, place, consequences)


def _finding(group: tally.ImplResults, site: FaultSite, members: Iterable[_Member], passed: PassedCases) -> Finding:
    ordered = sorted(members, key=lambda member: member.order)
    first, results = ordered[0], [member.result for member in ordered]
    placements = [placement_words(cause.placement) for member in ordered for cause in member.causes if cause.placement]
    shared = passed.contrast([member.simplest for member in ordered])
    return Finding(
        group,
        first.run,
        first.result,
        results,
        site,
        list(dict.fromkeys(placements)),
        shared,
        first.place,
        first.consequences,
    )


def _worst_first(finding: Finding) -> tuple:
    result = finding.example
    gravity = result.known, is_rare(result), finding.harm, finding.place, awkwardness(result)
    return *gravity, finding.site.form not in _COMMON_FORMS, -len(finding.results), result.id, finding.title


def findings_of(group: tally.ImplResults) -> list[Finding]:
    """Return an implementation's findings, the worst first. A failure counts under each of its faults."""
    return group.once(_findings)


def _findings(group: tally.ImplResults) -> list[Finding]:
    failures = [(run, result) for run, result in group.cases.values() if result.status in BAD]
    sites = FaultSites(_causes(result) for _, result in failures)
    members: dict[_FindingKey, list[_Member]] = {}
    for run, result in failures:
        faults: dict[_FindingKey, list[CauseRecord]] = {}
        for cause in _faults(result):
            detail = tuple(result.problems) if cause.kind in ("", "unexplained") else (cause.detail,)
            for site in sites.of(cause):
                faults.setdefault(_FindingKey(site, result.known, detail), []).append(cause)
        for fault, causes in faults.items():
            members.setdefault(fault, []).append(_narrowed(run, result, causes))
    passed = PassedCases(group.results if failures and not group.has_jobs else [])
    return sorted((_finding(group, fault.site, cases, passed) for fault, cases in members.items()), key=_worst_first)


def ranked_findings(groups: Iterable[tally.ImplResults]) -> list[Finding]:
    """Return the findings of all implementations: new before known, rare inputs last, and then by harm."""
    return sorted((finding for group in groups for finding in findings_of(group)), key=_worst_first)
