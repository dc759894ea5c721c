"""The page's data: a small index of every case, and compressed blocks that are opened only when needed."""

import base64
import gzip
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from clipcheck.core.results import BAD, Result, Run
from clipcheck.reports import parity, tally
from clipcheck.reports.encoding import to_json, to_json_value
from clipcheck.reports.failures import DIAGNOSIS_FAILED, ranks_at_fault
from clipcheck.reports.findings import Finding
from clipcheck.reports.summary_text import plural

CASES_IN_A_BLOCK = 400
DETAIL_BYTES = 7_000_000
"""Past this, cases are listed without their values, so that the page stays under 10 MB."""


class Packed(NamedTuple):
    """The page's blocks of data by name, and a notice if some values were left out."""

    blocks: dict[str, str]
    notices: list[str]


def _block(value: Any) -> str:
    return base64.b64encode(gzip.compress(to_json(value).encode(), 6, mtime=0)).decode()


def _details(run: Run, result: Result) -> dict[str, Any]:
    details = to_json_value(result) | {"rerun": run.rerun_command(result.impl, result.id)}
    for name in ("kind", "id", "seconds", "layout", "norm", "dtype", "first_step", "causes"):
        details.pop(name, None)
    details["checks"] = {name: _shortened(check) for name, check in details.get("checks", {}).items()}
    details["params"] = [_shortened(param) for param in details.get("params", ())]
    if result.status in BAD:
        details["at_fault"] = ranks_at_fault(result)
    return details


def _shortened(record: Mapping[str, Any]) -> dict[str, Any]:
    """Round errors to the three digits that are shown, since the other fourteen would be most of the page."""
    names = [
        name
        for name in ("error", "bound", "ulps", "reference_error", "reference_bound")
        if isinstance(record.get(name), float)
    ]
    return {**record, **{name: float(f"{record[name]:.3g}") for name in names}}


def _finding_numbers(findings: Sequence[Finding]) -> dict[tuple[str, str], list[int]]:
    """Return the findings that each failure counts under, by the label of its group and its case id."""
    numbers: dict[tuple[str, str], list[int]] = {}
    for number, finding in enumerate(findings):
        for result in finding.results:
            numbers.setdefault((finding.group.label, result.id), []).append(number)
    return numbers


def _parity(group: tally.Group) -> list[dict[str, Any]]:
    def row(found: parity.Row) -> dict[str, Any]:
        result = found.result
        steps = [[step.norm, step.due_norm] for step in result.steps]
        return {
            "placement": found.placement,
            "id": result.id,
            "cells": found.cells,
            "steps": steps,
            "departs": "trajectory" in result.failed,
        }

    return [
        {"title": table.title, "norm": table.norm, "coefficient": table.coefficient, "rows": list(map(row, table.rows))}
        for table in parity.tables(group)
    ]


def pack(groups: Sequence[tally.Group], findings: Sequence[Finding], glyphs: Mapping[str, str]) -> Packed:
    """Pack the cases for the page. Failures come first, so they are the last to lose their values."""
    finding_numbers = _finding_numbers(findings)
    cases = [(number, run, result) for number, group in enumerate(groups) for run, result in group.cases.values()]
    cases.sort(key=lambda case: (case[2].outcome not in BAD, case[2].status not in BAD, case[0], case[2].id))
    results = [result for _, _, result in cases]
    blocks = {f"parity-{number}": _block(_parity(group)) for number, group in enumerate(groups)}
    size, notices = sum(map(len, blocks.values())), []
    for start in range(0, len(cases), CASES_IN_A_BLOCK):
        block = _block([_details(run, result) for _, run, result in cases[start : start + CASES_IN_A_BLOCK]])
        size += len(block)
        if size > DETAIL_BYTES:
            notices.append(
                f"To keep this page small, {plural(len(cases) - start, 'case')} are listed without their values. "
                "The results file has them."
            )
            break
        blocks[f"cases-{start // CASES_IN_A_BLOCK}"] = block
    norms = list(map(tally.norm_column, results))
    index = {
        "groups": [group.label for group in groups],
        "layouts": sorted({result.layout for result in results}, key=tally.layout_order),
        "norms": [[n, tally.norm_title(n)] for n in sorted(set(norms), key=tally.norm_order)],
        "glyphs": glyphs,
        "columns": parity.COLUMNS,
        "diagnosisFailed": DIAGNOSIS_FAILED,
        "block": CASES_IN_A_BLOCK,
        "cases": {
            "group": [number for number, _, _ in cases],
            "findings": [finding_numbers.get((groups[number].label, result.id), []) for number, _, result in cases],
            "norm": norms,
            **{
                name: [getattr(result, name) for result in results]
                for name in ("id", "layout", "dtype", "status", "outcome")
            },
        },
    }
    return Packed({"index": _block(index), **blocks}, notices)
