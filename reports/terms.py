"""What the reports' own terms mean. Each view explains those that it uses, where it uses them."""

import re
from collections.abc import Iterable

from clipcheck.core.results import CheckRecord
from clipcheck.core.verdict import BITWISE, CheckName

ROUNDED = "equal once rounded"

GRADES = {
    "bitwise": "equal in every bit",
    ROUNDED: "equal once the float64 reference is rounded to the gradients' dtype",
    "within bound": "no further apart than rounding can explain",
    "outside": "further off than rounding can explain",
    "different": "further apart than rounding can explain",
    "both wrong": "both are off from the reference, and the results do not show how far they are from each other",
    "not compared": "one side does not show it",
    "copies differ": "ranks that should hold the same elements do not",
    "ranks differ": "ranks have different values, of which the furthest from the reference is shown",
}
CHECKS: dict[str, str] = {
    CheckName.NORM: "the returned norm is the true one",
    CheckName.LOGGED: "the number that a user would log is the true norm, on every rank",
    CheckName.RANKS_AGREE: "all ranks hold the same norm",
    CheckName.COEFFICIENT: "the factor on the gradients is min(1, max_norm / norm)",
    CheckName.GRADS: "each gradient is the original times that factor",
    CheckName.REPLICAS_AGREE: "copies of a shard are equal",
    CheckName.UNTOUCHED: "nothing else changes, and below the threshold nor do the gradients",
    CheckName.NONFINITE: "a NaN or an infinity anywhere shows on every rank",
    CheckName.REPEATABLE: "the same gradients give the same result, and nothing carries over to the next call",
    CheckName.SYNCED: "before the clip, each gradient is that of one device or of the reference job",
    CheckName.TRAJECTORY: "norms, losses and weights follow one device's, step by step",
    CheckName.PARITY: "this layout gives what one rank, or the reference job, gives",
    CheckName.COUNTED_ONCE: "each microbatch of each rank counts once in the gradient that reaches the clip",
    CheckName.TOKEN_WEIGHTS: "every token or sample of a step counts the same",
    CheckName.UPDATE: "copies of a weight stay equal, and the weights move as the reference job's do",
}
IN_PROSE = {
    "bitwise": GRADES["bitwise"],
    "known failure": "a real failure that has been recorded, so that it does not fail the run",
    "ulp": "the gap between two neighbouring floating-point numbers",
    "logged norm": "the number that a script gets from float() or .item() on the returned norm",
    **{
        name.value: f"the check that {CHECKS[name]}"
        for name in (
            CheckName.RANKS_AGREE,
            CheckName.REPLICAS_AGREE,
            CheckName.UNTOUCHED,
            CheckName.NONFINITE,
            CheckName.SYNCED,
            CheckName.TRAJECTORY,
            CheckName.PARITY,
            CheckName.COUNTED_ONCE,
            CheckName.TOKEN_WEIGHTS,
        )
    },
}


def grade_in_words(check: CheckRecord) -> str:
    """Return a check's grade. The judge's "bitwise" allows for a rounding, so views keep that word for equal bits."""
    return ROUNDED if check.grade == BITWISE and check.error else check.grade


def used_in(texts: Iterable[str | None]) -> dict[str, str]:
    """Return the terms that some sentences use, each with its meaning."""
    text = " ".join(filter(None, texts))
    return {term: meaning for term, meaning in IN_PROSE.items() if re.search(rf"\b{term}s?\b", text)}
