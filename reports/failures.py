"""One failure in words: what was got, what was due, where, and how to see it again."""

import textwrap

from clipcheck.core.results import Result, Run
from clipcheck.core.text import name_ranks


def check_lines(result: Result) -> list[str]:
    """A line for each thing that went wrong."""
    if result.trouble:
        return [f"{result.status}: {result.trouble}"]
    lines = []
    for name in result.failed:
        check = result.checks.get(name, {})
        line = f"{name}: {check.get('message') or 'failed'}"
        if check.get("error") is not None and check.get("bound") is not None:
            line += f" (relative error {check['error']:.2g}, bound {check['bound']:.2g})"
        lines.append(line + (", which is not bitwise" if check.get("grade") == "within bound" else ""))
    return lines


def rank_blocks(result: Result) -> list[tuple[str, str]]:
    """A heading and a text for each distinct stack or output."""
    groups: dict[tuple[str, str], list[int]] = {}
    for key in ("stack", "output"):
        for state in result.ranks:
            if state.get(key):
                groups.setdefault((key, state[key].rstrip()), []).append(state["rank"])
    return [(f"{key} of {name_ranks(ranks)}", text) for (key, text), ranks in groups.items()]


def describe_failure(run: Run, result: Result) -> str:
    first, *others = check_lines(result) or [result.status]
    lines = [first, *others]
    if result.diagnosis:
        lines.append(f"cause: {result.diagnosis}")
    for heading, text in rank_blocks(result):
        lines += [f"{heading}:", textwrap.indent(text, "  ")]
    return "\n".join([*lines, f"rerun: {run.rerun_command(result.impl, result.id)}"])


def ranks_at_fault(result: Result) -> list[int]:
    """Where nothing was checked: the ranks that did not return or wait, or else those that left others waiting."""
    if result.failed:
        return sorted({rank for name in result.failed for rank in result.checks.get(name, {}).get("ranks", ())})
    for worst in ("died", "raised", "running", "returned", "waiting"):
        if ranks := [state["rank"] for state in result.ranks if state.get("state") == worst]:
            return ranks
    return []
