"""Names the forms that one kind of cause can take. Known failures match on these names, so they never change."""

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause


def form(cause: Cause) -> str:
    """Return which form of its kind the cause has, or nothing if its kind has only one."""
    match cause.evidence:
        case ev.Counting(operation=operation):
            return operation or ""
        case ev.WrongRoot():
            return "root"
        case ev.WrongPower(combines=combines):
            return combines
        case ev.OtherValue(which=which):
            return which
        case ev.Threshold(how=how):
            return how
        case ev.Nonfinite(norms=norms):
            return "negative" if any(norm is not None and norm < 0 for norm in norms) else "not-negative"
        case ev.IdleCopy():
            return "idle-copy"
        case ev.OwnNorm(of=of):
            return f"norm-of-{of}"
        case ev.Unscaled():
            return "unscaled"
        case ev.ManyFactors():
            return "many-factors"
        case ev.Endings(has_survivors=has_survivors) | ev.Refused(has_survivors=has_survivors) if cause.exception:
            return "on-some-ranks" if has_survivors else "on-all-ranks"
    return ""
