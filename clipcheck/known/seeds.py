"""How an entry holds under a seed other than the one that it was recorded with."""

import dataclasses
from collections.abc import Iterable

from clipcheck.core.results import Run
from clipcheck.core.verdict import CHECKS
from clipcheck.known import sizes
from clipcheck.known.cause_patterns import COUNTING, ROUNDING
from clipcheck.known.entries import Entry

_SPREAD = 8
"""Other data makes one fault up to this many times larger or smaller. The catalogue's faults vary by up to 6.4."""
_SPREAD_OF_A_SHARE = 64
"""A planted value is from 1 to 8, so one small parameter's share of the squares varies by this much."""


def depends_on_chance(entry: Entry, run: Run) -> bool:
    """Return whether the run has another seed, and the seed decides which cases and checks the fault reaches."""
    return entry.seed not in (None, run.seed) and entry.has_cause(COUNTING | ROUNDING)


def on_listed_cases(entry: Entry, run: Run) -> Entry:
    """Return the entry as it holds, under the run's seed, for the cases that it lists."""
    if entry.seed in (None, run.seed):
        return entry
    if depends_on_chance(entry, run):
        entry = dataclasses.replace(entry, checks=CHECKS)
    if entry.has_cause(ROUNDING):
        return entry
    spread = _SPREAD_OF_A_SHARE if entry.has_cause(COUNTING) else _SPREAD
    return dataclasses.replace(
        entry,
        factors={check: sizes.widen_factors(each, spread) for check, each in entry.factors.items()},
        errors={check: sizes.widen_errors(each, spread) for check, each in entry.errors.items()},
    )


def on_other_cases(entries: Iterable[Entry], run: Run) -> list[Entry]:
    """Return the entries whose faults may reach, under the run's seed, a case that passed under their own.

    How far a miscounted norm is off depends on the case, so only the limit of a rounding fault still holds.
    """
    reaching = [on_listed_cases(entry, run) for entry in entries if depends_on_chance(entry, run)]
    return [each if each.has_cause(ROUNDING) else dataclasses.replace(each, factors={}, errors={}) for each in reaching]
