"""`report.html`: one file that works offline. The verdict and findings are plain HTML; scripts draw the rest."""

import base64
import hashlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import jinja2
from markupsafe import Markup

from clipcheck.reports import recorded, summary_text, tally, terms
from clipcheck.reports.advice import advice_of
from clipcheck.reports.failures import DIAGNOSIS_FAILED, sentence_of
from clipcheck.reports.findings import ranked_findings
from clipcheck.reports.html.packing import Summaries, pack
from clipcheck.reports.html.weights import weights_grid
from clipcheck.reports.not_judged import nothing_judged, withheld_from
from clipcheck.reports.reading import Results

_FOLDER = Path(__file__).parent
_SCRIPTS = (
    *("elements.js", "cases.js", "address.js", "figures.js", "plots.js", "steps.js", "case.js", "panel.js"),
    *("banner.js", "summaries.js", "matrix.js", "heat.js", "parity.js", "main.js"),
)
GLYPHS = {
    "fail": "✗",
    "error": "!",
    "hang": "∞",
    "crash": "↯",
    "known": "◆",
    "pass": "✓",
    "unsupported": "⊘",
    "skip": "○",
}


def _prose(text: str) -> Markup:
    """Show names in backticks as code, and escape everything else."""
    parts = re.split(r"`([^`]+)`", text)
    return Markup("").join(Markup("<code>{}</code>").format(part) if i % 2 else part for i, part in enumerate(parts))


def render(results: Results) -> str:
    """Return the whole of report.html."""
    return "".join(pieces(results))


def pieces(results: Results) -> Iterator[str]:
    """Return the page in pieces. As one string it would take several times its size in memory."""
    groups, repeats = tally.groups_of(results)
    findings = ranked_findings(groups)
    counts = [tally.count(group.results) for group in groups]
    script = "\n".join((_FOLDER / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        prose=_prose,
        sentence=sentence_of,
        terms=terms.used_in,
        plural=summary_text.plural,
        hardware=summary_text.hardware,
        nothing_judged=nothing_judged,
        weights_grid=weights_grid,
    )
    withheld = [(group, reason) for group in groups for reason in withheld_from(group)]
    summaries = Summaries(findings, advice_of(groups), sorted(withheld, key=lambda pair: -pair[1].cases))
    packed = pack(groups, summaries, GLYPHS)
    return environment.get_template("report.html.jinja").generate(
        verdict=summary_text.verdict(results, groups),
        is_red=any(map(tally.is_red, counts)),
        is_partial=summary_text.is_partial(results, groups),
        notices=[*summary_text.notices(results, groups, repeats), *packed.notices],
        tight_entries=summary_text.tight_entries(results),
        groups=list(zip(groups, counts, strict=True)),
        ranks=[
            (rank, list(members)) for rank, members in itertools.groupby(enumerate(findings), lambda pair: pair[1].rank)
        ],
        advice=summaries.advice,
        withheld=summaries.withheld,
        jobs=[(group, recorded.table_of(group)) for group in groups if group.has_jobs],
        has_only_jobs=bool(groups) and all(group.has_jobs for group in groups),
        runs=[section.run for section in results.sections],
        glyphs=GLYPHS,
        diagnosis_failed=DIAGNOSIS_FAILED,
        blocks=packed.blocks,
        style=Markup((_FOLDER / "style.css").read_text(encoding="utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
