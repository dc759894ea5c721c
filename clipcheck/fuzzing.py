"""`clipcheck fuzz`: runs generated cases on each implementation, shows its progress, and writes the report."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from clipcheck import known
from clipcheck.core import command_line, exit_codes
from clipcheck.core.errors import InputError
from clipcheck.core.layouts import MOST_RANKS
from clipcheck.core.rank_states import HarnessError
from clipcheck.core.results import End, Result, Run, SearchRecord
from clipcheck.core.secrets import masked_command
from clipcheck.fixtures.case_runner import CaseRunner, LoadedImplementation, start_launcher, survey
from clipcheck.fixtures.generated import ids, soundness
from clipcheck.fixtures.generated.drawing import drawn_apart
from clipcheck.fixtures.generated.space import MOST_GENERATED_RANKS, is_selected
from clipcheck.fixtures.planted.cases import PlantedCase
from clipcheck.fixtures.plugin import options, starting
from clipcheck.fixtures.plugin.controller import check_input
from clipcheck.fixtures.plugin.gaps import gaps
from clipcheck.fixtures.plugin.scratch import check_room
from clipcheck.fixtures.searching.search import Search
from clipcheck.fixtures.selection import Selection
from clipcheck.reports import cause_text, reading, tally, terminal, views
from clipcheck.reports.summary_text import plural
from clipcheck.reports.writing import ResultsWriter, to_line

DEFAULT_SECONDS = 60.0
CASE_TIMEOUT = 30.0
SHRINKING_SECONDS = 20.0
"""When the time is up, a failure that is being shrunk gets this much longer."""
MOST_HARNESS_ERRORS = 3
_PROGRESS_SECONDS = 10.0
_NOT_TAKEN: dict[str, Any] = {"case": [], "profile": None, "bitwise": False, "nnodes": 1}
"""`run` has these options, and the code that both share reads them."""


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""

    def add(name: str, **settings: Any) -> None:
        if name == "--case-timeout":  # a hang is met several times while it is shrunk
            settings |= {"default": CASE_TIMEOUT, "help": "seconds until a case is hung (default: 30)"}
        if name == "--seed":
            settings["help"] = "another series of cases (default: 0)"
        if name not in ("--case", "--profile", "--bitwise", "--nnodes", "--node-rank", "--rdzv-endpoint"):
            parser.add_argument(name, **settings)

    add("--seconds", type=command_line.seconds, metavar="S", help="search each implementation this long (default: 60)")
    add(
        "--examples",
        type=command_line.whole_number(1),
        metavar="N",
        help="stop after this many cases. Alone, it lifts the limit on time",
    )
    options.add_options(add)
    parser.set_defaults(**_NOT_TAKEN)


def fuzz(given: argparse.Namespace) -> int:
    """Run the command, and return its exit code."""
    if importlib.util.find_spec("hypothesis") is None:
        raise InputError("it needs Hypothesis, which is not installed here. Run `pip install hypothesis`.")
    seconds = given.seconds or (math.inf if given.examples else DEFAULT_SECONDS)
    selection, entries, wanted = check_input(given)
    if too_large := [layout for layout in selection.layouts if layout.ranks > MOST_RANKS]:
        raise InputError(
            f"--layout {too_large[0]}: cases are generated for up to {MOST_RANKS} ranks. Name a smaller one."
        )
    check_room()
    with contextlib.ExitStack() as stack:
        most_ranks = max((layout.ranks for layout in selection.layouts), default=MOST_GENERATED_RANKS)
        root = stack.enter_context(contextlib.closing(start_launcher(ranks=most_ranks)))
        torch_version, gpus = survey(root)
        target = starting.choose_target(root, given, gpus, most_ranks, wanted)
        impls = [starting.load(root, subject, target, most_ranks) for subject in wanted]
        impls = _without_trainers(impls, were_named="all" not in given.impl)
        command, program = masked_command(given.words), ("clipcheck", "run")
        run = starting.describe_run(
            given,
            torch_version,
            target,
            impls,
            command=command,
            profile="fuzz",
            program=program,
            usual_timeout=CASE_TIMEOUT,
        )
        versions = {**run.versions, "hypothesis": importlib.metadata.version("hypothesis")}
        run = msgspec.structs.replace(run, versions=versions)
        writer = stack.enter_context(contextlib.closing(ResultsWriter(Path(given.report_dir).expanduser().resolve())))
        runner = stack.enter_context(contextlib.closing(CaseRunner(target, given.seed, given.case_timeout, False)))
        stack.enter_context(command_line.sigterm_interrupts())
        print("\n".join(terminal.header(run)), flush=True)
        session = _Session(run, selection, entries, writer, runner, root.folder)
        try:
            for impl in impls:
                session.search(impl, seconds, given.examples)
            session.end()
        except KeyboardInterrupt:
            session.is_interrupted = True
        return session.report(needs_each=bool(given.impl))


def _without_trainers(impls: Sequence[LoadedImplementation], were_named: bool) -> list[LoadedImplementation]:
    trainers = [impl for impl in impls if impl.declaration.kind == "trainer"]
    if trainers and were_named:
        raise InputError(
            f"--impl {trainers[0].subject.name}: it is a trainer, and gradients cannot be planted in one. "
            "Name its clip function, or test it with `clipcheck run`."
        )
    return [impl for impl in impls if impl not in trainers]


class _Session:
    """Writes the results of one command, which may search several implementations in turn."""

    def __init__(
        self,
        run: Run,
        selection: Selection,
        entries: Sequence[known.Entry],
        writer: ResultsWriter,
        runner: CaseRunner,
        scratch: Path,
    ) -> None:
        self._run, self._selection, self._entries = run, selection, entries
        self._writer, self._runner, self._scratch = writer, runner, scratch
        self._matcher = known.Matcher(entries, run)
        self._start = time.monotonic()
        self._searches: list[SearchRecord] = []
        self._harness_errors = 0
        self.is_interrupted = False
        writer.write(to_line(run))

    def search(self, impl: LoadedImplementation, seconds: float, examples: int | None) -> None:
        """Search one implementation, until either limit is reached."""
        progress, deadline = _ProgressLine(impl.subject.name), time.monotonic() + seconds
        search = Search(
            self._runner, impl, self._selection, self._matcher, progress.show_failure, deadline + SHRINKING_SECONDS
        )
        seen: set[str] = set()
        try:
            with drawn_apart(self._selection, self._run.seed, self._scratch) as cases:
                for case in self._listed_as_known(impl):
                    seen.add(case.id)
                    self._attempt(search.replay, case)
                for case in itertools.islice(_new(cases, seen), examples):
                    progress.count(self._attempt(search.take, case))
                    if time.monotonic() >= deadline or self._harness_errors >= MOST_HARNESS_ERRORS:
                        break
        finally:
            progress.finish()
            for failure in search.failures:
                self._write(failure)
            self._searches.append(search.record)
            self._runner.release()

    def _listed_as_known(self, impl: LoadedImplementation) -> Iterator[PlantedCase]:
        applying = (entry for entry in self._entries if entry.applies_to(self._run, impl.subject.name))
        for case_id in dict.fromkeys(case_id for entry in applying for case_id in entry.cases):
            if ids.is_one(case_id) and is_selected(case := soundness.parse(case_id), self._selection):
                yield case

    def _attempt(self, action: Callable[[PlantedCase], Result | None], case: PlantedCase) -> str:
        """Return the case's status, in which every kind of failure is one."""
        try:
            result = action(case)
        except HarnessError as error:
            check_room(self._scratch)
            self._harness_errors += 1
            print(f"\nThe harness failed on {case.id}\n{error}", file=sys.stderr)
            return "skip"
        if result is None:
            return "fail"
        self._write(result)
        return result.status

    def _write(self, result: Result) -> None:
        self._writer.write(to_line(result))
        self._matcher.observe(result)

    def end(self) -> None:
        """Mark the results as whole. No search runs all that a pattern names, so only exact ids can be seen to pass."""
        end = End(
            seconds=round(time.monotonic() - self._start, 1),
            harness_errors=self._harness_errors,
            now_passing=[entry for entry in self._matcher.now_passing(lambda impl: ()) if ids.is_one(entry.cases)],
            loose_known=self._matcher.loose(),
            searches=self._searches,
        )
        self._writer.write(to_line(end))

    def report(self, needs_each: bool) -> int:
        """Write the views, print the summary, and return the exit code."""
        results = reading.read([self._writer.path])
        written = views.write_views(results, self._writer.folder)
        missing = [] if self.is_interrupted else list(gaps(results, needs_each))
        terminal.show([("", ""), *terminal.summary(results)])
        print("\n".join([views.wrote([self._writer.path, *written]), *missing]))
        if self.is_interrupted:
            return exit_codes.INTERRUPTED
        if tally.is_red(tally.count(result for _, result in results)) or self._harness_errors:
            return exit_codes.FAILED
        return exit_codes.NOT_JUDGED if missing else exit_codes.PASSED


