"""Sentences that more than one view shows."""

from collections import Counter
from collections.abc import Sequence

from clipcheck.core.results import BAD, JUDGED, Result, Run
from clipcheck.core.torch_versions import NEWEST_TRIED, is_newer_than_tried
from clipcheck.reports import tally
from clipcheck.reports.cause_text.phrases import listed
from clipcheck.reports.not_judged import STATUS_WORDS
from clipcheck.reports.reading import Results

MOST_NOTICES = 20
_MOST_ENVIRONMENTS = 2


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


def want_of_gpus(groups: Sequence[tally.ImplResults]) -> str:
    """Return what a verdict must add if some cases had more ranks than there are GPUs."""
    results = [result for group in groups for result in group.results]
    places = Counter(result.ran_on for result in results if result.ran_on)
    fates = [f"{plural(count, 'case')} ran on {where}" for where, count in places.items()]
    if skipped := sum(result.status == "skip" and result.needs_gpus > 0 for result in results):
        fates.append(f"{plural(skipped, 'case')} could not run")
    return f"For want of GPUs, {listed(fates)}." if fates else ""


def _gaps(results: Results, groups: Sequence[tally.ImplResults]) -> list[str]:
    """Return a sentence for each reason why the results do not answer what was asked."""
    gaps = []
    if jobs := [result.layout for group in groups for result in group.results if result.is_unjudged_job]:
        gaps.append(f"{listed(jobs)} could not be judged in full.")
    if unjudged := [group.label for group in groups if not group.is_judged and not group.has_jobs]:
        gaps.append(f"No case was judged for {listed(unjudged)}.")
    if stopped := [group.label for group in groups if group.was_stopped]:
        gaps.append(f"Cases of {listed(stopped)} were skipped after repeated timeouts.")
    judged = [group for group in groups if group.is_judged and not group.has_jobs and not group.was_stopped]
    if skipping := [group.label for group in judged if any(result.is_missed for result in group.results)]:
        gaps.append(f"Cases of {listed(skipping)} were skipped.")
    if results.cut_short:
        gaps.append("The run was cut short, so cases are missing.")
    if errors := results.harness_errors:
        gaps.append(f"The harness itself failed on {plural(errors, 'case')}, which no implementation is charged with.")
    return gaps


def is_partial(results: Results, groups: Sequence[tally.ImplResults]) -> bool:
    """Return whether the verdict must not look like a pass, even if no case failed."""
    return bool(not groups or _gaps(results, groups))


def _outcomes(counts: Counter[str], has_gaps: bool) -> str:
    new, known = sum(counts[status] for status in BAD), plural(counts["known"], "known failure")
    judged = counts["known"] + sum(counts[status] for status in JUDGED)
    if not judged:
        return "Nothing passed or failed" if has_gaps else "No case was judged"
    if new:
        text = f"{new:,} of {plural(judged, 'judged case')} failed"
        return f"{text}, besides {known}" if counts["known"] else text
    if has_gaps:
        text = f"Otherwise, {plural(counts['pass'], 'case')} passed"
        return f"{text}, with {known}" if counts["known"] else text
    if counts["known"]:
        return f"No new failures in {plural(judged, 'judged case')}, and {known}"
    return f"All {judged:,} judged cases passed" if judged > 1 else "The one judged case passed"


def _of_jobs(jobs: Sequence[Result], gaps: Sequence[str]) -> str:
    """A reference is only there for the others, so its pass is not news."""

    def named(chosen: Sequence[Result], one: str, several: str) -> list[str]:
        return [f"{listed([job.layout for job in chosen])} {one if len(chosen) == 1 else several}."] if chosen else []

    references = {job.reference for job in jobs}
    failed, known = [job for job in jobs if job.outcome in BAD], [job for job in jobs if job.outcome == "known"]
    passed = [job for job in jobs if job.status == "pass" and job.layout not in references]
    compared = [job for job in passed if job.reference]
    against = listed(list(dict.fromkeys(job.reference for job in compared)))
    sentences = [
        "FAIL." if failed else "INCOMPLETE." if gaps else "NO NEW FAILURE." if known else "PASS.",
        *named(failed, "is wrong", "are wrong"),
        *gaps,
        *named(known, "has a known failure", "have known failures"),
        *named(compared, f"agrees with {against}", f"agree with {against}"),
        *named([job for job in passed if not job.reference], "passed its checks", "passed their checks"),
    ]
    return " ".join(sentences)


