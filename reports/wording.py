"""Sentences that more than one view shows."""

from collections.abc import Sequence

from clipcheck.reports import tally
from clipcheck.reports.reading import Results
from clipcheck.reports.results import BAD, JUDGED, Run

MOST_NOTICES = 20


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def environment(run: Run) -> str:
    nodes = f" across {run.nodes} nodes" if run.nodes > 1 else ""
    return f"torch {run.versions.get('torch', 'of unknown version')} on {run.device} with {run.backend}{nodes}"


def verdict(results: Results, groups: Sequence[tally.Group]) -> str:
    """The whole report in a sentence."""
    counts = tally.count(result for group in groups for result in group.results)
    new = sum(counts[status] for status in BAD)
    judged = counts["known"] + sum(counts[status] for status in JUDGED)
    if not judged:
        text = "No case was judged"
    elif new:
        text = f"{new:,} of {plural(judged, 'judged case')} failed"
        text += f", besides {plural(counts['known'], 'known failure')}" * bool(counts["known"])
    elif counts["known"]:
        text = f"No new failures in {plural(judged, 'judged case')}, and {plural(counts['known'], 'known failure')}"
    else:
        text = f"All {judged:,} judged cases passed" if judged > 1 else "The one judged case passed"
    unjudged = [f"{counts[key]:,} {word}" for key, word in (("unsupported",) * 2, ("skip", "skipped")) if counts[key]]
    text += f" ({' and '.join(unjudged)})" * bool(unjudged)
    environments = dict.fromkeys(environment(section.run) for section in results.sections)
    return f"{text}, under {'; '.join(environments)}."


def notices(results: Results, groups: Sequence[tally.Group], repeats: int) -> list[str]:
    """Whatever qualifies the verdict."""
    lines = list(results.warnings)
    if results.cut_short:
        lines.append("The run was cut short, so cases are missing.")
    if repeats:
        lines.append(f"{plural(repeats, 'result')} repeated a case; the worst result of each case is shown.")
    ends = [section.end for section in results.sections if section.end]
    if errors := sum(end.harness_errors for end in ends):
        lines.append(f"The harness itself failed on {plural(errors, 'case')}, which no implementation is charged with.")
    lines += [f"{group.label} ran with a shim: {group.shim}" for group in groups if group.shim]
    passing = [entry for end in ends for entry in end.now_passing]
    for entry in passing[:MOST_NOTICES]:
        lines.append(
            f"Known failure now passes: {entry.get('impl')} on {entry.get('cases')} "
            f"({plural(entry.get('count', 0), 'case')} in this run). It was listed as: {entry.get('reason')}"
        )
    if len(passing) > MOST_NOTICES:
        lines.append(f"{len(passing) - MOST_NOTICES:,} more known failures now pass; the results file lists them.")
    return lines
