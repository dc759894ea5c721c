"""Defines the options of `check`, `record`, `compare` and `parity`, and checks them."""

import argparse
import ast
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clipcheck.core.command_line import seconds, whole_number
from clipcheck.core.declarations import Declarations
from clipcheck.core.errors import InputError, suggest
from clipcheck.core.recording_format import FIRST_STEPS, NO_CLIP, POLICIES
from clipcheck.recording.declarations import read_declarations

_COUNT = whole_number(1)
_NAME = re.compile(r"\w[\w.+-]{0,99}")


def _names_in(file: Path) -> set[str] | None:
    """Return every name that a Python file could define, or None if that does not show without running it."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):  # the job may have a later Python
        return None
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.asname or node.name.partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return None if "*" in names else names


def _clip(text: str) -> str:
    if text == NO_CLIP:
        return text
    where, _, name = text.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise argparse.ArgumentTypeError(f"{text!r} should be pkg.mod:function, file.py:function or none")
    if not where.endswith(".py"):
        return text
    if not Path(where).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {where}. Check the path")
    names, first = _names_in(Path(where)), name.partition(".")[0]
    if names is not None and first not in names:
        raise argparse.ArgumentTypeError(f"{where} defines no {first}.{suggest(first, names)} Check the name")
    return f"{Path(where).resolve()}:{name}"


class _Once(argparse.Action):
    """Refuses a second value, which would silently take the place of the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            parser.error(f"{option} is given twice. Give it once.")
        setattr(namespace, self.dest, value)


def _add_for_jobs(add: Callable[..., Any]) -> None:
    add(
        "--clip",
        action=_Once,
        type=_clip,
        metavar="FUNCTION",
        help="a clip that is written by hand, as pkg.mod:name or file.py:name; or none, for a job that has no clip",
    )
    add("--device", choices=("sim", "cpu", "cuda"), help="sim gives the job simulated GPUs, and cpu hides real ones")
    add("--timeout", type=seconds, metavar="S", help="end a job that runs longer than this")
    _add_policy(add)


def _add_policy(add: Callable[..., Any]) -> None:
    add(
        "--policy",
        action="append",
        default=[],
        choices=POLICIES,
        help="how the job is meant to weigh tokens, or to treat NaN gradients. Repeatable.",
    )


def _add_known(add: Callable[..., Any]) -> None:
    add("--known", action="append", default=[], type=Path, metavar="FILE", help="known failures, in TOML. Repeatable.")


def _add_for_comparisons(add: Callable[..., Any]) -> None:
    _add_known(add)
    add("--bitwise", action="store_true", help="fail whatever differs from the reference in any bit")
    _add_report_dir(add)


def _add_report_dir(add: Callable[..., Any]) -> None:
    add("--report-dir", type=Path, default=Path("clipcheck-report"), metavar="DIR", help="default: clipcheck-report")


def add_record_options(add: Callable[..., Any]) -> None:
    """Add the options of `record`, with argparse's function for adding one."""
    add("--out", type=Path, required=True, metavar="DIR", help="the folder of the recording and of its report")
    add("--steps", type=_COUNT, metavar="N", help="stop the job after N steps. Otherwise it runs to its end.")
    add("--every", type=_COUNT, metavar="N", help="record every N-th step, beside steps 1 to 4, 8, 16 and so on")
    add("--keep-weights", action="store_true", help="keep the initial weights whole, for another run's --start-from")
    _add_for_one_job(add)


def add_check_options(add: Callable[..., Any]) -> None:
    """Add the options of `check`."""
    add("--steps", type=_COUNT, metavar="N", help=f"judge N steps before the probe (default: {FIRST_STEPS})")
    add("--align", action=argparse.BooleanOptionalAction, default=True, help="--no-align leaves out the probe")
    _add_report_dir(add)
    _add_for_one_job(add)


def _add_for_one_job(add: Callable[..., Any]) -> None:
    _add_for_jobs(add)
    add("--declare", action="append", default=[], type=Path, metavar="FILE", help="plain shards and names, in TOML")
    add("--start-from", type=Path, metavar="DIR", help="load the initial weights of this recording")
    _add_known(add)
    add("job", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the command that starts the job")


def add_compare_options(add: Callable[..., Any]) -> None:
    """Add the options of `compare`."""
    add("reference", type=Path, metavar="REFERENCE_DIR", help="a recording. By itself, it is judged alone.")
    add("others", nargs="*", type=Path, metavar="DIR", help="the recordings to compare with it")
    add("--clip", choices=[NO_CLIP], help="say that the jobs have no clip")
    _add_policy(add)
    _add_for_comparisons(add)


def add_parity_options(add: Callable[..., Any]) -> None:
    """Add the options of `parity`."""
    add("--run", action="append", default=[], metavar="NAME=COMMAND", help="a job. The first is the reference.")
    add("--steps", type=_COUNT, metavar="N", help="stop each job after N steps (default: 3)")
    _add_for_jobs(add)
    add("--declare", action="append", default=[], metavar="[NAME=]FILE", help="as for record, for one job or for all")
    add("--start-from", metavar="NAME|DIR", help="load the initial weights of the first job, or of a recording")
    add(
        "--align",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="turn dropout off, probe, and give the reference each job's weights and batches. --no-align does none.",
    )
    add(
        "--measure",
        action=argparse.BooleanOptionalAction,
        help="run the reference again from weights moved by one rounding. Default: if rounding may explain a failure.",
    )
    _add_for_comparisons(add)


def command_of(words: list[str], usage: str) -> list[str]:
    """Return the command that follows the options. `usage` is how a right call begins."""
    command = words[1:] if words[:1] == ["--"] else words
    if not command:
        raise InputError(f"give the job's command after `--`, as in `{usage} -- python train.py`.")
    return command


def commands_of(runs: list[str]) -> dict[str, str]:
    """Return each command of `--run` by its name."""
    commands: dict[str, str] = {}
    for run in runs:
        name, _, command = run.partition("=")
        if not _NAME.fullmatch(name) or not command.strip():
            raise InputError(
                f"--run {run!r}: give a name of letters, digits and .+-_, then = and the command, "
                "as in --run one='python train.py'."
            )
        if name.casefold() in map(str.casefold, commands):
            raise InputError(f"--run {name} is given twice. Give each job a name of its own.")
        commands[name] = command
    if len(commands) < 2:
        raise InputError("give --run at least twice, the reference first. To judge one job, use `clipcheck check`.")
    return commands


def declarations_of(given: list[str], names: list[str]) -> dict[str, Declarations]:
    """Return what is declared of each job. The files for one job come before those for all."""
    for_all: list[Path] = []
    for_one: dict[str, list[Path]] = {name: [] for name in names}
    for word in given:
        name, _, file = word.partition("=")
        if Path(word).exists() or not file:
            for_all.append(Path(word))
        elif name in names:
            for_one[name].append(Path(file))
        else:
            raise InputError(f"--declare {word}: no --run is named {name!r}.{suggest(name, names)} Check the name.")
    return {name: read_declarations(*files, *for_all) for name, files in for_one.items()}
