"""Sentences that more than one view shows."""

from collections.abc import Sequence

from clipcheck.core.results import BAD, JUDGED, Run
from clipcheck.core.torch_versions import NEWEST_TRIED, is_newer_than_tried
from clipcheck.reports import tally
from clipcheck.reports.reading import Results

MOST_NOTICES = 20
_UNJUDGED = {"unsupported": "unsupported", "skip": "skipped"}


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, as in '1 case' or '5,210 cases'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def hardware(run: Run) -> str:
    """Return the run's device and backend in words."""
    if run.device == "sim":
        backend = "under NCCL's rules" if run.backend == "nccl" else f"with {run.backend}"
        return f"simulated GPUs {backend} (no GPU was used)"
    return f"{run.device} with {run.backend}"


def environment(run: Run) -> str:
    """Return the run's torch, hardware and number of nodes in words."""
    nodes = f" across {run.nodes} nodes" if run.nodes > 1 else ""
    return f"torch {run.versions.get('torch', 'of unknown version')} on {hardware(run)}{nodes}"


def untried_torch(run: Run) -> list[str]:
    """Return a line if the run's torch is newer than any that clipcheck has been tried on."""
    version = run.versions.get("torch", "")
    if not is_newer_than_tried(version):
        return []
    return [
        f"torch {version} is newer than any that this clipcheck has been tried on ({NEWEST_TRIED}). "
        "Known failures that are not known to be fixed stay known."
    ]


def want_of_gpus(groups: Sequence[tally.Group]) -> str:
    """Return what a verdict must add if cases were skipped because there are too few GPUs."""
    results = [result for group in groups for result in group.results]
    skipped = sum(result.status == "skip" and result.needs_gpus > 0 for result in results)
    if not skipped:
        return ""
    judged = sum(result.status in JUDGED for result in results)
    return (
        f"{'Most' if skipped > judged else 'Some'} cases were skipped for want of GPUs: {skipped:,} of "
        f"{skipped + judged:,}. To run them, let ranks share a GPU with --share-gpus."
    )


def verdict(results: Results, groups: Sequence[tally.Group]) -> str:
    """Return the whole report in a sentence."""
    counts = tally.count(result for group in groups for result in group.results)
    new = sum(counts[status] for status in BAD)
    judged = counts["known"] + sum(counts[status] for status in JUDGED)
    if not judged:
        text = "No case was judged"
    elif new:
        text = f"{new:,} of {plural(judged, 'judged case')} failed"
        if counts["known"]:
            text += f", besides {plural(counts['known'], 'known failure')}"
    elif counts["known"]:
        text = f"No new failures in {plural(judged, 'judged case')}, and {plural(counts['known'], 'known failure')}"
    else:
        text = f"All {judged:,} judged cases passed" if judged > 1 else "The one judged case passed"
    if unjudged := [f"{counts[status]:,} {word}" for status, word in _UNJUDGED.items() if counts[status]]:
        text += f" ({' and '.join(unjudged)})"
    environments = dict.fromkeys(environment(section.run) for section in results.sections)
    return f"{text}, under {'; '.join(environments)}. {want_of_gpus(groups)}".rstrip()


def _diagnosis_errors(groups: Sequence[tally.Group]) -> list[str]:
    results = [result for group in groups for result in group.results if result.diagnosis_error]
    if not results:
        return []
    first = results[0]
    exception = first.diagnosis_error.strip().rpartition("\n")[2]
    return [
        f"clipcheck's diagnosis raised an exception on {plural(len(results), 'case')}, so causes may be missing. "
        f"The verdicts stand. Please report it. The first is {first.id} for {first.impl}: {exception}"
    ]


def notices(results: Results, groups: Sequence[tally.Group], repeats: int) -> list[str]:
    """Return a line for each thing that qualifies the verdict."""
    lines = list(results.warnings)
    lines += dict.fromkeys(line for section in results.sections for line in untried_torch(section.run))
    if results.cut_short:
        lines.append("The run was cut short, so cases are missing.")
    if repeats:
        lines.append(f"{plural(repeats, 'result')} repeated a case; the worst result of each case is shown.")
    ends = [section.end for section in results.sections if section.end]
    if errors := sum(end.harness_errors for end in ends):
        lines.append(f"The harness itself failed on {plural(errors, 'case')}, which no implementation is charged with.")
    lines += _diagnosis_errors(groups)
    lines += [f"{group.label} ran with a shim: {group.shim}" for group in groups if group.shim]
    passing = [entry for end in ends for entry in end.now_passing]
    for entry in passing[:MOST_NOTICES]:
        lines.append(
            f"Known failure now passes: {entry.impl} on {entry.cases} "
            f"({plural(entry.count, 'case')} in this run). It was listed as: {entry.reason}"
        )
    if len(passing) > MOST_NOTICES:
        lines.append(f"{len(passing) - MOST_NOTICES:,} more known failures now pass; the results file lists them.")
    return lines
