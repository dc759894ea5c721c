"""One failure in words: what was got, what was expected, where, and how to see it again."""

import textwrap

from clipcheck.core.results import Result, Run
from clipcheck.core.text import name_ranks
from clipcheck.core.verdict import BOUNDED
from clipcheck.reports.cause_text.phrases import with_few_digits

DIAGNOSIS_FAILED = "clipcheck's diagnosis raised an exception, and the verdict stands"
"""The heading of a result's `diagnosis_error` in every view."""


def check_lines(result: Result) -> list[str]:
    """Return a line for each thing that went wrong."""
    if result.trouble:
        return [f"{result.status}: {result.trouble}"]
    lines = []
    for name in result.failed:
        check = result.check(name)
        line = f"{name}: {with_few_digits(check.message) or 'failed'}"
        if check.error is not None and check.bound is not None:
            line += f" (relative error {check.error:.2g}, bound {check.bound:.2g})"
        if check.grade == BOUNDED:
            line += ", which is not bitwise"
        lines.append(line)
    return lines


def sentence_of(result: Result) -> str:
    """Return the diagnosis of a failure or, if it has none, what was seen."""
    return result.diagnosis or "; ".join(check_lines(result))


def fixes_of(result: Result) -> list[str]:
    """Return what to change, for each of a failure's causes."""
    return list(dict.fromkeys(cause.fix for cause in result.causes if cause.fix))


def rank_blocks(result: Result) -> list[tuple[str, str]]:
    """Return a heading and a text for each distinct stack or output."""
    groups: dict[tuple[str, str], list[int]] = {}
    for state in result.ranks:
        groups.setdefault(("stack", state.stack.rstrip()), []).append(state.rank)
    for state in result.ranks:
        groups.setdefault(("output", state.output.rstrip()), []).append(state.rank)
    return [(f"{key} of {name_ranks(ranks)}", text) for (key, text), ranks in groups.items() if text]


def detail_blocks(result: Result) -> list[str]:
    """Return any error of the diagnosis, and the ranks' stacks and output, each indented under its heading."""
    blocks = rank_blocks(result)
    if result.diagnosis_error:
        blocks.insert(0, (DIAGNOSIS_FAILED, result.diagnosis_error.rstrip()))
    return [f"{heading}:\n{textwrap.indent(text, '  ')}" for heading, text in blocks]


def describe_failure(run: Run, result: Result) -> str:
    """Return the text with which a case fails in pytest."""
    lines = check_lines(result) or [result.status]
    if result.diagnosis:
        lines.append(f"cause: {result.diagnosis}")
    if result.unlike_known:
        lines.append(result.unlike_known)
    lines += [*detail_blocks(result), f"rerun: {run.rerun_command(result.impl, result.id)}"]
    return "\n".join([*lines, *(f"fix: {fix}" for fix in fixes_of(result))])


def ranks_at_fault(result: Result) -> list[int]:
    """Return the ranks that failed a check or, where nothing was checked, those that met the worst end."""
    if result.failed:
        return sorted({rank for name in result.failed for rank in result.check(name).ranks})
    for worst in ("died", "raised", "running", "returned", "waiting"):
        if ranks := [state.rank for state in result.ranks if state.state == worst]:
            return ranks
    return []