def _new(cases: Iterator[PlantedCase], seen: set[str]) -> Iterator[PlantedCase]:
    for case in cases:
        if case.id not in seen:
            seen.add(case.id)
            yield case


class _ProgressLine:
    """A terminal gets one line that is kept up to date, and a log gets a line every few seconds."""

    def __init__(self, impl: str) -> None:
        self._impl = impl
        self._statuses: Counter[str] = Counter()
        self._start = self._shown_at = time.monotonic()
        self._is_terminal = sys.stdout.isatty()

    def count(self, status: str) -> None:
        self._statuses[status] += 1
        if time.monotonic() - self._shown_at >= (0.2 if self._is_terminal else _PROGRESS_SECONDS):
            self._print(self._counts(), stays=not self._is_terminal)

    def show_failure(self, result: Result) -> None:
        title = cause_text.title(result.cause, result.cause_detail)
        self._print(f"{self._lead()} found{', and known' if result.known else ''}: {title}\n    {result.id}")

    def finish(self) -> None:
        self._print(self._counts())

    def _lead(self) -> str:
        return f"{self._impl} [{time.monotonic() - self._start:.0f} s]"

    def _counts(self) -> str:
        return f"{self._lead()} {plural(self._statuses.total(), 'example')}: {tally.in_words(self._statuses)}"

    def _print(self, text: str, stays: bool = True) -> None:
        self._shown_at = time.monotonic()
        print(f"\r\x1b[K{text}" if self._is_terminal else text, end="\n" if stays else "", flush=True)
