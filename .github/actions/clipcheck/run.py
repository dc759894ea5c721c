"""Runs clipcheck with the action's inputs, and adds the report to the job's summary.

No shell sees any input but the commands in `check` and `parity`.
"""

import contextlib
import io
import os
import shlex
import shutil
import sys
from pathlib import Path

from clipcheck import cli
from clipcheck.core.errors import InputError, cannot_write
from clipcheck.core.results import BAD
from clipcheck.fixtures.plugin.gaps import gaps
from clipcheck.reports import reading
from clipcheck.reports.markdown.syntax import fenced

FOLDER = Path("clipcheck-report")
REPORT, RESULTS, KEPT_BASELINE = FOLDER / "report.md", FOLDER / "results.jsonl", FOLDER / "baseline.jsonl"
MOST_DIFF_BYTES = 40_000
FAILED = 1
INPUTS = ("impl", "check", "parity", "profile", "known", "baseline", "diff-args", "args")


def take_inputs() -> dict[str, str]:
    """Return the inputs by name, and take them out of the environment, which the jobs inherit."""
    return {name: os.environ.pop(f"CLIPCHECK_INPUT_{name.upper().replace('-', '_')}", "").strip() for name in INPUTS}


def words(inputs: dict[str, str], name: str) -> list[str]:
    """Return the words of an input."""
    try:
        return shlex.split(inputs[name])
    except ValueError as error:
        raise InputError(f"the input `{name}` cannot be split into words: {error}. Check its quotes.") from error


def append(variable: str, text: str) -> None:
    """Add to one of the files that GitHub reads after a step."""
    if path := os.environ.get(variable):
        try:
            with Path(path).open("a", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise cannot_write(path, error) from error


def keep_baseline(given: str) -> Path:
    """Check the baseline before the run, and return its file. One that the run would replace is copied first."""
    (file,) = reading.read([Path(given)]).sources
    if file != RESULTS.resolve():
        return file
    try:
        return shutil.copyfile(file, KEPT_BASELINE)
    except OSError as error:
        raise cannot_write(KEPT_BASELINE, error) from error


def written_at() -> int | None:
    """Return when the report was written, or None if there is none."""
    return REPORT.stat().st_mtime_ns if REPORT.exists() else None


def run_diff(baseline: Path, options: list[str]) -> tuple[int, str]:
    """Return the exit code and the output of `clipcheck diff`."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        code = cli.main(["diff", *options, str(baseline), str(RESULTS)])
    return code, output.getvalue()


def compare(baseline: Path, options: list[str], run_code: int) -> int:
    """Publish the diff, and return the step's exit code. Only failures that the baseline has too are forgiven."""
    diff_code, text = run_diff(baseline, options)
    old, new = reading.read([baseline]), reading.read([RESULTS])
    failed_before = {(result.impl, result.id) for _, result in old if result.status in BAD}
    failing = {(result.impl, result.id) for _, result in new if result.outcome in BAD}
    if diff_code:
        code, verdict = diff_code, f"The step fails, since `clipcheck diff` exited {diff_code}."
    elif failing - failed_before:
        code, verdict = FAILED, "The step fails, since cases fail that did not fail in the baseline."
    elif missing := list(gaps(new)):
        code, verdict = cli.NOT_JUDGED, "The step fails, since not everything was judged."
        text += "\n".join(missing)
    elif run_code and not (run_code == FAILED and failing):
        code, verdict = run_code, f"The step fails, since the run exited {run_code}."
    elif failing:
        code, verdict = 0, "The step passes: every failure below is in the baseline too, and none has got worse."
    else:
        code, verdict = 0, "The step passes: nothing has got worse."
    print(f"{text}\n{verdict}")
    append("GITHUB_STEP_SUMMARY", f"## Compared with the baseline\n\n{verdict}\n\n{as_block(text)}\n\n")
    return code


def as_block(output: str) -> str:
    """Return output as a block of Markdown that nothing in it can close."""
    encoded = output.encode(errors="replace")
    text = encoded[:MOST_DIFF_BYTES].decode(errors="ignore").strip()
    if len(encoded) > MOST_DIFF_BYTES:
        text += "\n... The step's log has the rest."
    return fenced(text, "text")


def command(inputs: dict[str, str]) -> list[str]:
    """Return the command that the inputs ask for, with what it is to test."""
    impls, jobs = ([line.strip() for line in inputs[name].splitlines() if line.strip()] for name in ("impl", "parity"))
    given = [name for name in ("impl", "check", "parity") if inputs[name]]
    if len(given) > 1:
        raise InputError(f"the inputs `{given[0]}` and `{given[1]}` are both given. Use the action once for each.")
    if inputs["check"]:
        return ["check"]
    if jobs:
        return ["parity", *(f"--run={job}" for job in jobs)]
    if not impls:
        raise InputError(
            "the input `impl` is empty. Name a function, such as my_package.clip:clip_grad_norm, "
            "or give `check` or `parity`."
        )
    return ["run", *(f"--impl={impl}" for impl in impls), f"--profile={inputs['profile']}"]


def main() -> int:
    """Run, compare and publish. Return the step's exit code."""
    inputs = take_inputs()
    arguments = command(inputs)
    if inputs["known"]:
        arguments.append(f"--known={inputs['known']}")
    arguments += words(inputs, "args")
    diff_options = words(inputs, "diff-args")
    baseline = keep_baseline(inputs["baseline"]) if inputs["baseline"] else None
    earlier = written_at()
    job = ["--", "sh", "-c", inputs["check"]] if inputs["check"] else []
    code = cli.main([*arguments, f"--report-dir={FOLDER}", *job])
    if written_at() in (earlier, None):
        append("GITHUB_STEP_SUMMARY", "clipcheck wrote no report. The step's log says why.\n")
        return code or cli.NOT_JUDGED
    append("GITHUB_OUTPUT", "reported=true\n")
    if baseline:
        code = compare(baseline, diff_options, code)
    append("GITHUB_STEP_SUMMARY", REPORT.read_text(encoding="utf-8"))
    return code


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        print(f"clipcheck: {error}", file=sys.stderr)
        sys.exit(cli.USAGE_ERROR)
