"""One real run, with every kind of result in it, for the tests of the reports."""

import dataclasses

from clipcheck.core.results import End, Result, Run
from clipcheck.reports.writing import to_line
from tests.conftest import cases

OVER_COUNTS, RAISES = "fault:summed-over-replicas", "tests.subjects.unruly:raises"
HOSTILE = "</script><script>alert(1)</script><img src=x onerror=alert(2)> | `a` [b](c) ' \" \u2028"
_CHOSEN = {
    "torch": ["p*/fsdp2/L[2i]*/fp32/basic", "planted/fsdp2/L2/fp16/squares-overflow", "planted/pp2/L2/fp32/basic"],
    OVER_COUNTS: [
        *(f"parity/{layout}/L2/fp32/basic" for layout in ("fsdp2", "ddp2-fsdp2")),
        *(f"trained/{layout}/L2/fp32/mlp" for layout in ("fsdp2", "ddp2-fsdp2")),
    ],
    RAISES: ["planted/fsdp2/L[12]/fp32/basic"],
}


def write_sample(lab, path):
    impls = {impl: dataclasses.asdict(lab.host(impl).declaration) for impl in _CHOSEN}
    results = [lab.run(impl, case) for impl, patterns in _CHOSEN.items() for case in cases(*patterns)]
    write(path, results, impls=impls)


def write(path, results, torch="2.13.0", **run):
    records = [Run({"clipcheck": "0", "torch": torch}, "cpu", "gloo", command="clipcheck run", **run), *results, End()]
    path.write_text("".join(map(to_line, records)))
    return path


def result(name="basic", status="pass", impl="mine", **fields):
    return Result(f"planted/fsdp2/L2/fp32/{name}", impl, "planted", "fsdp2", "2", "fp32", status, **fields)


def hostile():
    """Every text that a user controls."""
    texts = dict.fromkeys(("diagnosis", "reason", "trouble"), HOSTILE)
    ranks = [{"rank": 0, "state": "raised", "detail": HOSTILE, "stack": HOSTILE, "output": HOSTILE}]
    return result("basic", "error", HOSTILE, **texts, ranks=ranks, params=[{"name": HOSTILE}], mesh=[[HOSTILE, 1]])
