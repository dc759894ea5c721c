"""Writes the report files beside a results file."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from clipcheck.core.errors import InputError, cannot_write
from clipcheck.core.memory import without_collections
from clipcheck.core.text_files import write_whole
from clipcheck.reports import html, markdown
from clipcheck.reports.reading import Results
from clipcheck.reports.writing import FILE_NAME, MERGED_MARK, check_replaceable, to_line


def wrote(paths: Sequence[Path]) -> str:
    """Return the line that says where the files of one report are."""
    return f"wrote {paths[0].parent}: {', '.join(path.name for path in paths)}"


@without_collections()
def write_views(results: Results, folder: Path) -> list[Path]:
    """Write report.md and report.html into the folder, and return their paths."""
    written = [folder / "report.md", folder / "report.html"]
    write_whole(written[0], [markdown.render(results)])
    write_whole(written[1], html.pieces(results))
    return written


def write_report(results: Results, folder: Path) -> list[Path]:
    """Write the views and one results file that holds every run. A results file that was not read is kept."""
    check_replaceable(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(folder, error) from error
    merged = folder / FILE_NAME
    is_source = merged.resolve() in results.sources
    if merged.is_file() and not is_source and not (folder / MERGED_MARK).exists():
        raise InputError(f"{merged} holds another run. Name it among the results too, or choose another --out.")
    if is_source and len(results.sources) == 1:
        return write_views(results, folder)
    if not is_source:
        write_whole(folder / MERGED_MARK, ["results.jsonl here was merged from other files, and may be replaced.\n"])
    write_whole(merged, _merged_lines(results))
    return [merged, *write_views(results, folder)]


def _merged_lines(results: Results) -> Iterator[str]:
    """Only a run's first line is written anew, since an earlier release may have left secrets in it."""
    for section in results.sections:
        yield to_line(section.run)
        for line in itertools.islice(section.lines, 1, None):
            yield f"{line}\n"
