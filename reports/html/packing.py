"""The page's data: a small index of every case, and compressed blocks that are opened only when needed."""

import base64
import gzip
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from clipcheck.core.results import ALWAYS_PRESENT, BAD, CheckRecord, ParamRecord, Result, Run
from clipcheck.reports import tally, terms
from clipcheck.reports.advice import GroupedAdvice
from clipcheck.reports.cause_text.phrases import with_few_digits
from clipcheck.reports.encoding import to_json
from clipcheck.reports.failures import DIAGNOSIS_FAILED, fixes_of, ranks_at_fault, sentence_of
from clipcheck.reports.findings import Finding
from clipcheck.reports.html.comparisons import VOCABULARY, comparisons_of, steps_of, three_digits
from clipcheck.reports.not_judged import Withheld
from clipcheck.reports.summary_text import plural

CASES_IN_A_BLOCK = 400
DETAIL_BYTES = 8_500_000
"""Past this, cases are listed without their values, so that the page stays under 10 MB."""
_PLAIN_DETAILS = (
    *("suite", "failed", "known", "diagnosis", "diagnosis_error", "reason", "unlock", "unlike_known", "advice"),
    *("trouble", "features", "mesh", "mesh_ranks", "ranks", "reference", "notes"),
    *("not_judged", "step"),
)
_ROUNDED = frozenset({"error", "bound", "reference_error", "reference_bound", "copies_error"})


class Packed(NamedTuple):
    """The page's blocks of data by name, and a notice if some values were left out."""

    blocks: dict[str, str]
    notices: list[str]


class Summaries(NamedTuple):
    """The parts of the page that each stand for some cases, and are counted again under every filter."""

    findings: Sequence[Finding]
    advice: Sequence[GroupedAdvice]
    withheld: Sequence[tuple[tally.ImplResults, Withheld]]


def _block(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _block_of_list(members: Iterable[Any]) -> str:
    """Each is encoded by itself, since a NaN slows all that is encoded with it."""
    return _block(f"[{','.join(map(to_json, members))}]")


def _details(run: Run, result: Result, sentences: Mapping[int, tuple[str, str]]) -> dict[str, Any]:
    details = {name: value for name in _PLAIN_DETAILS if (value := getattr(result, name)) or name in ALWAYS_PRESENT}
    if result.collectives is not None:
        details["collectives"] = result.collectives
    details |= {"rerun": run.rerun_command(result.impl, result.id), "calls": result.calls}
    if result.norms and not result.calls:  # the only call of a planted case has the number 0
        details["calls"] = [result.as_call(len(result.steps), result.failed)]
    details["checks"] = {name: _shown_check(check) for name, check in result.checks.items()}
    details["params"] = list(map(_shortened, result.params))
    if result.steps:
        details["steps"] = steps_of(result)
    if result.status in BAD:
        details["at_fault"] = ranks_at_fault(result)
        details["fixes"] = fixes_of(result)
        details["sites"] = list(dict.fromkeys(cause.site for cause in result.causes if cause.site))
        whole = (result.diagnosis, "".join(details["fixes"][:1]))
        details["sentences"] = {number: texts for number, texts in sentences.items() if texts != whole}
    return details


def _shown_check(check: CheckRecord) -> dict[str, Any]:
    return _shortened(check) | {"grade": terms.grade_in_words(check)}


def _shortened(record: CheckRecord | ParamRecord) -> dict[str, Any]:
    fields = msgspec.to_builtins(record)
    fields.pop("ulps", None)
    for name in fields.keys() & _ROUNDED:
        fields[name] = three_digits(fields[name])
    if "message" in fields:
        fields["message"] = with_few_digits(fields["message"])
    return fields


def _sentences(findings: Sequence[Finding]) -> dict[tuple[str, str], dict[int, tuple[str, str]]]:
    """Return each failure's cause and fix under each of its findings, by the label of its group and its case id."""
    sentences: dict[tuple[str, str], dict[int, tuple[str, str]]] = {}
    for number, finding in enumerate(findings):
        for result in finding.results:
            sentences.setdefault((finding.group.label, result.id), {})[number] = (
                sentence_of(result),
                result.causes[0].fix,
            )
    return sentences


def _members(summaries: Summaries, numbers: Mapping[tuple[str, str], int]) -> dict[str, list[list[int]]]:
    """Return the numbers of the cases of each summary, the most ordinary first."""
    kinds = {
        "finding": [(finding.group, finding.results) for finding in summaries.findings],
        "advice": [(advice.group, advice.results) for advice in summaries.advice],
        "reason": [(group, withheld.results) for group, withheld in summaries.withheld],
    }
    return {
        kind: [[numbers[group.label, result.id] for result in results] for group, results in parts]
        for kind, parts in kinds.items()
    }


def _overview(
    groups: Sequence[tally.ImplResults],
    cases: Sequence[tuple[int, Run, Result]],
    summaries: Summaries,
    glyphs: Mapping[str, str],
) -> dict[str, str]:
    """Return the blocks of the parity tables, and that of the index. Each case comes with its group's number."""
    blocks: dict[str, str] = {}
    compared: set[tuple[str, str]] = set()
    for number, group in enumerate(groups):
        tables = comparisons_of(group)
        blocks[f"parity-{number}"] = _block_of_list(tables)
        compared.update((group.label, column["id"]) for table in tables for column in table["columns"])
    keys = [(groups[number].label, result.id) for number, _, result in cases]
    results = [result for _, _, result in cases]
    norms = list(map(tally.norm_column, results))
    index = {
        "groups": [group.label for group in groups],
        "layouts": sorted({result.layout for result in results}, key=tally.layout_order),
        "norms": [[n, tally.norm_title(n)] for n in sorted(set(norms), key=tally.norm_order)],
        "glyphs": glyphs,
        "terms": {"grades": terms.GRADES, "checks": terms.CHECKS, "prose": terms.IN_PROSE},
        "diagnosisFailed": DIAGNOSIS_FAILED,
        "block": CASES_IN_A_BLOCK,
        "members": _members(summaries, {key: number for number, key in enumerate(keys)}),
        "cases": {
            "group": [number for number, _, _ in cases],
            "compared": [int(key in compared) for key in keys],
            "norm": norms,
            **{
                name: [getattr(result, name) for result in results]
                for name in ("id", "layout", "dtype", "status", "outcome")
            },
        },
    }
    blocks["index"] = _block(to_json(index | VOCABULARY))
    return blocks


def pack(groups: Sequence[tally.ImplResults], summaries: Summaries, glyphs: Mapping[str, str]) -> Packed:
    """Pack the cases for the page. Failures come first, so they are the last to lose their values."""
    cases = [(number, run, result) for number, group in enumerate(groups) for run, result in group.cases.values()]
    cases.sort(key=lambda case: (case[2].outcome not in BAD, case[2].status not in BAD, case[0], case[2].id))
    blocks = _overview(groups, cases, summaries, glyphs)
    size, sentences = sum(map(len, blocks.values())), _sentences(summaries.findings)
    for start in range(0, len(cases), CASES_IN_A_BLOCK):
        block = _block_of_list(
            _details(run, result, sentences.get((groups[number].label, result.id), {}))
            for number, run, result in cases[start : start + CASES_IN_A_BLOCK]
        )
        size += len(block)
        if size > DETAIL_BYTES:
            notice = f"To keep this page small, {plural(len(cases) - start, 'case')} are listed without their values."
            return Packed(blocks, [f"{notice} The results file has them."])
        blocks[f"cases-{start // CASES_IN_A_BLOCK}"] = block
    return Packed(blocks, [])
