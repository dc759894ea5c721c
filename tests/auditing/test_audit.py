"""`clipcheck.audit`, on real ranks."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import torch

import clipcheck
from clipcheck import cli
from clipcheck.core.rank_states import RanksFailed
from clipcheck.faults import catalogue
from clipcheck.fixtures.planted.values import plant
from clipcheck.runners.pool import Pool
from clipcheck.runners.rank_processes import Site
from tests.conftest import CPU, ROOT, SIM, cases
from tests.subjects import audited, audited_wrappers, right


@pytest.fixture(scope="module")
def ranks(launcher):
    """Runs a job on four ranks, and returns what all of them returned alike."""
    pools = []

    def run(job, *args, same=True):
        if not pools or not pools[-1].usable:
            pools.append(Pool(Site(launcher.address), 4, CPU, 300))
        values = pools[-1].run(job, [args] * 4)
        assert not same or values == values[:1] * 4
        return values[0] if same else values

    yield run
    for pool in pools:
        pool.close()


def planting_of(case):
    """Return the case's first input or, if it has one, its first non-finite input."""
    plantings = [plant(case, draw, 0) for draw in case.recipe.draws]
    return min(plantings, key=lambda each: np.isfinite(each.whole).all())


def can_be_audited(case):
    """An audit needs a max_norm and a gradient."""
    planting = planting_of(case)
    return planting.max_norm is not None and any(given.gradients for given in planting.inputs)


def audit_planted(lab, impl, case):
    args = [(impl, case, given) for given in planting_of(case).inputs]
    values = lab.bench().run(lab.host("control"), case.layout, case.arrangement.meshes, audited.planted, args)
    assert values == values[:1] * len(values)
    return values[0]


@pytest.mark.parametrize("layout", ["ddp2", "fsdp2-tp2", "fsdp2-ep2", "pp2-fsdp2"])
def test_control_passes_on_every_kind_of_planted_gradient(lab, layout):
    chosen = cases("planted/*", layout=layout, profile="quick")
    results = {case.id: audit_planted(lab, "control", case) for case in chosen if can_be_audited(case)}
    assert {case.recipe.name for case in chosen if case.id not in results} == {"measure-only", "no-gradients"}
    assert len(results) >= 70
    assert {case: text for case, (status, *_, text) in results.items() if status != "pass"} == {}


FAULTS = """replicated-over-counted summed-over-replicas stage-local-norm experts-left-out tied-counted-twice inf-root
    norm-of-partial plain-shards-taken-as-whole max-drops-nan fp16-squares local-norm-logged only-one-rank-clips
    scaled-twice weights-scaled vectors-left-out coefficient-not-capped clipped-group-by-group"""


@pytest.mark.parametrize("name", FAULTS.split())
def test_a_fault_gets_the_cause_that_the_suite_gives(lab, name):
    fault = catalogue()[name]
    status, _, causes, text = audit_planted(lab, f"fault:{name}", cases(fault.shown_by)[0])
    assert (status, causes[:1]) == ("fail", [fault.cause]), text


@pytest.mark.parametrize("p", [1, 2, 3, "inf"])
@pytest.mark.parametrize("clip", [right.gathering, right.dividing, "control"])
def test_right_functions_pass_on_real_gradients(ranks, clip, p):
    status, *_, text = ranks(functools.partial(audited.on_hsdp, norm_type=p, max_norm=1e-4), clip)
    assert (status, "stand-in" in text) == ("pass", False), text


def test_it_names_the_users_parameters_and_axes(ranks):
    text = ranks(audited.on_hsdp, "fault:summed-over-replicas")[-1]
    assert "`0.weight` (Replicate, Shard(0)) on (ddp, fsdp) is counted 2 times" in text
    assert "once for each rank of `ddp`" in text


def test_one_wrong_element_of_a_large_tensor_is_found(ranks):
    _, failed, _, text = ranks(audited.on_hsdp, audited.misses_one_element)
    assert ("grads" in failed, "3.weight on rank" in text, "local element 70001" in text) == (True, True, True), text


def test_everything_is_put_back_after_a_function_that_raises(ranks):
    status, _, causes, text = ranks(audited.on_hsdp, audited.vandal)
    assert (status, causes, "in vandal" in text) == ("error", ["raises"], True)


