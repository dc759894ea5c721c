"""Writes the report files beside a results file."""

from pathlib import Path

from clipcheck.core.errors import InputError
from clipcheck.reports import html, markdown
from clipcheck.reports.reading import Results
from clipcheck.reports.writing import FILE_NAME, MERGED_MARK, to_line


def write_views(results: Results, folder: Path) -> list[Path]:
    """Write report.md and report.html into the folder, and return their paths."""
    written = []
    for name, render in (("report.md", markdown.render), ("report.html", html.render)):
        written.append(folder / name)
        written[-1].write_text(render(results), encoding="utf-8", errors="replace")
    return written


def write_report(results: Results, folder: Path) -> list[Path]:
    """Write the views and one results file that holds every run. A results file that was not read is kept."""
    merged = folder / FILE_NAME
    is_source = merged.resolve() in results.sources
    if merged.is_file() and not is_source and not (folder / MERGED_MARK).exists():
        raise InputError(f"{merged} holds another run. Name it among the results too, or choose another --out.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if is_source and len(results.sources) == 1:
            return write_views(results, folder)
        draft = merged.with_suffix(".tmp")
        with draft.open("w", encoding="utf-8") as file:
            for section in results.sections:
                file.writelines(map(to_line, filter(None, [section.run, *section.results, section.end])))
        draft.replace(merged)
        if not is_source:
            (folder / MERGED_MARK).write_text("results.jsonl here was merged from other files, and may be replaced.\n")
        return [merged, *write_views(results, folder)]
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another --out.") from error