def verdict(results: Results, groups: Sequence[tally.ImplResults]) -> str:
    """Return the whole report in a few sentences. What is missing from it comes first."""
    counts = tally.count(result for group in groups for result in group.results)
    gaps = _gaps(results, groups)
    if groups and all(group.has_jobs for group in groups):
        jobs = [result for group in groups for result in group.results]
        return f"{_of_jobs(jobs, gaps)} This ran under {_environments(results)}."
    text = _outcomes(counts, bool(gaps))
    if unjudged := [f"{counts[status]:,} {word}" for status, word in STATUS_WORDS.items() if counts[status]]:
        text += f" ({' and '.join(unjudged)})"
    if gaps:
        text = " ".join(["INCOMPLETE.", *gaps, text])
    return f"{text}, under {_environments(results)}. {want_of_gpus(groups)}".rstrip()


def _environments(results: Results) -> str:
    runs = [section.run for section in results.sections]
    environments = dict.fromkeys(map(environment, runs))
    if len(environments) <= _MOST_ENVIRONMENTS:
        return "; ".join(environments)
    versions = plural(len({run.versions.get("torch") for run in runs}), "version")
    return f"{versions} of torch on {'; '.join(dict.fromkeys(map(hardware, runs)))}"


def _diagnosis_errors(groups: Sequence[tally.ImplResults]) -> list[str]:
    results = [result for group in groups for result in group.results if result.diagnosis_error]
    if not results:
        return []
    first = results[0]
    exception = first.diagnosis_error.strip().rpartition("\n")[2]
    return [
        f"clipcheck's diagnosis raised an exception on {plural(len(results), 'case')}, so causes may be missing. "
        f"The verdicts stand. Please report it. The first is {first.id} for {first.impl}: {exception}"
    ]


def tight_entries(results: Results) -> str:
    """Return the TOML that should replace the known failures that name no cause."""
    return "\n".join(dict.fromkeys(loose.replacement for end in results.ends for loose in end.loose_known)).strip()


def notices(results: Results, groups: Sequence[tally.ImplResults], repeats: int) -> list[str]:
    """Return a line for each thing that qualifies the verdict."""
    lines = list(results.warnings)
    lines += dict.fromkeys(line for section in results.sections for line in untried_torch(section.run))
    if repeats:
        lines.append(f"{plural(repeats, 'result')} repeated a case; the worst result of each case is shown.")
    for search in (search for end in results.ends for search in end.searches if search.repeats):
        lines.append(
            f"Of the {plural(search.examples, 'example')} for {search.impl}, {search.repeats:,} more failed as a "
            "listed case does. Each fault is listed once."
        )
    lines += _diagnosis_errors(groups)
    lines += [f"{group.label} ran with a shim: {group.shim}" for group in groups if group.shim]
    for group in groups:
        if policies := group.run.declared(group.impl).policies:
            declared = ", ".join(f"{name} = {value}" for name, value in policies.items())
            lines.append(f"{group.label} is held to its declared policies: {declared}")
    for loose in dict.fromkeys(loose for end in results.ends for loose in end.loose_known):
        text = f"Entries for {loose.impl} in {loose.file} name no cause, so they could hide any other fault."
        if loose.replacement:
            text += (
                f" They do not cover {plural(loose.count, 'failure')}. Replace them with the entries that are printed."
            )
        lines.append(text)
    passing = [entry for end in results.ends for entry in end.now_passing]
    for entry in passing[:MOST_NOTICES]:
        lines.append(
            f"Known failure now passes: {entry.impl} on {entry.cases} "
            f"({plural(entry.count, 'case')} in this run). It was listed as: {entry.reason}"
        )
    if len(passing) > MOST_NOTICES:
        lines.append(f"{len(passing) - MOST_NOTICES:,} more known failures now pass; the results file lists them.")
    return lines
