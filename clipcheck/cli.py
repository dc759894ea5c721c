"""The `clipcheck` command. Each subcommand imports only what it needs, which saves half a second."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from clipcheck.core.errors import NO_ROOM, InputError, cannot_write
from clipcheck.core.exit_codes import INTERRUPTED, NOT_JUDGED, USAGE_ERROR
from clipcheck.core.memory import without_collections
from clipcheck.core.secrets import masked
from clipcheck.core.version import __version__
from clipcheck.reports import reading, terminal, views

_WITH_A_VERDICT = ("run", "fuzz", "diff", "check", "record", "compare", "parity")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(USAGE_ERROR, f"{self.format_usage()}{self.prog}: {masked(message)}\n")


def _run(arguments: Sequence[str]) -> int:
    import pytest

    from clipcheck.fixtures.plugin.options import add_options
    from clipcheck.fixtures.plugin.paths import SUITES, Invocation

    if "-h" in arguments or "--help" in arguments:
        parser = _Parser(prog="clipcheck run", epilog="pytest's own options, such as -n, -k and -x, work too.")
        add_options(parser.add_argument)
        parser.print_help()
        return 0
    folder = str(SUITES)
    fixed = ["-p", "clipcheck.fixtures.plugin", "-p", "no:cacheprovider", "--import-mode=importlib", "--assert=plain"]
    fixed += ["-c", str(Path(__file__).with_name("run.ini")), f"--rootdir={folder}", f"--confcutdir={folder}"]
    fixed.append("--noconftest")  # a stray argument is refused before any code beside it runs
    is_serial = any(word in ("--pdb", "no:xdist", "--case") or word.startswith("--case=") for word in arguments)
    workers = [] if is_serial else ["-n", "auto"]
    return pytest.main(
        [folder, *fixed, *workers, *arguments], plugins=[Invocation(("clipcheck", "run"), tuple(arguments))]
    )


def _list(options: argparse.Namespace) -> int:
    from clipcheck import listing

    print("\n".join(listing.lines(options)))
    return 0


@without_collections()
def _report(options: argparse.Namespace) -> int:
    results = reading.read(options.results)
    written = views.write_report(results, options.out)
    terminal.show([*terminal.summary(results), (views.wrote(written), "")])
    return 0


def _diff(options: argparse.Namespace) -> int:
    from clipcheck import diff

    old, new = reading.read([options.old]), reading.read([options.new])
    changes = diff.compare(old, new)
    regressions = changes.regressions(options.bitwise, options.allow_missing)
    print("\n".join(diff.lines(old, new, changes, regressions, options.all)))
    if regressions:
        return 1
    if changes.gaps:
        return NOT_JUDGED
    if not changes.compared:
        raise InputError("no case was judged in both. Compare runs of the same --impl, with the same options.")
    return 0


def _known(options: argparse.Namespace) -> int:
    from clipcheck.known.writing import known_file

    results = reading.read(options.results)
    if results.cut_short:
        print("clipcheck known: the run was cut short, so failures may be missing.", file=sys.stderr)
    sys.stdout.buffer.write(known_file(results).encode())
    return 0


def _repro(options: argparse.Namespace) -> int:
    from clipcheck import repro

    print(repro.script(*repro.find(reading.read([options.results]), options.case_id, options.impl)), end="")
    return 0


def _set_up_job_command(command: argparse.ArgumentParser, name: str) -> None:
    from clipcheck.commands import check, compare, options, parity, record

    add_options, action = {
        "check": (options.add_check_options, check.check),
        "parity": (options.add_parity_options, parity.parity),
        "record": (options.add_record_options, record.record),
        "compare": (options.add_compare_options, compare.compare),
    }[name]
    add_options(command.add_argument)
    command.set_defaults(action=action)


def _set_up_fuzz(command: argparse.ArgumentParser) -> None:
    from clipcheck import fuzzing

    fuzzing.add_options(command)
    command.set_defaults(action=fuzzing.fuzz)


def _set_up_list(command: argparse.ArgumentParser) -> None:
    from clipcheck import listing
    from clipcheck.fixtures.plugin.options import add_selection_options

    command.add_argument("topic", nargs="?", choices=listing.TOPICS, help="default: implementations and layouts")
    add_selection_options(command.add_argument)
    command.add_argument("--trainer", action="store_true", help="list the cases of a trainer, not of a clip function")
    command.set_defaults(action=_list)


def _parser(arguments: Sequence[str]) -> _Parser:
    """Return a parser that lists every subcommand, and has the options of those that the arguments name."""
    parser = _Parser(prog="clipcheck", description="Checks distributed gradient-norm clipping against one device.")
    parser.add_argument("--version", action="version", version=f"clipcheck {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, help: str, set_up: Callable[[argparse.ArgumentParser], None]) -> None:
        command = commands.add_parser(name, help=help)
        if name in arguments:
            set_up(command)

    def add_for_jobs(name: str, help: str) -> None:
        add(name, help, lambda command: _set_up_job_command(command, name))

    add_for_jobs("check", "judge your own job from a few steps of one run")
    commands.add_parser("run", help="run the conformance suite")
    add("fuzz", "search generated cases for failures, and shrink each", _set_up_fuzz)
    add_for_jobs("parity", "record your own jobs, and compare each with the first")
    add_for_jobs("record", "watch a real run of your own job, and judge it")
    add_for_jobs("compare", "compare recordings with the first")
    add("list", "list implementations, layouts, cases or features", _set_up_list)

    command = commands.add_parser("report", help="merge results files, and write the reports")
    command.add_argument("results", nargs="+", type=Path, metavar="RESULTS", help="results files, or their folders")
    command.add_argument("--out", type=Path, default=Path("clipcheck-report/merged"), metavar="DIR")
    command.set_defaults(action=_report)

    command = commands.add_parser("diff", help="list what changed between two runs, and exit 1 on a regression")
    command.add_argument("old", type=Path, metavar="OLD")
    command.add_argument("new", type=Path, metavar="NEW")
    command.add_argument("--bitwise", action="store_true", help="count the loss of bitwise parity as a regression")
    command.add_argument("--allow-missing", action="store_true", help="do not count a case that is no longer run")
    command.add_argument("--all", action="store_true", help="list every case, not the smallest few")
    command.set_defaults(action=_diff)

    command = commands.add_parser("known", help="print a known-failures file that covers a run's failures")
    command.add_argument("results", nargs="+", type=Path, metavar="RESULTS")
    command.set_defaults(action=_known)

    command = commands.add_parser("repro", help="print a standalone script that shows one failure")
    command.add_argument("results", type=Path, metavar="RESULTS")
    command.add_argument("case_id", metavar="CASE_ID")
    command.add_argument("--impl", metavar="X", help="needed only if several implementations failed the case")
    command.set_defaults(action=_repro)
    return parser


def _command(arguments: list[str]) -> int:
    if arguments[:1] == ["run"]:
        return _run(arguments[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):
        if isinstance(sys.stdout.buffer, io.FileIO):  # under PYTHONUNBUFFERED, a short write would go unnoticed
            sys.stdout = os.fdopen(sys.stdout.fileno(), "w", encoding=sys.stdout.encoding, closefd=False)
        sys.stdout.reconfigure(errors="backslashreplace")  # diagnoses hold × and √, which an ASCII locale lacks
    try:
        options = _parser(arguments).parse_args(arguments, argparse.Namespace(words=["clipcheck", *arguments]))
    except SystemExit as stop:  # it has printed its help, or refused the options
        return int(stop.code or 0)
    try:
        return options.action(options)
    except InputError as error:
        print(f"clipcheck {options.command}: {masked(str(error), arguments)}", file=sys.stderr)
        return USAGE_ERROR


def _discard_output() -> None:
    """Python would try the write again as it exits, and change the exit code."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or else the process's own, and return its exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        code = _command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as head, has seen enough
        _discard_output()
        return INTERRUPTED if arguments[0] in _WITH_A_VERDICT else 0
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        _discard_output()
        print(f"clipcheck {arguments[0]}: {cannot_write(error.filename or 'the output', error)}", file=sys.stderr)
        return USAGE_ERROR
    return code
