"""Derives from failures the entries that cover them, and as little else as the seed allows."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

from clipcheck.core.causes import CauseKind
from clipcheck.core.results import GENERATED, CauseRecord, Result, Run
from clipcheck.known import sizes
from clipcheck.known.cause_patterns import COUNTING, ROUNDING, CausePattern, without_line_numbers
from clipcheck.known.entries import Entry

_OF_THE_STEP = frozenset(
    {
        CauseKind.GRADIENT_FACTOR,
        CauseKind.NEVER_SUMMED,
        CauseKind.STRAY_GRADIENT,
        CauseKind.LOST_GRADIENT,
        CauseKind.UPDATE_FACTOR,
    }
)
"""As with a counting cause, the parameters, axes and factor of these belong to the fault, and not to the data."""


def entry_for(run: Run, result: Result, reason: str = "") -> Entry:
    """Return the entry for one failure."""
    causes = tuple(dict.fromkeys(map(_pattern, result.causes)))
    kinds = {cause.kind for cause in causes}
    if result.failed and result.only_first_cause:
        causes = ()  # a wrong value may have had others
    factors, errors = {}, {}
    for check in result.failed:
        factor, error = sizes.factor_of(result, check), sizes.error_of(result, check)
        if error is None or CauseKind.NOT_BITWISE in kinds:
            continue
        if kinds and kinds <= ROUNDING:
            errors[check] = sizes.up_to_rounding(error)
        elif factor is not None and factor != 1:
            factors[check] = sizes.around_factor(factor)
        else:
            errors[check] = sizes.around_error(error)
    seed = run.seed if result.failed and result.suite != GENERATED else None  # such an id holds its own values
    problems = tuple(result.problems)
    return Entry(
        (result.impl,), (result.id,), problems, reason, causes=causes, factors=factors, errors=errors, seed=seed
    )


def _pattern(cause: CauseRecord) -> CausePattern:
    pattern = CausePattern(cause.kind, cause.exception, without_line_numbers(cause.detail), cause.form)
    if cause.kind == CauseKind.UNEVEN:
        return dataclasses.replace(pattern, parameters=tuple(cause.parameters))
    if cause.kind not in COUNTING | _OF_THE_STEP:
        return pattern
    factor = None if cause.factor is None or math.isnan(cause.factor) else float(f"{cause.factor:.3g}")
    return dataclasses.replace(
        pattern, placement=cause.placement, axes=tuple(cause.axes), factor=factor, parameters=tuple(cause.parameters)
    )


def merged(entries: Iterable[Entry]) -> list[Entry]:
    """Return one entry for each set that differs only in its cases, its parameters and a little in its sizes."""
    alike: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        causes = tuple(cause.without_parameters() for cause in entry.causes)
        magnitudes = (_magnitudes(entry.factors, 1), _magnitudes(entry.errors, 0))
        alike.setdefault((entry.impl, entry.checks, entry.reason, entry.seed, causes, magnitudes), []).append(entry)
    return [_joined(members) for members in alike.values()]


def _magnitudes(ranges: Mapping[str, sizes.Range], right: float) -> Hashable:
    """Return the direction of each range from the right value, and its distance as a power of ten."""
    misses = {check: span.most - right for check, span in ranges.items()}
    return tuple(
        (
            check,
            miss > 0,
            ranges[check].most == 0,
            math.floor(math.log10(abs(miss))) if 0 < abs(miss) < math.inf else miss,
        )
        for check, miss in misses.items()
    )


def _joined(members: Sequence[Entry]) -> Entry:
    first = members[0]
    causes = tuple(
        dataclasses.replace(same[0], parameters=tuple(sorted({name for cause in same for name in cause.parameters})))
        for same in zip(*(member.causes for member in members), strict=True)
    )
    return dataclasses.replace(
        first,
        cases=tuple(sorted({case for member in members for case in member.cases})),
        causes=causes,
        factors={check: sizes.spanning(member.factors[check] for member in members) for check in first.factors},
        errors={check: sizes.spanning(member.errors[check] for member in members) for check in first.errors},
    )
