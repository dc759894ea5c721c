"""Writes the report files beside a results file."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from clipcheck.core.errors import NO_ROOM, InputError, cannot_write
from clipcheck.reports import html, markdown
from clipcheck.reports.reading import Results
from clipcheck.reports.writing import FILE_NAME, MERGED_MARK, check_replaceable, to_line


def _write_whole(path: Path, pieces: Iterable[str]) -> None:
    """Write all of a file or, on a full disk, none of it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", errors="replace") as file:
            file.writelines(pieces)
    except OSError as error:
        if error.errno in NO_ROOM and path.is_file():
            path.unlink()
        raise cannot_write(path, error) from error


def wrote(paths: Sequence[Path]) -> str:
    """Return the line that says where the files of one report are."""
    return f"wrote {paths[0].parent}: {', '.join(path.name for path in paths)}"


def write_views(results: Results, folder: Path) -> list[Path]:
    """Write report.md and report.html into the folder, and return their paths."""
    written = []
    for name, render in (("report.md", markdown.render), ("report.html", html.render)):
        written.append(folder / name)
        _write_whole(written[-1], [render(results)])
    return written


def write_report(results: Results, folder: Path) -> list[Path]:
    """Write the views and one results file that holds every run. A results file that was not read is kept."""
    check_replaceable(folder)
    merged = folder / FILE_NAME
    is_source = merged.resolve() in results.sources
    if merged.is_file() and not is_source and not (folder / MERGED_MARK).exists():
        raise InputError(f"{merged} holds another run. Name it among the results too, or choose another --out.")
    if is_source and len(results.sources) == 1:
        return write_views(results, folder)
    if not is_source:
        _write_whole(folder / MERGED_MARK, ["results.jsonl here was merged from other files, and may be replaced.\n"])
    records = (record for section in results.sections for record in (section.run, *section.results, section.end))
    draft = merged.with_name(f".{FILE_NAME}.{os.getpid()}")  # the merged file may be one of the sources
    _write_whole(draft, map(to_line, filter(None, records)))
    try:
        draft.replace(merged)
    except OSError as error:
        raise cannot_write(merged, error) from error
    return [merged, *write_views(results, folder)]
