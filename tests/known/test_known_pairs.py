"""A known failure hides no other fault, in `run --known` or in `diff`, and stays known under another seed."""

import itertools

import pytest
from msgspec.structs import replace

from clipcheck import cli, known
from clipcheck.core.results import CauseRecord, CheckRecord, ExpectedRecord, ImplRecord
from clipcheck.faults import catalogue
from clipcheck.faults.counting import ReplicatedOverCounted
from clipcheck.known import sizes
from clipcheck.reports import reading
from tests.samples import result, write

FAULTS = catalogue()
SAME_VALUES = [
    ("clip-not-applied", "generator-used-up"),
    ("norm-type-ignored", "string-inf-is-l2"),
    ("norm-in-bf16", "gradients-cast-to-bf16"),
    ("accumulation-dropped", "offload-drops-microbatches"),
    ("accumulates-in-bf16", "offload-accumulates-in-bf16"),
    ("loss-per-shard", "mean-of-microbatch-means"),
]
"""On the case of the second, each of these pairs gives the same values, so nothing could tell them apart."""
HALF_FIXED = ("hidden-shard-norm", "hidden-shard-norm-right-log")
"""The second takes the first's very steps, and only logs the right norm."""


def alike_pairs():
    """Pair the faults that are hardest to tell apart: those with the same cause, on the same kind of case."""

    def family(name):
        return FAULTS[name].cause, FAULTS[name].device, FAULTS[name].shown_by.partition("/")[0]

    for _, names in itertools.groupby(sorted(FAULTS, key=family), key=family):
        yield from (pair for pair in itertools.pairwise(names) if pair not in [*SAME_VALUES, HALF_FIXED])


@pytest.fixture
def gates(tmp_path, capsys):
    """Record the old results as known, and return whether `--known` and `diff` each let the new ones through."""

    def gates(olds, news, seed=0):
        old, new = (
            write(tmp_path / name, [replace(each, impl="mine") for each in own], impls={"mine": ImplRecord()}, seed=n)
            for name, own, n in (("old.jsonl", olds, 0), ("new.jsonl", news, seed))
        )
        capsys.readouterr()
        assert cli.main(["known", str(old)]) == 0
        (tmp_path / "known.toml").write_text(capsys.readouterr().out)
        (section,) = reading.read([new]).sections
        matcher = known.Matcher(known.read_entries([tmp_path / "known.toml"]), section.run)
        is_known = all(matcher.mark(each).known for each in section.results if each.problems)
        return is_known, cli.main(["diff", str(old), str(new)]) == 0

    return gates


@pytest.mark.parametrize(("first", "second"), list(alike_pairs()))
def test_a_known_fault_does_not_hide_another_of_its_kind(run_fault, gates, first, second):
    old, new = (run_fault(name, FAULTS[second].shown_by) for name in (first, second))
    if old.status == "unsupported":
        old = replace(old, status="pass")
    assert gates([old], [new]) == (False, False)


@pytest.mark.parametrize(("first", "second"), SAME_VALUES)
def test_the_pairs_that_are_left_out_give_the_same_values(run_fault, first, second):
    old, new = (run_fault(name, FAULTS[second].shown_by) for name in (first, second))
    assert old.failed and (old.checks, str(old.norms)) == (new.checks, str(new.norms))


def test_fixing_half_of_a_fault_passes_the_gates_and_undoing_that_fails_them(run_fault, gates):
    whole, half = (run_fault(name, FAULTS[HALF_FIXED[1]].shown_by) for name in HALF_FIXED)
    assert (gates([whole], [half]), gates([half], [whole])) == ((True, True), (False, False))


@pytest.mark.parametrize(
    "name",
    [
        *("replicated-over-counted", "scalars-left-out", "norm-of-partial", "norm-in-bf16", "clipped-group-by-group"),
        *("max-drops-nan", "empty-shard-raises", "head-frozen", "clip-before-sync", "loss-per-shard"),
    ],
)
def test_the_same_fault_stays_known_under_another_seed(run_fault, gates, name):
    old, new = (run_fault(name, FAULTS[name].shown_by, seed) for seed in (0, 1))
    assert new.problems
    assert gates([old], [new], seed=1) == (True, True)


class AndTooLarge(ReplicatedOverCounted):
    def across_stages(self, power):
        return 1.1 * super().across_stages(power)


class AndScalesTwice(ReplicatedOverCounted):
    def clip(self, parameters, *given):
        parameters = list(parameters)
        norm = super().clip(parameters, *given)
        for parameter in parameters:
            parameter.grad *= 0.9
        return norm


class AndCountsReplicas(ReplicatedOverCounted):
    def shard_groups(self, parameter):
        groups = super().shard_groups(parameter)
        return (*groups, groups[-1]) if parameter.ndim == 1 else groups


@pytest.mark.parametrize("worse", ["AndTooLarge", "AndScalesTwice", "AndCountsReplicas"])
def test_no_worse_fault_hides_behind_a_miscount_under_another_seed(lab, run_fault, gates, worse):
    listed, others = "planted/fsdp2-tp2/L2/fp32/basic", ["planted/fsdp2-tp2/L1/fp32/basic"]
    old = run_fault("replicated-over-counted", listed)
    for case, seed in itertools.product([listed, *others], [1, 2]):
        assert gates([old], [lab.run(f"tests.known.test_known_pairs:{worse}", case, seed=seed)], seed) == (False, False)


