"""Brings what earlier releases wrote into today's form as it is read, so that no view has to know an older one."""

import re

from msgspec.structs import replace

from clipcheck.core.results import CauseRecord, Result, Run
from clipcheck.core.secrets import masked


def upgraded_run(run: Run) -> Run:
    """Return the run without the secrets that were once stored in its command."""
    return replace(run, command=masked(run.command))


def upgraded_result(result: Result) -> Result:
    """Return the result with `causes` and `calls`, which the first release did not write."""
    if result.cause and not result.causes:
        cause = CauseRecord(kind=result.cause, detail=result.cause_detail, sentence=result.diagnosis or "")
        result = replace(result, causes=[cause], only_first_cause=True)
    if result.norms and not result.calls and (failed_in := _failed_checks_by_call(result)):
        first = min(failed_in)  # the result's values are those of this call
        result = replace(result, calls=[result.as_call(first, failed_in[first])])
    return result


def _failed_checks_by_call(result: Result) -> dict[int, list[str]]:
    """Return the failed checks under the number of the call or step that their messages name."""
    failed_in: dict[int, list[str]] = {}
    for name in result.failed:
        if lead := re.match(r"(?:call|step) (\d{1,9}): ", result.check(name).message):
            failed_in.setdefault(int(lead[1]), []).append(name)
    return failed_in