@pytest.mark.parametrize("harm", audited.HARMS)
def test_everything_is_put_back_after_a_function_that_does_harm_quietly(harm):
    model = audited.network()
    model(torch.ones(8)).square().sum().backward()
    model[3].weight.grad = model[3].weight.grad.T.contiguous().T
    model[1].bias.grad = None
    before = audited.state(model.parameters())

    def clip(parameters, max_norm, norm_type):
        norm = torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
        audited.HARMS[harm](model)
        return norm

    status, _, causes, text = audited.summary(clipcheck.audit(model, clip))
    assert (status, set(causes)) == ("fail", {"side-effect"}), text
    assert audited.state(model.parameters()) == before


@pytest.mark.parametrize(
    ("flaw", "words"),
    [(None, "PASS"), ("element", "local element 140000"), ("vanishes", "on rank 1 became None")],
)
def test_a_large_partial_gradient(ranks, flaw, words):
    assert words in ranks(audited.on_partial, flaw)[-1]


@pytest.mark.parametrize("in_a_probe", [False, True])
def test_a_rank_that_raises_alone_says_so_and_does_not_hang(ranks, in_a_probe):
    with pytest.raises(RanksFailed) as failure:
        ranks(audited.strands_its_peers, in_a_probe)
    assert "the clip raised KeyError: 'alone' on rank 1, and other ranks" in failure.value.ranks[1].stack


def test_ten_audited_steps_end_in_the_same_bits(ranks):
    assert ranks(audited.train, True, same=False) == ranks(audited.train, False, same=False)


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        (None, "PASS"),
        ("factor", "The gradients of `3.weight` are 2 times what one device gives"),
        ("unsummed", "The gradients of `1.weight` are never summed over `ddp`"),
        ("noise", "pass rtol="),
    ],
)
def test_a_reference_shows_what_went_wrong_before_the_clip(ranks, flaw, words):
    _, failed, _, text = ranks(audited.against_reference, flaw)
    assert (failed, words in text) == (("synced",) if flaw else (), True), text


def test_wrong_gradients_and_a_wrong_clip_are_separate_causes(ranks):
    _, _, causes, text = ranks(audited.against_reference, "factor", "fault:summed-over-replicas")
    assert causes == ["gradient-factor", "over-counted"], text


@pytest.mark.parametrize(
    ("kind", "status", "words"),
    [
        ("ddp", "pass", "synced"),
        ("rounding", "pass", "differ by rounding"),
        ("declared", "pass", "on tp4"),
        ("declared, with a reference", "fail", "synced"),
        ("unexplained", "skip", "`0.weight` holds different values on ranks 0 and 1, and 5 more"),
        ("unsynchronised", "fail", "never summed over the process group"),
    ],
)
def test_plain_tensors_are_never_guessed_at(ranks, kind, status, words):
    got, *_, text = ranks(audited.on_plain_tensors, kind)
    assert (got, words in text) == (status, True), text


@pytest.mark.parametrize(
    ("clip", "knows", "words"),
    [
        ("control", True, "PASS"),
        ("fault:stage-local-norm", True, "`weight (stage 0)` (Replicate) on (dp) is never reduced over `pp`"),
        ("control", False, "pass pp_mesh"),
    ],
)
def test_pipeline_parts(ranks, clip, knows, words):
    assert words in ranks(audited.on_a_pipeline, clip, knows)[-1]


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("model", "Pass a module"),
        ("signature", "fn(parameters, max_norm, norm_type)"),
        ("name", "Did you mean 'control'"),
        ("one rank", "on rank 2: max_norm is -1"),
        ("differs", "the same max_norm"),
        ("facts", "Did you mean '0.weight'"),
        ("no gradients", "after backward()"),
        ("reference", "the reference has no gradients"),
        ("itself", "Copy it before wrapping"),
    ],
)
def test_bad_input_raises_alike_on_every_rank(ranks, kind, words):
    assert words in ranks(audited.with_bad_input, kind)


@pytest.mark.parametrize("use_orig_params", [True, False])
@pytest.mark.parametrize("strategy", audited_wrappers.STRATEGIES)
def test_fsdp1_needs_no_facts(ranks, strategy, use_orig_params):
    found = ranks(audited_wrappers.on_fsdp1, strategy, use_orig_params)
    shards = "within" if strategy == "HYBRID_SHARD" else "fsdp"
    copies = {"NO_SHARD": "once for each rank of the process group", "HYBRID_SHARD": "once for each rank of `across`"}
    expected = {
        "own method": "PASS",
        "stand-ins": "PASS",
        "control": "PASS",
        "local": "PASS" if strategy == "NO_SHARD" else f"never reduced over `{shards}`",
        "all ranks": copies.get(strategy, "PASS"),
        "no clip": "The gradients of `1.bias` are 1/2 times",
    }
    assert {name: text for name, (*_, text) in found.items() if expected[name] not in text} == {}