def wrong(factor=1.07, coefficient=None, name="basic", cause="unexplained", **fields):
    """Return a failure whose norm is `factor` times the right one."""
    coefficient = 0.5 / factor if coefficient is None else coefficient
    errors = {"norm": abs(factor - 1), "coefficient": abs(coefficient / 0.5 - 1)}
    return result(
        name,
        "fail",
        failed=list(errors),
        checks={
            check: CheckRecord(grade="outside", error=error, message=f"{error}") for check, error in errors.items()
        },
        expected=ExpectedRecord(norm=8.0, coefficient=0.5),
        norms=[8.0 * factor],
        coefficients=[coefficient],
        cause=cause,
        causes=[CauseRecord(kind=cause, **fields)],
    )


def raises(exception, detail):
    cause = CauseRecord(kind="raises", exception=exception, detail=f"{exception}: {detail}")
    return result(status="error", cause="raises", cause_detail=cause.detail, causes=[cause])


def counted(name="basic", factor=1.41, **changes):
    fields = {"placement": "(Shard(0), Replicate)", "axes": ["tp"], "parameters": ["norm.weight"]} | changes
    failure = wrong(factor, name=name, cause="over-counted", **fields)
    return replace(failure, causes=[replace(failure.causes[0], factor=2.0)])


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (wrong(1.07), wrong(1000.0)),
        (wrong(1000.0), wrong(1.07)),
        (wrong(1.07), wrong(0.93)),
        (wrong(1.07), wrong(float("inf"))),
        (wrong(1.001, cause="precision"), wrong(1000.0, 0.0)),
        (wrong(1 + 1e-7, cause="precision"), wrong(1.001, cause="precision")),
        (counted(), replace(counted(), coefficients=[0.0])),
        (counted(), counted(axes=["ddp"])),
        (counted(), counted(placement="(Replicate, Replicate)")),
        (counted(), counted(parameters=["norm.weight", "head.weight"])),
        (counted(), replace(counted(), causes=[*counted().causes, CauseRecord(kind="not-scaled")])),
        (raises("NotImplementedError", "not yet"), raises("NameError", "name 'x' is not defined")),
        (raises("RuntimeError", "empty tensor"), raises("RuntimeError", "mixed meshes")),
        (raises("NotImplementedError", "not yet"), wrong()),
    ],
)
def test_another_cause_or_size_fails_both_gates(gates, old, new, seed):
    assert gates([old], [old], seed) == (True, True)
    assert gates([old], [new], seed) == (False, False)


@pytest.mark.parametrize("factor", [5e-324, 2e-308, 1e-200, 1e200, 1e308])
def test_the_range_of_an_extreme_factor_holds_it_and_neither_zero_nor_inf(factor):
    around = sizes.around_factor(factor)
    assert (around.holds(factor), around.holds(0.0), around.holds(float("inf"))) == (True, False, False)


def test_a_fault_of_roughly_the_same_size_stays_known(gates):
    assert gates([wrong(1.07)], [wrong(1.08)]) == (True, True)
    assert gates([wrong(1.0001, cause="precision")], [wrong(0.996, cause="precision")]) == (True, True)


def test_a_hang_stays_known_when_its_line_moves(gates):
    def hang(detail):
        return result(status="hang", cause="deadlock", causes=[CauseRecord(kind="deadlock", detail=detail)])

    old = hang("in all_reduce at clip.py:12")
    assert gates([old], [hang("in all_reduce at clip.py:15")]) == (True, True)
    assert gates([old], [hang("in barrier at clip.py:12")]) == (False, False)


@pytest.mark.parametrize(
    ("fault", "seed", "passes"),
    [(counted, 1, True), (counted, 0, False), (lambda name: wrong(name=name, cause="not-scaled"), 1, False)],
)
def test_only_another_seed_lets_only_a_fault_of_chance_reach_another_case(gates, fault, seed, passes):
    assert gates([fault("basic"), result("lone")], [fault("basic"), fault("lone")], seed) == (passes, passes)


@pytest.mark.parametrize(
    "new",
    [
        counted("lone", factor=3.0),
        replace(counted(), id="planted/ddp4/L2/fp32/basic", layout="ddp4"),
        replace(counted(), failed=["norm", "coefficient", "untouched"]),
    ],
    ids=["larger than its count allows", "another layout", "a check that no norm decides"],
)
def test_another_seed_reaches_only_so_far(gates, new):
    olds = [counted(), replace(result(), id=new.id)][: 1 + (new.id != counted().id)]
    assert gates(olds, [each for each in [counted()] if each.id != new.id] + [new], seed=1) == (False, False)


def test_results_of_the_first_release_are_a_baseline_for_the_same_fault_only(gates):
    old = replace(counted(), causes=[])
    both = replace(counted(), causes=[*counted().causes, CauseRecord(kind="local-logged")])
    assert gates([old], [both]) == (True, True)
    assert gates([old], [wrong(1000.0, 0.0)]) == (False, False)


def test_a_run_says_how_a_listed_case_differs_and_fails(run_suite, tmp_path, capsys):
    options = ["--impl", f"{tmp_path}/mine.py:clip", "--case", "planted/fsdp1/L2/fp32/basic"]
    source = "def clip(parameters, max_norm, norm_type):\n    {}\n"
    (tmp_path / "mine.py").write_text(source.format("raise NotImplementedError('not yet')"))
    assert run_suite(*options, folder="old").returncode == 1
    cli.main(["known", str(tmp_path / "old")])
    (tmp_path / "known.toml").write_text(capsys.readouterr().out)
    (tmp_path / "mine.py").write_text(source.format("return undefined_name"))
    new = run_suite(*options, "--known", str(tmp_path / "known.toml"), folder="new")
    assert (new.returncode, "its exception is 'NameError', not 'NotImplementedError'" in new.stdout) == (1, True)
