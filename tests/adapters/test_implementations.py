"""Right code is never accused, and torch's real faults are found."""

import pytest
import torch

from tests.conftest import cases


@pytest.mark.parametrize("style", ["gathering", "dividing", "rescaling", "flattening"])
@pytest.mark.parametrize("layout", ["fsdp2-tp2-ep2", "pp2-ddp2"])
def test_right_functions_in_other_styles_pass(lab, style, layout):
    results = [lab.run(f"tests.subjects.right:{style}", case) for case in cases("*", layout=layout, profile="quick")]
    assert [(r.id, r.trouble, r.failed) for r in results if r.status not in ("pass", "unsupported")] == []
    assert sum(result.status == "pass" for result in results) > 60


def test_a_bare_function_gets_only_cases_that_it_can_know_enough_for(lab):
    reasons = {
        "planted/pp2/L2/fp32/basic": ("pp_mesh", "pp_mesh"),
        "planted/fsdp2/L2/fp32/plain-shards": ("plain", "Clipper"),
        "planted/fsdp2/L2/fp32/foreach-on": ("foreach", "foreach"),
        "planted/fsdp2/L2/fp32/measure-only": ("measure-only", "measures = True"),
    }
    for case, (reason, unlock) in reasons.items():
        result = lab.run("tests.subjects.unruly:raises", case)
        assert (result.status, reason in result.reason, unlock in result.unlock) == ("unsupported", True, True)


def test_small_errors_and_missing_values_fail(lab):
    case = "planted/fsdp2/L2/fp32/basic"
    assert lab.run("tests.subjects.unruly:off_by_1e_5", case).failed == [
        "norm",
        "logged",
        "coefficient",
        "grads",
    ]
    assert "got None" in lab.run("tests.subjects.unruly:returns_nothing", case).checks["norm"].message
    assert lab.run("tests.subjects.unruly:always_raises", "planted/fsdp2/L2/fp32/nan-on-rank-0").status == "error"


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="these are the faults of torch 2.13")
def test_the_faults_of_torch(lab):
    assert lab.run("torch", "planted/fsdp4/L2/fp32/basic").status == "pass"
    assert lab.run("torch", "planted/fsdp4/Linf/fp32/basic").failed == ["logged"]
    assert lab.run("torch", "planted/fsdp4/L2/fp16/squares-overflow").norms == [float("inf")] * 4
    assert "nonfinite" in lab.run("torch", "planted/fsdp4/Linf/fp32/nan-on-rank-2").failed
    empty = lab.run("torch", "planted/fsdp4/Linf/fp32/empty-shards")
    assert (empty.status, empty.ranks[0].state, empty.ranks[3].state) == ("error", "waiting", "raised")
    assert "same mesh" in lab.run("torch", "planted/fsdp2-ep2/L2/fp32/basic").trouble
    assert "mixed torch.Tensor and DTensor" in lab.run("torch", "planted/fsdp4/L2/fp32/plain-beside").trouble
