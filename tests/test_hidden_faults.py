"""Features are fine enough for a limit to withhold only what it must, and the cases reach the faults behind them."""

import math

import pytest
import torch

from clipcheck.adapters.control import Control
from clipcheck.fixtures.planted.features import features_of
from tests.conftest import SIM, cases

FINE_FEATURES = {"unstrided-multi-axis-shards", "fsdp-replicated", "cp-replicated", "partly-sharded"}


class BuiltInMax(Control):
    def combine(self, powers):
        return max(powers) if powers and math.isinf(self.p) else super().combine(powers)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("planted/ddp2-fsdp2/L2/fp32/basic", set()),
        ("planted/fsdp4-ep2/L2/fp32/basic", set()),
        ("planted/fsdp4-ep2/L2/fp32/unused-expert-shards", set()),
        ("planted/fsdp4-ep4/L2/fp32/plain-experts", set()),
        ("planted/fsdp4-ep2/L2/fp32/plain-experts", {"fsdp-replicated", "partly-sharded"}),
        ("planted/fsdp4-ep2/L2/fp32/nested", {"unstrided-multi-axis-shards"}),
        ("planted/fsdp4/L2/fp32/replicated-some", {"fsdp-replicated"}),
        ("planted/fsdp2-cp2/L2/fp32/basic+cp-replicated", {"cp-replicated"}),
        ("planted/fsdp2-tp2/L2/fp32/basic", {"unstrided-multi-axis-shards", "partly-sharded"}),
        ("planted/fsdp2-tp2/L2/fp32/column-parallel", {"partly-sharded"}),
        ("trained/fsdp2-tp2/L2/fp32/mlp", {"unstrided-multi-axis-shards", "partly-sharded"}),
        ("trained/fsdp2-tp2-ep2/L2/fp64/moe", {"partly-sharded"}),
        ("trained/fsdp4-ep2/L2/fp32/moe", set()),
    ],
)
def test_features_tell_placements_apart(name, expected):
    (case,) = cases(name)
    features = case.features if case.suite == "trained" else features_of(case)
    assert features & FINE_FEATURES == expected


def test_a_nan_that_is_dropped_without_any_collective_is_found(lab):
    subject = "tests.test_hidden_faults:BuiltInMax"
    assert lab.run(subject, "planted/fsdp1/Linf/fp32/nan-in-embed.weight").status == "pass"
    assert lab.run(subject, "planted/fsdp1/Linf/fp32/nan-in-head.weight").cause == "nan-lost"


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="this is a fault of torch 2.13")
def test_the_stale_inf_norm_of_fsdp1_is_found(lab):
    result = lab.run("fsdp1", "trained/fsdp2/Linf/fp32/adapters-falling-norm")
    assert (result.status, result.cause) == ("fail", "stale")
    assert result.steps[1].norm == result.steps[0].norm


def test_fsdp1_accumulates_with_offload_as_its_manual_says(lab):
    """Outside `no_sync`, it would keep only the last microbatch. Nothing is offloaded on a CPU."""
    assert lab.run("fsdp1", "trained/fsdp2/L2/fp32/mlp.clips-odd+3-microbatches+cpu-offload", SIM).status == "pass"
