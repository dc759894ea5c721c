"""Writes a known-failures file from results."""

import json
from collections.abc import Iterable

from clipcheck.known.reading import SCHEMA
from clipcheck.reports import tally
from clipcheck.reports.findings import findings_of
from clipcheck.reports.reading import Results


def _quoted(text: str) -> str:
    """Return a TOML string. It is a JSON string, except that it can hold neither DEL nor half a surrogate pair."""
    return json.dumps(text.encode(errors="replace").decode(), ensure_ascii=False).replace("\x7f", "\\u007f")


def _literal(case_ids: Iterable[str]) -> str:
    return "".join(f"    {_quoted(case_id)},\n" for case_id in sorted(case_ids))


def known_file(results: Results) -> str:
    """Return a known-failures file that names its cases and checks exactly, so that no other failure can hide."""
    entries: dict[tuple[str, tuple[str, ...], str], set[str]] = {}
    for group in tally.groups_of(results)[0]:
        reasons: dict[str, list[str]] = {}
        for finding in findings_of(group):
            reason = finding.smallest.reason or finding.smallest.diagnosis or finding.title
            for result in finding.results:
                reasons.setdefault(result.id, []).append(reason)
        for case_id, own in reasons.items():
            _, result = group.cases[case_id]
            reason = " ".join(dict.fromkeys(own))  # a case with several causes still gets one entry
            entries.setdefault((result.impl, tuple(result.problems), reason), set()).add(case_id)
    blocks = [f"# Written by `clipcheck known`. Remove each entry when its fault is fixed.\nschema = {SCHEMA}\n"]
    if any(section.run.device == "sim" for section in results.sections):
        blocks.insert(0, "# Seen on simulated GPUs. No GPU was used.")
    for (impl, checks, reason), case_ids in entries.items():
        blocks.append(
            f"[[known]]\nimpl = {_quoted(impl)}\nreason = {_quoted(reason)}\n"
            f"checks = [{', '.join(map(_quoted, checks))}]\ncases = [\n{_literal(case_ids)}]\n"
        )
    return "\n".join(blocks)
