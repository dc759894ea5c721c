"""How an entry holds under a seed other than the one that it was recorded with.

Other gradients give the same fault another size. So ranges reach 8 times as far each way, in the logarithm for factors.
For a miscounted parameter, whose share of the norm the seed decides, they reach 64 times as far, but not past its
count.

The seed also decides where the largest element lies, and which way a sum rounds. So an entry for a miscount or a
rounding fault also covers the other checks that follow from a wrong norm. If it names the parameters or their
placement, it covers unlisted cases on the layouts that it lists: those names and the count come from probes that no
seed changes.
"""

import dataclasses
from collections.abc import Iterable

from clipcheck.core.causes import CauseKind
from clipcheck.core.results import Run
from clipcheck.core.verdict import CheckName
from clipcheck.known import sizes
from clipcheck.known.cause_patterns import COUNTING, ROUNDING
from clipcheck.known.entries import Entry

_SPREAD = 8
"""Other data makes one fault up to this many times larger or smaller. The catalogue's faults vary by up to 6.4."""
_SPREAD_OF_A_SHARE = 64
"""A planted value is from 1 to 8, so one small parameter's share of the squares varies by this much."""
_MEASURED = 1.1
"""A count and a factor are measured, in 16 bits at worst."""
_FROM_A_WRONG_NORM = (
    *(CheckName.NORM, CheckName.LOGGED, CheckName.RANKS_AGREE, CheckName.COEFFICIENT),
    *(CheckName.GRADS, CheckName.REPLICAS_AGREE, CheckName.PARITY, CheckName.TRAJECTORY),
)


def depends_on_chance(entry: Entry, run: Run) -> bool:
    """Return whether the run has another seed, and the seed decides which cases and checks the fault reaches."""
    return entry.seed not in (None, run.seed) and entry.has_cause(COUNTING | ROUNDING)


def on_listed_cases(entry: Entry, run: Run) -> Entry:
    """Return the entry as it holds, under the run's seed, for the cases that it lists."""
    if entry.seed in (None, run.seed):
        return entry
    if depends_on_chance(entry, run):
        entry = dataclasses.replace(entry, checks=tuple(dict.fromkeys((*entry.checks, *_FROM_A_WRONG_NORM))))
    if entry.has_cause(ROUNDING):
        return entry
    spread = _SPREAD_OF_A_SHARE if entry.has_cause(COUNTING) else _SPREAD
    factors = {
        check: _at_most_counted(entry, sizes.widen_factors(span, spread)) for check, span in entry.factors.items()
    }
    errors = {check: sizes.widen_errors(span, spread) for check, span in entry.errors.items()}
    return dataclasses.replace(entry, factors=factors, errors=errors)


def _at_most_counted(entry: Entry, factors: sizes.Range) -> sizes.Range:
    """However large its share, a parameter that is counted k times makes the norm at most k times too large."""
    if not entry.causes or any(cause.kind != CauseKind.OVER_COUNTED or not cause.factor for cause in entry.causes):
        return factors
    most = _MEASURED * max(cause.factor or 1.0 for cause in entry.causes)
    return sizes.Range(max(factors.least, 1 / most), min(factors.most, most))


def on_other_cases(entries: Iterable[Entry], run: Run) -> list[Entry]:
    """Return the entries whose faults may reach, under the run's seed, a case that passed under their own.

    They reach only the layouts that they list, and are no larger there than on the listed cases. A miscount must be
    pinned to its parameters or their placement.
    """
    reaching = []
    for entry in entries:
        is_pinned = all(cause.kind not in COUNTING or cause.placement or cause.parameters for cause in entry.causes)
        if not depends_on_chance(entry, run) or not is_pinned or entry.is_loose:
            continue
        entry = on_listed_cases(entry, run)
        layouts = dict.fromkeys(case.split("/")[1] for case in entry.cases if "/" in case)
        reaching.append(
            dataclasses.replace(
                entry,
                cases=tuple(f"*/{layout}/*" for layout in layouts),
                factors={check: sizes.spanning([span, sizes.Range(1, 1)]) for check, span in entry.factors.items()},
                errors={check: sizes.Range(0, span.most) for check, span in entry.errors.items()},
            )
        )
    return reaching
