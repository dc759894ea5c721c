"""Which calls of a case have their values shown, and which ranks are at fault in just those calls."""

import re

from clipcheck.core.results import CallRecord, Result


def shown_calls(result: Result) -> list[CallRecord]:
    """Return the calls with their values. A case that has only one call gives it the number 0."""
    if result.calls or not result.norms:
        return list(result.calls)
    # Without `calls`, the values are those of the first call that fails, and each message names its own call.
    numbers = {name: _number_in(result.check(name).message) for name in result.failed}
    first = min(filter(None, numbers.values()), default=0)
    failed = {name: result.check(name).ranks for name, number in numbers.items() if number == first}
    return [
        CallRecord(
            number=first or len(result.steps),
            expected=result.expected,
            norms=result.norms,
            logged=result.logged,
            coefficients=result.coefficients,
            failed=failed,
        )
    ]


def _number_in(message: str) -> int:
    found = re.match(r"(?:call|step) (\d{1,9}): ", message)
    return int(found[1]) if found else 0
