"""Reads results files, forgiving what can be forgiven and naming the cause of what cannot."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from clipcheck.core.errors import InputError
from clipcheck.core.memory import Remembering, without_collections
from clipcheck.core.results import SCHEMA, End, Line, Result, Run
from clipcheck.core.text_files import MIB, read_lines
from clipcheck.reports.sharing import PackedLines, SharedValues
from clipcheck.reports.upgrading import upgraded_result, upgraded_run
from clipcheck.reports.writing import FILE_NAME

MOST_BYTES = 1024 * MIB
_LINES = msgspec.json.Decoder(Line, strict=False)


@dataclass
class Section:
    """One run and its results. A merged file has several."""

    run: Run
    results: list[Result] = field(default_factory=list)
    end: End | None = None
    lines: PackedLines = field(default_factory=PackedLines, compare=False)
    """Its lines as they were read, with any fields that this version does not know."""


@dataclass
class Results(Remembering):
    """Everything that was read from some results files. Iterating gives each result with its run."""

    sections: list[Section] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sources: set[Path] = field(default_factory=set)

    def __iter__(self) -> Iterator[tuple[Run, Result]]:
        return ((section.run, result) for section in self.sections for result in section.results)

    @property
    def ends(self) -> list[End]:
        """Return the last line of each run that has one."""
        return [section.end for section in self.sections if section.end]

    @property
    def harness_errors(self) -> int:
        """Return how many cases the harness itself failed on."""
        return sum(end.harness_errors for end in self.ends)

    @property
    def cut_short(self) -> bool:
        """Return whether any run lacks its last line."""
        return any(section.end is None for section in self.sections)


@without_collections()
def read(paths: Iterable[Path]) -> Results:
    """Read results files, each only once. A folder stands for the results file in it."""
    results = Results()
    for path in paths:
        file = path / FILE_NAME if path.is_dir() else path
        if file.resolve() not in results.sources:
            results.sources.add(file.resolve())
            _read_file(file, results)
    return results


def _read_file(path: Path, results: Results) -> None:
    section, shared = None, SharedValues()
    broken: InputError | None = None  # only the last line may be so
    for number, line in enumerate(read_lines(path, MOST_BYTES), 1):
        line = line.removesuffix("\n").removeprefix("\ufeff")  # files that were joined keep their byte order marks
        if not line.strip():
            continue
        if broken:
            raise broken
        where = f"{path}, line {number}"
        if section is not None and (result := _sound_result(line)):
            section.results.append(upgraded_result(shared.share(result)))
            section.lines.append(line)
            continue
        try:
            data = json.loads(line)
        except (ValueError, RecursionError) as error:
            if section is None:
                raise _not_results(path) from error
            broken = InputError(f"{where} is not JSON ({error}). Restore the file, or delete that line.")
            continue
        kind = data.get("kind") if isinstance(data, dict) else None
        if kind == "run":
            _check_schema(data.get("schema"), where)
            section = Section(upgraded_run(parse_record(data, where)))
            results.sections.append(section)
        elif section is None:
            raise _not_results(path)
        elif kind == "result":
            section.results.append(upgraded_result(parse_record(data, where)))
        elif kind == "end":
            section.end = parse_record(data, where)
        else:
            raise InputError(f"{where} is not a run, a result or an end. Restore the file, or delete that line.")
        section.lines.append(line)
    if section is None:
        raise InputError(f"{path} is empty: the run ended before its first case. Run it again.")
    if broken:
        results.warnings.append(f"The last line of {path.name} was cut off, and is left out.")


def _sound_result(line: str) -> Result | None:
    """Return the result on a line that is as clipcheck writes it. Any other line is looked at more slowly."""
    try:
        record = _LINES.decode(line)
    except (msgspec.DecodeError, RecursionError):
        return None
    return record if isinstance(record, Result) else None


def _not_results(path: Path) -> InputError:
    return InputError(
        f'{path} is not a clipcheck results file: its first line should be an object with "kind": "run". '
        f"Give the {FILE_NAME} from a report folder, with one JSON object on each line."
    )


def _check_schema(schema: Any, where: str) -> None:
    if type(schema) is not int or schema < 1:
        raise InputError(f'{where}: "schema" should be a version number, not {schema!r}. Restore the file.')
    if schema > SCHEMA:
        raise InputError(
            f"{where} has schema {schema}, and this clipcheck reads up to {SCHEMA}. Upgrade clipcheck to open it."
        )


def parse_record(data: dict[str, Any], where: str) -> Any:
    """Return the run, result or end that a JSON object holds. Fields that this version does not know are ignored."""
    try:
        return msgspec.convert(data, Line, strict=False)  # strict mode would refuse "nan" and "inf" as numbers
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(
            f"{where}: {error}. Restore the file, or delete that line. If a later clipcheck wrote it, upgrade."
        ) from error
