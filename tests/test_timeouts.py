"""An implementation that keeps timing out is stopped, and loses no case that it would have finished."""

import pytest

from clipcheck.fixtures import registry, timeouts
from clipcheck.fixtures.planted.features import features_of
from clipcheck.fixtures.selection import Selection
from tests.conftest import read_lines

CASES = sorted(registry.all_cases(Selection("quick")), key=lambda case: (case.layout.ranks, case.layout.axes))


def walk(hangs):
    """Returns how many cases timed out, and how many were left out that would have finished."""
    timed_out, finished, lost = [], set(), 0
    for case in CASES:
        traits = timeouts.traits_of(case, features_of(case))
        if timeouts.last_alike(traits, timed_out, finished):
            lost += not hangs(case)
        elif hangs(case):
            timed_out.append(timeouts.Timeout(traits, "it sleeps"))
        else:
            finished.add(traits)
    return len(timed_out), lost


@pytest.mark.parametrize(
    "hangs",
    [
        lambda case: True,
        lambda case: case.p == 1,
        lambda case: case.dtype == "bf16",
        lambda case: case.layout.ranks == 2,
        lambda case: "tp" in case.layout,
        lambda case: "nan" in features_of(case),
        lambda case: case.variant == "generator",
    ],
    ids=["always", "L1", "bf16", "two ranks", "tp", "nan", "one recipe"],
)
def test_a_hang_on_one_kind_of_case_costs_few_timeouts_and_no_other_case(hangs):
    count, lost = walk(hangs)
    assert timeouts.ALIKE <= count < timeouts.MOST and lost == 0, count


def test_hangs_with_nothing_in_common_stop_it_in_the_end():
    assert walk(lambda case: CASES.index(case) % 7 == 0)[0] <= timeouts.MOST


def test_baselines_alone_stop_nothing():
    traits = frozenset({"fsdp1"})
    baselines = [timeouts.Timeout(traits, "it sleeps", is_baseline=True)] * 5
    assert timeouts.last_alike(traits, baselines, ()) == ""
    assert timeouts.last_alike(traits, [*baselines, timeouts.Timeout(traits, "it sleeps")], ()) == "it sleeps"


def test_a_run_that_left_cases_out_is_not_green_though_the_hangs_are_known(run_suite, tmp_path):
    impl = "tests.subjects.unruly:sleeps"
    (tmp_path / "k.toml").write_text(
        f'[[known]]\nimpl="{impl}"\ncases="*"\nchecks="hang"\ncauses="any"\nreason="It sleeps."'
    )
    names = ("basic", "replicated-some", "partial-norms", "max-norm-above")
    options = [*(f"--case=planted/tp2/L1/fp32/{name}" for name in names), "--case-timeout=1"]
    run = run_suite("--impl", impl, "--known", str(tmp_path / "k.toml"), *options)
    assert (run.returncode, "raise --case-timeout" in run.stdout) == (5, True), run.stdout
    assert [result["status"] for result in read_lines(tmp_path / "report")[1:-1]] == ["hang"] * 3 + ["skip"]
