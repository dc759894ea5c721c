"""Simulated GPUs take what CUDA and NCCL take, and refuse what they refuse.

Where there is a GPU, the same tables run on it, with ranks that share it under real NCCL.
"""

import argparse
import dataclasses
import re
import subprocess
import sys

import pytest

from clipcheck import cli, sim
from clipcheck.fixtures.case_runner import load_implementation, survey
from clipcheck.fixtures.plugin import starting
from clipcheck.runners.devices import Target
from clipcheck.runners.pool import Pool
from clipcheck.runners.pools import Pools
from clipcheck.subjects import resolve
from tests.conftest import CPU, ROOT, SHARED_GPU, SIM, read_lines

RANKS = 3
SUBJECTS = "tests.subjects.on_gpus"
CHECKS = re.findall(r"(?m)^def ([a-z]\w+)", (ROOT / "tests/subjects/like_scripts.py").read_text())


def _in_rank(name, *args):
    from tests.subjects import on_gpus

    return getattr(on_gpus, name)(*args)


@pytest.fixture(scope="class")
def ranks(launcher):
    """Runs a job of tests/subjects/on_gpus.py on three ranks, and returns what each returned."""
    pools = Pools(only_one=True)

    def run(target, *job):
        def start():
            return Pool(load_implementation(launcher, resolve(["control"])[0], target).site, RANKS, target, 60)

        return pools.get(target, start).run(_in_rank, [job] * RANKS)

    yield run
    pools.close()


@pytest.fixture(scope="class", params=["simulated", "real"])
def gpus(request, launcher):
    if request.param == "simulated":
        return SIM
    if not survey(launcher)[1]:
        pytest.skip("there is no GPU")
    return Target("cuda", "nccl", gpus=1, shares_gpus=True)