@pytest.mark.parametrize("use_orig_params", [True, False])
@pytest.mark.parametrize(
    ("kind", "words"),
    [("bf16", "PASS"), ("bf16 gradients", "PASS"), ("channels last", "PASS"), ("groups", "each rank of `replicate`")],
)
def test_fsdp1_with_other_options(ranks, kind, words, use_orig_params):
    assert words in ranks(audited_wrappers.on_unusual_fsdp1, kind, use_orig_params)[-1]


@pytest.mark.parametrize("use_orig_params", [True, False])
def test_fsdp1_and_its_scaler_train_to_the_same_bits(ranks, use_orig_params):
    with_audit, without = (ranks(audited_wrappers.train_fsdp1, use_orig_params, each, same=False) for each in (1, 0))
    assert with_audit == without


def test_fsdp1_keeps_no_norm_from_the_audit(ranks):
    assert ranks(audited_wrappers.fsdp1_norm_after, True) == ranks(audited_wrappers.fsdp1_norm_after, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("flaw", "words"),
    [(None, "PASS"), ("factor", "2 is the size of `shard`"), ("unsummed", "`3.weight` are never summed over `model`")],
)
def test_mixed_precision_needs_no_rtol_and_hides_no_fault(ranks, flaw, words, dtype):
    assert words in ranks(audited_wrappers.on_fsdp_and_tp, flaw, dtype)[-1]


def test_an_axis_outside_a_parameters_mesh_has_the_users_name(ranks):
    assert "summed over `model`" in ranks(audited_wrappers.on_fsdp_and_tp, "unsummed", torch.float32, False)[-1]
    named, unnamed = (ranks(audited_wrappers.on_part_of_the_ranks, each)[-1] for each in (True, False))
    assert "on copies2-shard2" in named and "once for each rank of `copies`" in named
    assert "Pass mesh= to name them" in unnamed


def test_stand_ins_do_not_turn_undeclared_shards_into_copies(ranks):
    status, *_, text = ranks(audited_wrappers.on_undeclared_shards_that_overflow)
    assert (status, "Facts(split_over=mesh)" in text) == ("skip", True), text


def test_saved_audits_make_a_report(ranks, tmp_path):
    ranks(audited.saves, tmp_path)
    assert cli.main(["report", str(tmp_path), "--out", str(tmp_path)]) == 0
    report = (tmp_path / "report.md").read_text()
    assert "1 of 2 judged cases failed" in report and "audit/ddp2-fsdp2/L2/fp32/step 2" in report


def test_one_process_needs_no_group_and_never_writes_into_another_file(tmp_path):
    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.grad = torch.tensor([[3.0, 4.0]])
    result = clipcheck.audit(model.named_parameters(), torch.nn.utils.clip_grad_norm_)
    assert (result.ok, result.norm, model.weight.grad.tolist()) == (True, 5.0, [[3.0, 4.0]])
    (tmp_path / "notes.txt").write_text("mine\n")
    with pytest.raises(ValueError, match="not a clipcheck results file"):
        result.save(tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine\n"


def test_importing_clipcheck_does_not_import_torch():
    program = "import sys, clipcheck; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


@pytest.mark.parametrize("target", [CPU, SIM], ids=["cpu", "sim"])
def test_a_job_may_have_fake_groups_and_groups_for_one_device(lab, target):
    pool = Pool(lab.host("control", target).site, 2, target, 300)
    try:
        assert pool.run(audited.beside_groups_that_count_nothing, [(target.torch_device,)] * 2) == [("pass", 2)] * 2
    finally:
        pool.close()


def test_large_gradients_are_screened_on_a_device(lab):
    pool = Pool(lab.host("control", SIM).site, 2, SIM, 300)
    try:
        for right_clip, wrong_clip in pool.run(audited.on_a_device, [(SIM.torch_device,)] * 2):
            assert (right_clip[0], "synced" in right_clip[-1]) == ("pass", True), right_clip[-1]
            assert "local element 70001" in wrong_clip[-1]
    finally:
        pool.close()
