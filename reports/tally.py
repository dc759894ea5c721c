"""Counts results by implementation, layout and norm."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from clipcheck.core.memory import Remembering
from clipcheck.core.results import BAD, GENERATED, JUDGED, RECORDED, Result, Run
from clipcheck.reports.reading import Results

OUTCOMES = ("fail", "error", "hang", "crash", "known", "pass", "unsupported", "skip")
"""The outcomes, from the one that most needs attention to the one that least does."""
OTHER_NORMS = "other"


@dataclass
class ImplResults(Remembering):
    """One implementation in one environment."""

    label: str
    run: Run
    impl: str
    cases: dict[str, tuple[Run, Result]] = field(default_factory=dict)

    @property
    def results(self) -> list[Result]:
        """Return one result for each case."""
        return [result for _, result in self.cases.values()]

    @property
    def is_judged(self) -> bool:
        """Return whether any case was run to a verdict."""
        return any(result.status in JUDGED for result in self.results)

    @functools.cached_property
    def has_jobs(self) -> bool:
        """Return whether its cases are recorded jobs."""
        return any(result.suite == RECORDED for result in self.results)

    @property
    def is_generated(self) -> bool:
        """Return whether all its cases are generated. They lie on too many layouts for a table in plain text."""
        return all(result.suite == GENERATED for result in self.results)

    @property
    def was_stopped(self) -> bool:
        """Return whether cases were left out because the implementation kept timing out."""
        return any(result.is_left_out for result in self.results)

    @property
    def has_failures(self) -> bool:
        """Return whether any case failed, be it known or not."""
        return any(result.status in BAD for result in self.results)

    @property
    def files(self) -> list[str]:
        """Return the file that the implementation was loaded from, or several if the merged runs differ."""
        runs = [self.run, *(run for run, _ in self.cases.values())]
        return [file for file in dict.fromkeys(run.declared(self.impl).file for run in runs) if file]

    @property
    def shim(self) -> str | None:
        """Return what was changed so that the implementation could run, if anything was."""
        return self.run.declared(self.impl).shim

    def matrix(self) -> tuple[list[str], list[str], dict[tuple[str, str], Counter[str]]]:
        """Return the layouts, the norms, and the outcomes in each cell."""
        cells: dict[tuple[str, str], Counter[str]] = {}
        for result in self.results:
            cells.setdefault((result.layout, norm_column(result)), Counter())[result.outcome] += 1
        return (
            sorted({k[0] for k in cells}, key=layout_order),
            sorted({k[1] for k in cells}, key=norm_order),
            cells,
        )


def _environment(run: Run, impl: str) -> dict[str, str]:
    declared = run.declared(impl)
    torch = run.versions.get("torch", "")
    return {
        "version": "" if declared.package in ("torch", "clipcheck") else declared.version or "",
        "torch": f"torch {torch}" if torch else "",
        "target": f"{run.device}/{run.backend}",
        "nodes": f"{run.nodes} nodes" if run.nodes > 1 else "",
        "seed": f"seed {run.seed}",
        "bitwise": "bitwise" if run.bitwise else "",
    }


def natural_order(label: str) -> list[str]:
    """Return a sort key that puts 2.9 before 2.10."""
    return [part.zfill(9) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", label))]


def groups_of(results: Results) -> tuple[list[ImplResults], int]:
    """Return the groups, and how many results repeated a case. The worst repeat is kept, so none is hidden.

    An implementation that a run names has a group even if it got no case.
    """
    return results.once(_groups)


def _groups(results: Results) -> tuple[list[ImplResults], int]:
    groups: dict[tuple, ImplResults] = {}
    repeats = 0
    for section in results.sections:
        keys: dict[str, tuple] = {}
        for impl in dict.fromkeys([*section.run.impls, *(result.impl for result in section.results)]):
            keys[impl] = (impl, *_environment(section.run, impl).values())
            groups.setdefault(keys[impl], ImplResults(impl, section.run, impl))
        for result in section.results:
            cases = groups[keys[result.impl]].cases
            earlier = cases.get(result.id)
            repeats += earlier is not None
            if earlier is None or OUTCOMES.index(result.outcome) <= OUTCOMES.index(earlier[1].outcome):
                cases[result.id] = (section.run, result)
    for group in groups.values():
        setting = _environment(group.run, group.impl)
        peers = [_environment(peer.run, peer.impl) for peer in groups.values() if peer.impl == group.impl]
        differing = [text for key, text in setting.items() if key != "version" and len({p[key] for p in peers}) > 1]
        group.label = f"{group.impl} {setting['version']}".strip()
        if any(differing):
            group.label += f" ({', '.join(filter(None, differing))})"
    return sorted(groups.values(), key=lambda group: natural_order(group.label)), repeats


def count(results: Iterable[Result]) -> Counter[str]:
    """Count the results by outcome."""
    return Counter(result.outcome for result in results)


def in_words(counts: Counter[str]) -> str:
    """Return counts of outcomes as in '2 fail, 38 pass, 5 unsupported'."""
    return ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in OUTCOMES if counts[outcome])


def is_red(counts: Counter[str]) -> bool:
    """Return whether any failure is not a known one."""
    return any(counts[status] for status in BAD)


def layout_axes(layout: str) -> list[tuple[str, int]]:
    """Return the name and size of each axis in a layout such as 'fsdp2-tp2'. An audit's axes may have any names."""
    return [(axis, int(size)) for axis, size in re.findall(r"([a-z]+)(\d{1,9})", layout)]


@functools.lru_cache(maxsize=1024)
def layout_order(layout: str) -> tuple[int, int, str]:
    """Return a sort key that puts the fewest ranks first, and then the fewest axes."""
    ranks = math.prod(size for axis, size in layout_axes(layout) if axis != "ep")
    return ranks, layout.count("-"), layout


def norm_column(result: Result) -> str:
    """Return the norm under which a result is counted. Generated cases have hundreds, so most of those share one."""
    return OTHER_NORMS if result.suite == GENERATED and result.norm not in ("1", "2", "3", "inf") else result.norm


def norm_order(norm: str) -> tuple[float, str]:
    """Return a sort key that orders norms by their exponent."""
    try:
        return float(norm), norm
    except ValueError:
        return math.inf, norm


def norm_title(norm: str) -> str:
    """Return a norm's name as it is shown: 'L2' or 'inf'."""
    return norm if norm in ("inf", OTHER_NORMS) else f"L{norm}"
