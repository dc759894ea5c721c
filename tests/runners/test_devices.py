"""Leasing and choosing devices, with made-up device lists."""

import itertools
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from clipcheck.adapters.control import Control
from clipcheck.fixtures.plugin.gaps import gaps
from clipcheck.reports import reading
from clipcheck.runners import devices
from clipcheck.runners.devices import Target, choose_target
from clipcheck.runners.leases import Lease
from tests import samples
from tests.conftest import ROOT, eventually, read_lines

EIGHT = [str(i) for i in range(8)]


def in_thread(function):
    got = []
    threading.Thread(target=lambda: got.append(function()), daemon=True).start()
    return got


def test_small_leases_stand_side_by_side_and_a_large_one_waits(tmp_path):
    one, two = Lease(EIGHT, 4, tmp_path), Lease(EIGHT, 2, tmp_path)
    assert (one.devices, two.devices) == (EIGHT[:4], EIGHT[4:6])
    large = in_thread(lambda: Lease(EIGHT, 8, tmp_path))
    one.close()
    assert not eventually(lambda: large, 0.5)
    small = in_thread(lambda: Lease(EIGHT, 1, tmp_path))
    assert not eventually(lambda: small, 0.3), "it overtook the large one"
    two.close()
    assert eventually(lambda: large, 10)[0].devices == EIGHT
    large[0].close()
    assert eventually(lambda: small, 10)


def test_many_workers_never_share_a_device_and_all_finish(tmp_path):
    busy = {device: threading.Lock() for device in EIGHT}

    def work(seed):
        chance = random.Random(seed)
        visible = EIGHT if seed % 2 else EIGHT[2:][::-1]
        for _ in range(8):
            lease = Lease(visible, chance.choice([1, 2, 3, 4, len(visible)]), tmp_path)
            assert all(busy[device].acquire(blocking=False) for device in lease.devices)
            time.sleep(0.002)
            for device in lease.devices:
                busy[device].release()
            lease.close()

    with ThreadPoolExecutor(8) as workers:
        assert len(list(workers.map(work, range(8), timeout=120))) == 8


