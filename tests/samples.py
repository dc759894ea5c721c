"""Results for the tests of the reports: one real run, and constructed records."""

from clipcheck.core.results import AdviceRecord, CauseRecord, End, ParamRecord, RankRecord, Result, Run
from clipcheck.reports.writing import to_line
from tests.conftest import ROOT, cases

RELEASE = ROOT / "tests/formats/338c143"
OVER_COUNTS, RAISES = "fault:summed-over-replicas", "tests.subjects.unruly:raises"
HOSTILE = "</script><script>alert(1)</script><img src=x onerror=alert(2)> | `a` [b](c) ' \" \u2028"
FINISHED = End()
_CHOSEN = {
    "torch": ["p*/fsdp2/L[2i]*/fp32/basic", "planted/fsdp2/L2/fp16/squares-overflow", "planted/pp2/L2/fp32/basic"],
    OVER_COUNTS: [
        *(f"parity/{layout}/L2/fp32/basic" for layout in ("fsdp2", "ddp2-fsdp2")),
        *(f"trained/{layout}/L2/fp32/mlp" for layout in ("fsdp2", "ddp2-fsdp2")),
    ],
    RAISES: ["planted/fsdp2/L[12]/fp32/basic"],
}


def write_sample(lab, path):
    impls = {impl: lab.host(impl).declaration.to_record() for impl in _CHOSEN}
    results = [lab.run(impl, case) for impl, patterns in _CHOSEN.items() for case in cases(*patterns)]
    write(path, results, impls=impls)


def write(path, results, torch="2.13.0", end=FINISHED, **fields):
    versions = {"clipcheck": "0", "torch": torch}
    run = Run(versions=versions, device="cpu", backend="gloo", command="clipcheck run", **fields)
    path.write_text("".join(map(to_line, filter(None, [run, *results, end]))))
    return path


def holds(written, kept):
    """Return whether JSON has every value of some that was kept. It may add fields, and leave out empty ones."""
    if isinstance(kept, dict):
        return all(holds(written[key], kept[key]) if key in written else kept[key] in (None, "", []) for key in kept)
    if isinstance(kept, list):
        return len(written) == len(kept) and all(map(holds, written, kept))
    return written == kept


def case(where, status="pass", impl="mine", **fields):
    """Return the result of a planted case, such as "fsdp2/L2/fp32/basic"."""
    layout, norm, dtype, _ = where.split("/")
    named = {"id": f"planted/{where}", "suite": "planted", "layout": layout, "norm": norm[1:], "dtype": dtype}
    return Result(**named, impl=impl, status=status, **fields)


def result(name="basic", status="pass", impl="mine", **fields):
    return case(f"fsdp2/L2/fp32/{name}", status, impl, **fields)


def hostile():
    """Return a result that has markup in every text that a user controls."""
    texts = dict.fromkeys(("diagnosis", "diagnosis_error", "reason", "trouble", "unlike_known", "unlock"), HOSTILE)
    ranks = [RankRecord(rank=0, state="raised", detail=HOSTILE, stack=HOSTILE, output=HOSTILE)]
    params = [ParamRecord(name=HOSTILE)]
    advice = [AdviceRecord(kind=HOSTILE, title=HOSTILE, sentence=HOSTILE)]
    return result("basic", "error", HOSTILE, **texts, ranks=ranks, params=params, advice=advice, mesh=[(HOSTILE, 1)])


COUNTED_TWICE = CauseRecord(
    kind="over-counted",
    sentence="`embed.weight` is counted 2 times.",
    parameters=("embed.weight",),
    placement="(Replicate, Shard(0)) on (ddp, fsdp)",
    axes=("ddp",),
    factor=2.0,
)
LOGGED_LOCALLY = CauseRecord(kind="local-logged", sentence="Each rank logs a value that is not reduced.", ranks=(0, 1))
TRACEBACK = 'Traceback (most recent call last):\n  File "counting.py", line 9, in explain\nKeyError: <lost>\n'


def failure(name, *causes):
    """Return a failed result with these causes."""
    return result(
        name,
        "fail",
        failed=("norm", "logged", "grads"),
        causes=causes,
        cause=causes[0].kind,
        cause_detail=causes[0].detail,
        diagnosis=" ".join(cause.sentence for cause in causes),
    )


def with_several_causes():
    """Return a failure with two causes, one with only the first, and one on which the diagnosis raised."""
    return [
        failure("basic", COUNTED_TWICE, LOGGED_LOCALLY),
        failure("other", COUNTED_TWICE),
        result("undiagnosed", "fail", failed=("grads",), diagnosis_error=TRACEBACK),
    ]