class TestJobs:
    @pytest.mark.parametrize("backend", ["nccl", "gloo"])
    def test_every_collective_gives_what_gloo_gives_on_the_cpu(self, ranks, gpus, backend):
        target = dataclasses.replace(gpus, backend=backend, gpus=1, shares_gpus=True)
        assert ranks(target, "every_collective", "cuda") == ranks(CPU, "every_collective", "cpu")

    def test_every_way_to_say_cuda_means_the_gpu(self, ranks, gpus):
        for sums in ranks(gpus, "sums_of_ones"):
            assert len(sums) > 10 and sums == dict.fromkeys(sums, RANKS)

    @pytest.mark.parametrize(
        ("expression", "expected"),
        [
            ("gpu(1.0) * torch.tensor(2.0)", [2.0]),
            ("torch.tensor(2.0) * gpu(1.0)[0]", 2.0),
            ("gpu(1.0, 2.0)[torch.tensor([1])]", [2.0]),
            ("gpu(7) % 5", [2]),
            ("torch.nn.functional.conv1d(gpu([[1.0, 2.0]]), gpu([[3.0]]))", [[[3.0, 6.0]]]),
            ("torch.zeros(1).copy_(gpu(3.0))", [3.0]),
            ("torch.zeros(2).fill_(gpu(3.0)[0])", [3.0, 3.0]),
            ("(x := gpu(1.0)).to('cuda') is x", True),
            ("gpu(1.0).device == torch.device('cuda', torch.cuda.current_device())", True),
            ("init_device_mesh('cuda', (3,)).device_type == 'cuda'", True),
            ("init_device_mesh(gpu(1.0).device.type, (3,)).device_type == 'cuda'", True),
            ("torch.cuda.default_generators[0].get_state().equal(torch.cuda.get_rng_state(0))", True),
            ("torch.autocast(gpu(1.0).device.type, torch.float16)(lambda: gpu(1.0, 2.0)[1:] * 2)()", [4.0]),
            ("{'cuda': 1}[gpu(1.0).device.type]", 1),
            ("torch.mm(gpu([256.0, 1.0]).bfloat16(), gpu([1.0], [1.0]).bfloat16(), torch.float32)", [[257.0]]),
            ("after(dist.all_reduce, gpu(nan if rank == 0 else 1.0 * rank), dist.ReduceOp.MAX)", [2.0]),
            ("after(dist.all_reduce, gpu(nan if rank == 1 else 1.0 * rank), dist.ReduceOp.MIN)", [0.0]),
            ("after(dist.all_reduce, gpu(nan if rank == 2 else 1.0), dist.ReduceOp.SUM).isnan()", [True]),
            ("after(dist.all_reduce, gpu(nan), dist.ReduceOp.MAX).isnan()", [True]),
            ("after(dist.all_reduce, gpu(3 * rank), dist.ReduceOp.AVG)", [3]),
            ("after(dist.all_reduce, gpu(5.0 * (rank == 0)).bfloat16(), dist.ReduceOp.AVG)", [1.671875]),
            ("after(dist.all_reduce, gpu(4.0), dist._make_nccl_premul_sum(0.25))", [3.0]),
            ("after(dist.all_reduce, torch.ones(1), group=dist.new_group(backend='gloo'))", [3.0]),
            ("after(dist.all_reduce, gpu(1.0), group=dist.new_group(backend='nccl'))", [3.0]),
            ("after(dist.all_gather, [gpu(*[0] * n) for n in (1, 2, 3)], gpu(*[5] * (rank + 1)))[1]", [5, 5]),
        ],
    )
    def test_what_cuda_takes(self, ranks, gpus, expression, expected):
        assert ranks(gpus, "outcome", expression) == [expected] * RANKS

    @pytest.mark.parametrize(
        ("expression", "words"),
        [
            ("gpu(1.0) + torch.ones(1)", "on the same device"),
            ("torch.stack([gpu(1.0)[0], torch.tensor(1.0)])", "on the same device"),
            ("torch.tensor(0.0).add_(gpu(1.0)[0])", "on the same device"),
            ("torch._foreach_mul_([torch.ones(2)], gpu(2.0)[0])", "on the same device|expected to be on cpu"),
            ("torch.ones(2)[gpu(1)]", "same device"),
            ("gpu(1.0).numpy()", "TypeError"),
            ("[(x := gpu(1.0).requires_grad_()).register_hook(lambda _: 1 / 0), x.sum().backward()]", "ZeroDivision"),
            ("dist.all_reduce(torch.ones(1))", "No backend type associated with device type cpu"),
            ("dist.all_reduce(gpu(1.0, 2.0, 3.0)[::2])", "Tensors must be contiguous"),
            ("dist.all_reduce(gpu(1.0, 2.0, 3.0, 4.0).view(2, 2).T)", "Tensors must be contiguous"),
            ("dist.isend(gpu(1.0, 2.0, 3.0)[::2], (rank + 1) % 3)", "non-overlapping and dense|must be contiguous"),
            ("dist.all_reduce(gpu(1), dist.ReduceOp.BOR)", "Cannot use ReduceOp.BOR"),
        ],
    )
    def test_what_cuda_refuses(self, ranks, gpus, expression, words):
        told = ranks(gpus, "outcome", expression)
        assert all(re.search(words, str(each)) for each in told), told

    @pytest.mark.parametrize("check", CHECKS)
    def test_what_scripts_call(self, ranks, gpus, check):
        assert ranks(gpus, "check", check) == [check] * RANKS

    @pytest.mark.parametrize("call", ["x.item()", "x.cpu()", "x.nonzero()", "torch.cuda.synchronize()"])
    def test_a_capture_refuses_to_wait_for_the_gpu(self, ranks, call):
        """This never runs on a real GPU, where a broken capture would spoil the later tests."""
        told = ranks(SIM, "outcome", f"captured(lambda x: {call}, gpu(1.0))")
        assert all(re.search("capturing|CUDA graph capture", str(each)) for each in told), told

    def test_a_capture_changes_nothing_and_each_replay_repeats_its_work(self, ranks, gpus):
        assert ranks(gpus, "outcome", "captured(lambda x: x.mul_(3), gpu(1.0), replays=2)") == [[9.0]] * RANKS

    def test_a_cpu_list_that_torch_would_hand_to_nccl_unchecked_is_refused(self, ranks):
        """This never runs on a real GPU, whose kernel would be given host memory."""
        told = ranks(SIM, "outcome", "dist.all_gather([torch.ones(1)] * 3, gpu(1.0))")
        assert all("Tensors must be CUDA" in each for each in told), told


def test_a_group_that_is_slow_to_connect_is_no_deadlock_and_no_timeout(lab):
    pool = Pool(lab.host("control", SIM).site, 2, SIM, timeout=2)
    try:
        pool.set_up(_in_rank, "makes_a_group_slowly", 3)
        assert pool.run(_in_rank, [("makes_a_group_slowly", 0)] * 2) == [2, 2]
    finally:
        pool.close()


def test_crossed_groups_are_a_deadlock(lab):
    case = "planted/fsdp2-tp2/L2/fp32/basic"
    assert lab.run(f"{SUBJECTS}:CrossesTwoGroups", case).status == "pass"
    result = lab.run(f"{SUBJECTS}:CrossesTwoGroups", case, SIM)
    assert (result.status, result.cause) == ("hang", "deadlock")
    assert "waiting in all_reduce at on_gpus.py" in result.diagnosis


