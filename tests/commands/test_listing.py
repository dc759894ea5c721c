"""`clipcheck list`."""

import re

import pytest

from clipcheck import cli
from clipcheck.core.layouts import parse_layout


@pytest.mark.parametrize("topic", ["impls", "layouts", "features"])
def test_the_second_column_stands_apart_and_is_aligned(capsys, topic):
    assert cli.main(["list", topic]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if not line.endswith(":")]
    starts = {re.match(r" *\S+ {2,}", row).end() for row in rows}
    assert len(starts) == 1


def listed(capsys, *options):
    """Returns the ids, each split into suite, layout, norm, dtype and variant."""
    assert cli.main(["list", "cases", *options]) == 0
    return [line.split("/") for line in capsys.readouterr().out.split()]


def test_the_quick_profile_has_trained_cases_only_for_a_trainer(capsys):
    assert {case[0] for case in listed(capsys, "--profile=quick")} == {"planted", "parity"}
    quick = listed(capsys, "--profile=quick", "--trainer")
    assert quick == listed(capsys, "--trainer", "--max-ranks=4")
    assert [case for case in listed(capsys, "--case=trained/*", "--max-ranks=4") if case not in quick] == []
    assert ["trained", "fsdp2", "L2", "fp32", "mlp"] in quick


@pytest.mark.parametrize("profile", ["quick", "default", "full"])
def test_max_ranks_leaves_out_only_the_larger_layouts(capsys, profile):
    small = [case for case in listed(capsys, "--profile", profile) if parse_layout(case[1]).ranks <= 2]
    limited = listed(capsys, "--profile", profile, "--max-ranks=2")
    assert limited[: len(small)] == small != []
    added = limited[len(small) :]  # combined cases make up for the pairs that the larger layouts had
    assert all(".clips-" in case[4] and parse_layout(case[1]).ranks <= 2 for case in added)


@pytest.mark.parametrize(
    ("given", "selected"),
    [
        ("fp32", {"fp32"}),
        ("torch.bfloat16", {"bf16"}),
        ("FP32+bf16", {"bf16+fp32"}),
        ("bf16 fp32", {"bf16", "fp32", "bf16+fp32"}),
    ],
)
def test_a_mixed_case_needs_each_of_its_dtypes(capsys, given, selected):
    cases = listed(capsys, "--layout=fsdp2", *(f"--dtype={dtype}" for dtype in given.split()))
    assert {"+".join(sorted(case[3].split("+"))) for case in cases} == selected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--max-ranks=2 --layout=fsdp4", "add --max-ranks 4"),
        ("--max-ranks=2 --case=planted/fsdp4/L2/fp32/basic", "add --max-ranks 4"),
        ("--max-ranks=0", "from 1 up"),
        ("--dtype=bf61", "Did you mean 'bf16'"),
        ("--dtype=bf16 --case=planted/fsdp2/L2/fp32/basic", "--dtype"),
    ],
)
def test_a_selection_that_contradicts_itself_is_refused(capsys, options, words):
    assert (cli.main(["list", "cases", *options.split()]), words in capsys.readouterr().err) == (4, True)