def test_a_lease_dies_with_its_holder(tmp_path):
    program = (
        "import pathlib, sys; from clipcheck.runners.leases import Lease; "
        "held = Lease(['MIG-a/1'], 1, pathlib.Path(sys.argv[1])); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], cwd=ROOT, **pipes) as holder:
        holder.stdout.readline()
        waiter = in_thread(lambda: Lease(["MIG-a/1"], 1, tmp_path))
        assert not eventually(lambda: waiter, 0.3)
        holder.kill()
    assert eventually(lambda: waiter, 10)


@pytest.mark.slow
def test_xdist_workers_lease_only_visible_gpus_and_never_share_them(runs, tmp_path):
    layouts = [f"--layout={layout}" for layout in ("fsdp1", "fsdp2", "ddp2", "tp3", "fsdp4", "fsdp2-tp3")]
    options = ["--impl", "tests.subjects.witness:clip", "--case", "planted/*/fp32/basic", "-p", "tests.made_up_gpus"]
    process = runs.start(*options, *layouts, "-n", "3", CUDA_VISIBLE_DEVICES="7, 5,GPU-a,2", TMPDIR=str(tmp_path))
    assert process.wait(300) == 0, process.output()
    pools = {}
    for seen in runs.seen():
        gpus = seen["gpus"].split(",")
        assert len(gpus) == min(seen["ranks"], 4) and set(gpus) <= {"7", "5", "GPU-a", "2"}
        pools.setdefault((seen["pool"], frozenset(gpus)), []).append(seen["time"])
    assert len(pools) == len(layouts)
    for ((_, gpus), times), ((_, others), other_times) in itertools.combinations(pools.items(), 2):
        assert not gpus & others or max(times) < min(other_times) or max(other_times) < min(times)


@pytest.mark.slow
def test_ranks_start_once_for_each_layout_however_many_workers_need_the_parity_baseline(runs):
    layouts = [f"--layout={layout}" for layout in ("fsdp1", "fsdp2", "ddp2", "fsdp3")]
    cases = ["--case=planted/*/fp32/basic", "--case=parity/*", "--case=trained/*/L2/fp32/mlp*"]
    cases += ["-k", "not unused-on-ranks"]  # DDP raises there on simulated GPUs, and ranks that raise are replaced
    process = runs.start("--impl=tests.subjects.witness:clip", "--device=sim", *layouts, *cases, "-n", "2")
    assert process.wait(300) == 0, process.output()
    pools = {seen["pool"]: (seen["ranks"], seen["backend"]) for seen in runs.seen()}
    on_nccl_alone = sorted(ranks for ranks, backend in pools.values() if backend == "nccl")
    with_offload = sorted(ranks for ranks, backend in pools.values() if backend != "nccl")
    assert (on_nccl_alone, with_offload) == ([1, 2, 2, 3], [1, 2, 3])


def test_gpus_that_are_counted_but_cannot_be_used_stop_the_run_at_once(runs, tmp_path):
    process = runs.start("-p", "tests.unusable_gpus", CUDA_VISIBLE_DEVICES="")
    assert process.wait(300) == 4
    assert "torch counts GPU 0, but cannot compute on it" in process.output()
    assert not (tmp_path / "report").exists()


def test_gpus_are_named_as_cuda_visible_devices_names_them(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.visible_gpus(2) == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,-1,0")
    assert devices.visible_gpus(2) == ["3", "1"]


def test_defaults_and_refusals():
    assert choose_target(None, None, 8) == Target("cuda", "nccl", 8)
    assert choose_target("sim", None, 8) == Target("sim", "nccl", 8)
    assert choose_target(None, None, 0) == choose_target("cpu", None, 8) == Target("cpu", "gloo")
    for device, backend in (("cuda", None), ("cuda", "gloo"), (None, "nccl")):
        with pytest.raises(ValueError, match="sees no GPU"):
            choose_target(device, backend, 0)


def test_only_nccl_needs_a_gpu_for_each_rank():
    assert "needs 8 GPUs under NCCL and there are 4" in Target("cuda", "nccl", 4).shortfall(8)
    assert Target("cuda", "nccl", 4, nodes=2).shortfall(8) is None
    assert Target("cuda", "gloo", 1).shortfall(8) is None


def test_sharing_gpus_is_refused_on_the_cpu():
    for device, gpus in (("cpu", 8), (None, 0)):
        with pytest.raises(ValueError, match="--share-gpus needs GPUs"):
            choose_target(device, None, gpus, share=True)


def test_ranks_that_share_a_gpu_skip_nothing_and_the_rerun_command_says_so(run_suite, tmp_path):
    options = ["--device=sim", "--sim-gpus=1", "--share-gpus", "--case=planted/fsdp4/L2/fp32/basic"]
    run = run_suite("--impl=control", "--impl=fault:reduces-a-cpu-tensor", *options)
    assert run.returncode == 1, run.stdout + run.stderr
    outcomes = {line["impl"]: (line["status"], line.get("cause")) for line in read_lines(tmp_path / "report")[1:-1]}
    assert outcomes["control"][0] == "pass"
    assert outcomes["fault:reduces-a-cpu-tensor"] == ("error", "wrong-device")
    commands = [line for line in (tmp_path / "report" / "report.md").read_text().splitlines() if "--case" in line]
    assert commands and all("--share-gpus" in command for command in commands)


class OwnShards(Control):
    def shard_groups(self, parameter):
        return ()


def test_layouts_that_cannot_share_gpus_run_on_simulated_ones(run_suite, tmp_path):
    options = ["--device=sim", "--sim-gpus=1", "--no-share-gpus", "--case=parity/fsdp[12]/L2/fp32/basic"]
    run = run_suite(
        "--impl=control",
        "--impl=tests.runners.test_devices:OwnShards",
        *options,
        "--case=planted/fsdp[12]/L2/fp32/basic",
    )
    assert run.returncode == 1, run.stdout + run.stderr
    outcomes = {(line["layout"], line["status"], line.get("ran_on")) for line in read_lines(tmp_path / "report")[1:-1]}
    assert outcomes == {("fsdp1", "pass", None), *(("fsdp2", each, "simulated GPUs") for each in ("pass", "fail"))}


def test_a_case_that_cannot_run_anywhere_is_not_green(tmp_path):
    results = [samples.result(), samples.result("big", "skip", reason="too few", needs_gpus=8)]
    assert list(gaps(reading.read([samples.write(tmp_path / "results.jsonl", results)])))
    assert "the GPUs hold 6" in Target("cuda", "nccl", 1, shares_gpus=True, ranks_per_gpu=6).shortfall(8)


def test_training_is_deterministic_and_without_tf32(runs):
    process = runs.start("--impl", "tests.subjects.witness:clip", "--case", "trained/fsdp2/L2/fp32/mlp")
    assert process.wait(300) == 0, process.output()
    assert {(seen["deterministic"], seen["tf32"]) for seen in runs.seen()} == {(True, False)}