def test_a_mismatch_is_named_and_cannot_be_caught(lab):
    result = lab.run(f"{SUBJECTS}:SwallowsAMismatch", "planted/fsdp2/L2/fp32/basic", SIM)
    assert result.cause == "mismatched-collective"
    assert "all_reduce (SUM) of 1 float64 on rank 0; all_reduce (SUM) of 2 float64 on rank 1" in result.diagnosis
    result = lab.run("fault:dtype-differs-by-stage", "planted/pp2/L2/bf16+fp32/dtype-by-stage", SIM)
    assert "of 1 float32 on rank 0; all_reduce (SUM) of 1 float64 on rank 1" in result.diagnosis


def test_what_is_not_simulated_is_not_held_against_the_code(lab):
    result = lab.run(f"{SUBJECTS}:NeedsTheDriver", "planted/fsdp2/L2/fp32/basic", SIM)
    assert (result.status, "simulated GPUs" in result.reason) == ("skip", True)


def test_fsdp_divides_with_premul_sum_under_nccl(lab):
    result = lab.run(f"{SUBJECTS}:InsistsOnPremulSum", "trained/fsdp4-ep2/L2/fp32/moe", SIM)
    assert result.status == "pass", result.trouble


@pytest.mark.parametrize(
    "case", ["planted/pp2-fsdp2/Linf/fp32/basic", "trained/pp2-fsdp2/L2/fp64/transformer+2-microbatches"]
)
def test_ranks_that_share_a_gpu_run_every_layout(lab, case):
    assert lab.run("control", case, SHARED_GPU).status == "pass"


def test_every_view_says_that_no_gpu_was_used_and_which_cases_shared_one(run_suite, tmp_path, capsys):
    cases = ["--case=planted/fsdp1/L2/fp32/basic", "--case=planted/fsdp[24]/L2/fp32/basic"]
    run = run_suite("--impl=control", "--device=sim", "--sim-gpus=1", *cases)
    assert run.returncode == 0, run.stdout + run.stderr
    folder = tmp_path / "report"
    assert [line.get("ran_on") for line in read_lines(folder)[1:-1]] == [None, "shared GPUs", "shared GPUs"]
    assert read_lines(folder)[0]["device"] == "sim"
    views = [run.stdout, (folder / "report.md").read_text(), (folder / "report.html").read_text()]
    for view in views:
        assert "For want of GPUs, 2 cases ran on shared GPUs." in view
    for command in (["diff", folder, folder], ["known", folder], ["repro", folder, "planted/fsdp1/L2/fp32/basic"]):
        assert cli.main(list(map(str, command))) == 0
        views.append(capsys.readouterr().out)
    assert ["no gpu was used" in view.lower() for view in views] == [True] * 6


def test_a_torch_without_python_devices_is_refused(monkeypatch):
    import torch

    monkeypatch.delattr(torch._C, "_acc")
    with pytest.raises(sim.Unavailable, match=r"needs torch 2\.10 or later"):
        sim.install(2)


def test_a_framework_for_cuda_alone_gets_simulated_gpus(launcher):
    def device_for(asked, needs_cuda):
        given = argparse.Namespace(device=asked, backend=None, nnodes=1, share_gpus=False, sim_gpus=None)
        subject = dataclasses.replace(resolve(["control"])[0], needs_cuda=needs_cuda)
        return starting.choose_target(launcher, given, 0, 2, [subject]).device

    assert [device_for(None, False), device_for(None, True), device_for("cpu", True)] == ["cpu", "sim", "sim"]


@pytest.mark.ranks
def test_only_an_import_that_would_end_the_script_gets_a_placeholder(tmp_path):
    (tmp_path / "layers.py").write_text(
        "from flash_attn.modules.mlp import Mlp\nfrom flash_attn import flash_attn_func\nclass Mine(Mlp): pass\n"
    )
    script = """
import importlib.util, sys
from clipcheck.sim import missing_kernels
missing_kernels.install()
def load():
    import flash_attn.ops
try:
    load()
except ImportError:
    print("fallback")
def main():
    import layers
    print(importlib.util.find_spec("flash_attn"), "flash_attn" in sys.modules)
    layers.flash_attn_func(1, 2, 3)
try:
    main()
except Exception as error:
    print(repr(error))
"""
    (tmp_path / "script.py").write_text(script)
    printed = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True).stdout
    kernel = "NotSimulated('the GPU kernel `flash_attn.flash_attn_func` cannot run')"
    assert printed.splitlines() == ["fallback", "None False", kernel]
