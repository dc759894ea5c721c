"""Ranks differ in hash seed and address space, as those of a plain torchrun do."""

import itertools
import os
import subprocess
import sys

import pytest

from clipcheck.core.layouts import AXES
from clipcheck.runners.launcher import HASH_SEEDS
from clipcheck.runners.placement import launcher_index
from clipcheck.runners.pool import Pool
from clipcheck.runners.rank_processes import Site
from tests.conftest import CPU, read_lines


def test_a_set_of_two_usual_names_has_both_orders_among_the_seeds():
    pairs = [*itertools.permutations([*AXES, "dp", "efsdp"], 2), ("dense", "expert"), ("sharded", "replicated")]
    program = f"print(*(list({{a, b}})[0] for a, b in {pairs}))"
    firsts = [
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": str(seed)}).split()
        for seed in HASH_SEEDS
    ]
    assert [pair for pair, seen in zip(pairs, zip(*firsts, strict=True), strict=True) if len(set(seen)) < 2] == []


def test_neighbours_along_every_axis_of_eight_ranks_have_different_launchers():
    assert all(launcher_index(rank, 4) != launcher_index(rank ^ bit, 4) for rank in range(8) for bit in (1, 2, 4))


def _identity():
    import torch

    return hash("tp"), id(torch.float32), os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]


@pytest.mark.parametrize(("alike", "kinds"), [(False, 4), (True, 1)])
def test_ranks_have_their_own_hashes_and_addresses_and_torchruns_variables(launcher, alike, kinds):
    pool = Pool(Site(launcher.address, alike=alike), 4, CPU, 60)
    try:
        hashes, addresses, local_ranks, sizes = zip(*pool.run(_identity, [()] * 4), strict=True)
    finally:
        pool.close()
    assert (len(set(hashes)), len(set(addresses))) == (kinds, kinds)
    assert (local_ranks, set(sizes)) == (("0", "1", "2", "3"), {"4"})


def test_a_walk_over_a_set_is_caught_even_where_the_shell_fixes_the_hash_seed(runs, tmp_path):
    options = ["--impl=tests.subjects.unordered:Names", "--case=planted/fsdp4/L2/fp32/basic"]
    assert runs.start(*options, PYTHONHASHSEED="0").wait(300) == 1
    (result,) = read_lines(tmp_path / "report")[1:-1]
    assert result["cause"] == "set-order"


@pytest.mark.parametrize("name", ["NamesOnWhichTheSeedsAgree", "TwoDtypes"])
def test_a_walk_over_any_two_names_is_caught_on_two_ranks(lab, name):
    assert lab.run(f"tests.subjects.unordered:{name}", "planted/fsdp2/L2/fp32/basic").cause == "set-order"


def test_only_sets_whose_order_follows_the_seed_are_walked_in_opposite_orders():
    program = (
        "import sys; from clipcheck.runners import set_orders; set_orders.choose_order(int(sys.argv[1]))\n"
        "with set_orders.own_order(): print([*{'a', 'b'}], [x for x in {('c', 1), ('d', 1)}], [x for x in {1, 2, 3}])"
    )
    seen = [subprocess.check_output([sys.executable, "-c", program, rank], text=True).strip() for rank in "01"]
    assert seen == ["['a', 'b'] [('c', 1), ('d', 1)] [1, 2, 3]", "['b', 'a'] [('d', 1), ('c', 1)] [1, 2, 3]"]


def test_a_fault_that_alike_ranks_have_too_keeps_its_cause(lab):
    assert lab.run("tests.subjects.unruly:deadlocks", "planted/fsdp2/L1/fp32/basic").cause == "deadlock"


@pytest.mark.parametrize("name", ["Groups", "Dtypes"])
def test_a_walk_over_a_set_of_objects_is_caught_on_some_layout(lab, name):
    """Addresses are a matter of chance, and each of these layouts has a good one."""
    layouts = ["fsdp2-tp2", "ddp2-fsdp2", "fsdp2-cp2", "ddp2-tp2", "ddp3-fsdp2", "fsdp3-tp2", "ddp2-fsdp2-tp2"]
    layouts += ["fsdp2-cp2-tp2", "ddp2-fsdp2-cp2", "ddp2-cp2-tp2"]
    results = (lab.run(f"tests.subjects.unordered:{name}", f"planted/{each}/L2/fp32/basic") for each in layouts)
    assert any(result.status != "pass" for result in results)
