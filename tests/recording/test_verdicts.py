"""What `compare` says of made-up recordings, right and wrong."""

import math

import numpy as np
import pytest

from clipcheck.core.causes import CauseKind
from clipcheck.core.geometry import PARTIAL, REPLICATE, Place
from clipcheck.core.verdict import OUTSIDE, Check, CheckName
from clipcheck.judge import step_checks
from tests.made_up_jobs import FSDP, FSDP_TP, SHAPES, Job, compare, draw, power_of

ON_FSDP, ON_DDP = {"mesh": {"fsdp": 3}, "places": FSDP}, {"mesh": {"ddp": 2}}
ON_FSDP_TP = {"mesh": {"fsdp": 3, "tp": 2}, "places": FSDP_TP}
ON_PLAIN_TP = {
    "mesh": {"tp": 2},
    "places": {"up": (Place("Shard", 0),), "down": (Place("Shard", 1),)},
    "is_plain": True,
}


def causes(result, *fields):
    return [tuple(cause.get(field) for field in ("kind", *fields)) for cause in result.get("causes", ())]


class Stages(Job):
    """Each stage numbers its own layers from 0."""

    def name(self, name, where):
        if ("layers.1" in name) != (where["pp"] == 1):
            return None
        return name.replace("layers.1", "layers.0")


class SequenceParallel(Job):
    def gradient(self, name, step, where):
        whole, other = super().gradient(name, step, where), draw(SHAPES[name], name, step)
        if "norm" not in name:
            return whole
        return whole - other if where["tp"] else other


RIGHT = {
    "ddp": Job(**ON_DDP),
    "fsdp": Job(**ON_FSDP),
    "hsdp": Job({"ddp": 2, "fsdp": 2}, {"": (REPLICATE, Place("Shard", 0))}),
    "fsdp and tp": Job(**ON_FSDP_TP),
    "empty shards": Job({"fsdp": 16}, FSDP),
    "replicas that no mesh names": Job({"ddp": 2, "fsdp": 2}, FSDP),
    "stages": Stages({"pp": 2}),
    "sharded stages": Stages({"pp": 2, "fsdp": 2}, FSDP),
}


@pytest.mark.parametrize("job", RIGHT.values(), ids=RIGHT)
def test_equal_gradients_are_bitwise_equal_on_any_layout(tmp_path, job):
    code, result = compare(tmp_path, Job(), job, options=["--bitwise"])
    assert code == 0, result
    assert [(param["name"], param["reference_grade"]) for param in result["params"]] == [(n, "bitwise") for n in SHAPES]
    assert "compared steps 1 to 3 with job0" in result["notes"][0]


@pytest.mark.parametrize("p", [1.0, 2.0, math.inf])
def test_partial_terms_are_added_first(tmp_path, p):
    code, result = compare(tmp_path, Job(p=p), SequenceParallel({"tp": 2}, {"norm": (PARTIAL,)}, p=p))
    assert (code, result["checks"]["synced"]["grade"]) == (0, "within bound")


def test_equal_gradients_are_shown_as_such_beside_norms_that_differ(tmp_path, capsys):
    class OneUlpOff(Job):
        def norm(self, true_norm, held, where):
            return float(np.nextafter(np.float32(true_norm), np.float32(0)))

    code, result = compare(tmp_path, Job(max_norm=1e3), OneUlpOff(**ON_FSDP, max_norm=1e3))
    shown = {name: check["grade"] for name, check in result["first_step"].items()}
    assert (code, shown["grads"], shown["norm"], shown["logged"]) == (5, "bitwise", "within bound", "within bound")
    (line,) = (line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("returned norm "))
    assert line[-2:] == ["within", "bound"]


@pytest.mark.parametrize(("dtype", "noise", "factor"), [("fp32", 1e-5, 1.001), ("bf16", 2e-2, 1.1)])
@pytest.mark.parametrize("seed", range(5))
def test_rounding_passes_and_a_small_factor_fails(tmp_path, dtype, noise, factor, seed):
    class Scaled(Job):
        def gradient(self, name, step, where):
            return super().gradient(name, step, where) * (factor if name == "layers.1.up.weight" else 1)

    common = {"dtype": dtype, "data_seed": seed, "steps": 1}
    assert compare(tmp_path / "right", Job(**common), Job(**ON_FSDP, **common, noise=noise))[0] == 0
    code, result = compare(tmp_path / "wrong", Job(**common), Scaled(**ON_FSDP, **common, noise=noise))
    assert (code, causes(result, "parameters")) == (1, [("gradient-factor", ["layers.1.up.weight"])])
    assert result["causes"][0]["factor"] == pytest.approx(factor, abs=(factor - 1) / 10)


def test_bitwise_fails_rounding(tmp_path):
    code, result = compare(tmp_path, Job(), Job(**ON_FSDP, noise=1e-6), options=["--bitwise"])
    assert (code, result["failed"], causes(result)) == (1, ["synced", "parity"], [("not-bitwise",)])


def test_a_gradient_that_is_zero_but_for_rounding_accuses_nobody(tmp_path):
    class KeyBias(Job):
        def gradient(self, name, step, where):
            return 1e-8 * draw(SHAPES[name], self.mesh) if "bias" in name else super().gradient(name, step, where)

    assert compare(tmp_path, KeyBias(), KeyBias(**ON_FSDP))[0] == 0


def test_copies_may_differ_by_rounding(tmp_path):
    class Atomics(Job):
        def gradient(self, name, step, where):
            return super().gradient(name, step, where) * (1 + 1e-6 * draw(SHAPES[name], where))

    code, result = compare(tmp_path, Job(), Atomics(**ON_DDP))
    assert (code, result["checks"]["replicas_agree"]["grade"]) == (0, "within bound")


class Summed(Job):
    def gradient(self, name, step, where):
        return 3 * super().gradient(name, step, where)


class NeverSummed(Job):
    def gradient(self, name, step, where):
        whole = super().gradient(name, step, where)
        return whole + draw(whole.shape, where["tp"]) if name == "layers.1.norm.weight" else whole


class CountsCopies(Job):
    def norm(self, true_norm, held, where):
        return math.sqrt(sum(power_of(local) for _, local in held))


class OwnNorm(Job):
    def norm(self, true_norm, held, where):
        return next(math.sqrt(power_of(local)) for own, local in held if own == where)


def test_a_factor_that_the_clip_cancels_is_found_with_its_axis(tmp_path):
    code, result = compare(tmp_path, Job(), Summed(**ON_FSDP_TP))
    assert (code, causes(result, "axes", "factor")) == (1, [("gradient-factor", ["fsdp"], 3)])
    assert result["first_step"]["grads"]["grade"] == "within bound"


@pytest.mark.parametrize(
    ("passes", "words"), [({"backwards": 3}, "the number of microbatches"), ({"loss_scale": 3.0}, "the loss scale")]
)
def test_a_factor_is_matched_with_what_the_step_divides_by(tmp_path, passes, words):
    assert compare(tmp_path, Job(), Summed(passes=passes))[1]["diagnosis"].endswith(f"3 is {words}.")


ALONE = {
    "never summed": (NeverSummed(**ON_FSDP_TP), [("never-summed", ["tp"])]),
    "copies counted": (CountsCopies(**ON_FSDP_TP), [("over-counted", ["tp"])]),
    "replicas counted": (CountsCopies(**ON_DDP), [("over-counted", ["ddp"])]),
    "shard's norm": (OwnNorm(**ON_FSDP), [("never-reduced", ["fsdp"])]),
    "plain shard's norm": (OwnNorm(**ON_PLAIN_TP), [("never-reduced", ["tp"])]),
    "stage's norm": (type("Job", (Stages, OwnNorm), {})({"pp": 2}), [("never-reduced", ["pp"])]),
    "shard's norm by hand": (OwnNorm(**ON_FSDP, found_by="norm"), [("never-reduced", ["fsdp"])]),
}


@pytest.mark.parametrize(("job", "expected"), ALONE.values(), ids=ALONE)
def test_one_recording_shows_these_faults(tmp_path, job, expected):
    code, result = compare(tmp_path, job)
    assert (code, causes(result, "axes")) == (1, expected)


def test_three_bugs_at_once_are_all_named(tmp_path):
    code, result = compare(tmp_path, Job(), type("Job", (NeverSummed, Summed, CountsCopies), {})(**ON_FSDP_TP))
    expected = [("never-summed", ["tp"]), ("gradient-factor", ["fsdp"]), ("over-counted", ["tp"])]
    assert (code, causes(result, "axes")) == (1, expected)


def test_copies_that_differ_do_not_widen_the_bound_on_the_norm(tmp_path):
    class Unsynced(Job):
        def gradient(self, name, step, where):
            return super().gradient(name, step, where) + draw(SHAPES[name], name, where)

    assert compare(tmp_path, Job(), Unsynced(**ON_DDP))[1]["first_step"]["norm"]["grade"] == "outside"


def test_a_fault_in_some_parameters_of_one_placement_names_those(tmp_path):
    class CountsBiases(Job):
        def norm(self, true_norm, held, where):
            return math.sqrt(true_norm**2 + power_of(held[0][1], "bias"))

    _, result = compare(tmp_path, CountsBiases(**ON_DDP))
    assert causes(result, "parameters") == [("over-counted", ["layers.0.up.bias", "layers.1.up.bias"])]


class Tied(Stages):
    """The last stage holds the embedding too, as its head."""

    def name(self, name, where):
        return "head.weight" if name == "embed.weight" and where["pp"] else super().name(name, where)


def test_a_weight_that_two_stages_hold_counts_once(tmp_path):
    assert compare(tmp_path / "right", Job(), Tied({"pp": 2}), options=["--bitwise"])[0] == 0
    _, result = compare(tmp_path, type("Job", (Tied, CountsCopies), {})({"pp": 2}))
    assert causes(result, "parameters", "axes") == [("over-counted", ["embed.weight"], ["pp"])]


def test_a_missing_root_is_named(tmp_path):
    job = type("Job", (Job,), {"norm": lambda self, true_norm, held, where: true_norm**2})(**ON_FSDP)
    assert compare(tmp_path, job)[1]["diagnosis"].startswith("The root is never taken")


def test_a_norm_that_fits_no_counting_gets_no_cause(tmp_path):
    class Odd(Job):
        def norm(self, true_norm, held, where):
            return true_norm + 1.234

    assert causes(compare(tmp_path, Odd(**ON_FSDP_TP))[1]) == [("unexplained",)]


def test_a_hand_written_clip_that_counts_copies_shows_against_the_reference(tmp_path):
    job = CountsCopies(**ON_FSDP_TP, found_by="norm")
    assert compare(tmp_path / "alone", job)[0] == 5
    assert causes(compare(tmp_path, Job(found_by="norm"), job)[1], "axes") == [("over-counted", ["tp"])]


def with_clip(clipped, **fields):
    return type("Job", (Job,), {"clipped": lambda self, *given: clipped(*given)})(**fields)


SCALING = {
    "not-scaled": lambda name, gradient, coefficient, where: gradient,
    "scaled-twice": lambda name, gradient, coefficient, where: gradient * coefficient**2,
    "uneven": lambda name, gradient, coefficient, where: gradient * (1 if "bias" in name else coefficient),
}


@pytest.mark.parametrize("kind", SCALING)
def test_a_wrong_scaling_gets_its_cause(tmp_path, kind):
    code, result = compare(tmp_path, with_clip(SCALING[kind], **ON_FSDP))
    assert (code, causes(result)) == (1, [(kind,)])


def test_a_clip_by_value_is_not_accused_of_being_a_wrong_norm_clip(tmp_path):
    def by_value(name, gradient, coefficient, where):
        return gradient.clip(-1, 1)

    code, result = compare(
        tmp_path, with_clip(by_value, found_by="norm"), with_clip(by_value, **ON_FSDP, found_by="norm")
    )
    assert code == 0
    assert "Not checked: its clip" in result["notes"][1]


def test_a_clip_before_the_sync_is_named(tmp_path):
    class Early(Job):
        def gradient(self, name, step, where):
            return draw(SHAPES[name], name, step, where)

        def clipped(self, name, gradient, coefficient, where):
            return draw(gradient.shape, name) / 100

    assert causes(compare(tmp_path, Early(**ON_DDP))[1]) == [("clipped-early",)]


def test_copies_that_start_from_other_weights_are_named(tmp_path):
    class Unseeded(Job):
        def weight(self, name, step, where):
            return draw(SHAPES[name], name, where)

    assert causes(compare(tmp_path, Unseeded(**ON_DDP))[1]) == [("weights-differ",)]


def test_another_max_norm_is_a_threshold(tmp_path):
    code, result = compare(tmp_path, Job(), Job(**ON_FSDP, max_norm=2.0))
    assert (code, result["failed"], causes(result)) == (1, ["parity"], [("threshold",)])


def test_lost_and_stray_gradients_are_named(tmp_path):
    def without(part):
        def gradient(self, name, step, where):
            return None if part in name else Job.gradient(self, name, step, where)

        return type("Job", (Job,), {"gradient": gradient})

    _, result = compare(tmp_path, without("embed")(), without("1.up.bias")(**ON_DDP))
    assert causes(result, "parameters") == [
        ("lost-gradient", ["layers.1.up.bias"]),
        ("stray-gradient", ["embed.weight"]),
    ]


def test_gradients_that_are_never_cleared_show_in_the_second_step(tmp_path):
    class NotCleared(Job):
        def gradient(self, name, step, where):
            return sum(Job.gradient(self, name, each, where) for each in range(1, step + 1))

    code, result = compare(tmp_path, Job(max_norm=1e3), NotCleared(**ON_DDP, max_norm=1e3))
    assert (code, result["step"], causes(result, "detail")) == (1, 2, [("stale", "gradients not cleared")])


def test_later_steps_are_not_compared_once_the_weights_have_parted(tmp_path):
    class Parted(Job):
        def weight(self, name, step, where):
            return super().weight(name, step, where) * step

        def gradient(self, name, step, where):
            return super().gradient(name, step, where) * step

    code, result = compare(tmp_path, Job(), Parted(**ON_FSDP))
    assert (code, result["reason"].partition(":")[0]) == (5, "It was not compared in steps 2 and 3")
    assert "compared step 1 with job0." in result["notes"][0]


UNEVEN, EVEN = {"token_weights": [(0.1, 1.0), (0.2, 1.0)]}, {"token_weights": [(0.1, 1.0)]}


def test_token_weighting_is_laid_at_the_door_of_the_run_that_has_it(tmp_path):
    _, result = compare(tmp_path / "job", Job(passes=EVEN), Job(**ON_DDP, noise=0.2, passes=UNEVEN))
    assert causes(result) == [("token-weighting",)]
    assert "from 0.75 to 1.5 times" in result["diagnosis"]
    _, result = compare(tmp_path / "reference", Job(passes=UNEVEN), Job(**ON_DDP, noise=0.2, passes=EVEN))
    assert result["diagnosis"].startswith("The fault is the reference's.")


def test_routing_gets_a_hint_and_no_cause(tmp_path):
    _, result = compare(tmp_path, Job(), Job(**ON_DDP, noise=0.2, passes={"has_routing": True}))
    assert causes(result) == [("unexplained",)]
    assert "auxiliary loss" in result["diagnosis"]


class Renamed(Job):
    def name(self, name, where):
        return f"model.{name}"


class RenamedAndCut(Job):
    def name(self, name, where):
        return None if name == "embed.weight" else f"model.{name}"


class Uninitialised(Job):
    def weight(self, name, step, where):
        return super().weight(name, step, where) * (math.nan if name == "embed.weight" else 1)

    def gradient(self, name, step, where):
        return super().gradient(name, step, where) * math.nan


NOT_JUDGED = {
    "weights": (Job(**ON_FSDP, seed=1), "other weights in `embed.weight`", "--start-from"),
    "data": (Job(**ON_FSDP, data_seed=1), "different samples", "same global batches"),
    "dropout": (Job(**ON_FSDP, noise=0.3, passes={"is_random": True}), "as dropout does", "Turn dropout"),
    "batch norm": (Job(**ON_DDP, noise=0.3, passes={"has_batch_norm": True, "bags": [0, 0]}), "BatchNorm", "eval mode"),
    "names": (RenamedAndCut(seed=1), "no parameter can be matched", "[[rename]]"),
    "names in the same order": (Renamed(seed=1), "other weights in `embed.weight`", "Seed both runs alike"),
    "stages from other weights": (Stages({"pp": 2}, seed=1), "other weights in `embed.weight`", "Seed both runs alike"),
    "uninitialised": (Uninitialised(), "`embed.weight` were never initialised", "after `to_empty`"),
    "positions": (Job(**ON_PLAIN_TP), "only norms were compared", "[[shard]]"),
    "no training": (Job(has_trained=False), "Nothing was trained", "learning rate"),
    "crash": (Job(ending="failed", steps=0), "failed with exit code 1", "Mend the job"),
}


@pytest.mark.parametrize(("job", "reason", "unlock"), NOT_JUDGED.values(), ids=NOT_JUDGED)
def test_what_cannot_be_judged_is_never_green(tmp_path, capsys, job, reason, unlock):
    code, result = compare(tmp_path, Job(), job)
    assert (code, result["status"]) == (5, "skip")
    assert reason in result["reason"]
    assert unlock in result["unlock"]
    assert "INCOMPLETE. job1 could not be judged in full." in capsys.readouterr().out


def test_equal_weights_match_parameters_whatever_their_names(tmp_path):
    assert compare(tmp_path, Job(), Renamed(**ON_FSDP))[0] == 0


def test_a_factor_is_a_fault_even_beside_dropout_or_unknown_positions(tmp_path):
    assert compare(tmp_path / "dropout", Job(), Summed(**ON_FSDP, passes={"is_random": True}))[0] == 1
    assert causes(compare(tmp_path / "plain", Job(), Summed(**ON_PLAIN_TP))[1]) == [("gradient-factor",)]


def test_plain_shards_of_a_new_bias_are_in_doubt_until_a_reference_shows_them(tmp_path):
    code, result = compare(tmp_path, Job(**ON_PLAIN_TP))
    assert code == 5
    assert "`layers.0.up.bias`" in result["reason"]
    _, result = compare(tmp_path / "compared", Job(), NeverSummed(**ON_PLAIN_TP))
    assert causes(result, "parameters") == [("never-summed", ["layers.1.norm.weight"])]


def test_two_jobs_with_the_same_plain_shards_are_compared_in_full(tmp_path):
    _, result = compare(tmp_path, Job(**ON_PLAIN_TP), Job(**ON_PLAIN_TP))
    assert {param["reference_grade"] for param in result["params"]} == {"bitwise"}


def test_a_right_job_is_not_accused_of_the_references_fault(tmp_path):
    code, result = compare(tmp_path, OwnNorm(**ON_FSDP), Job())
    assert (code, result["status"], result["failed"]) == (1, "skip", [])
    code, result = compare(tmp_path / "copies", NeverSummed(**ON_FSDP_TP), Job())
    assert (code, result["status"], result["failed"]) == (1, "skip", [])


def test_a_wrong_step_does_not_hide_the_next(tmp_path):
    class TwoFaults(Job):
        def gradient(self, name, step, where):
            factors = {("embed.weight", 1): -1, ("embed.weight", 2): -1, ("layers.1.up.weight", 3): 5}
            return super().gradient(name, step, where) * factors.get((name, step), 1)

    _, result = compare(tmp_path, Job(), TwoFaults())
    assert causes(result, "parameters", "factor") == [
        ("gradient-factor", ["embed.weight"], -1),
        ("gradient-factor", ["layers.1.up.weight"], 5),
    ]


def test_weights_that_differ_between_ranks_of_one_batch_are_the_only_cause(tmp_path):
    class Unseeded(Job):
        def weight(self, name, step, where):
            return super().weight(name, step, where) + (name == "embed.weight") * where["tp"]

        def gradient(self, name, step, where):
            return draw(SHAPES[name], name, step, where)

    assert causes(compare(tmp_path, Job(), Unseeded({"tp": 2}))[1]) == [("weights-differ",)]


def test_a_shard_that_draws_another_parameters_weights_keeps_its_name(tmp_path):
    class SameStream(Job):
        def weight(self, name, step, where):
            swapped = name.replace("layers.0", "layers.1") if name == "layers.0.up.weight" else name
            return super().weight(swapped, step, where) * (2 if name == "layers.1.up.weight" else 1)

    _, result = compare(tmp_path, Job(), SameStream())
    assert "other weights in `layers.0.up.weight` and `layers.1.up.weight`" in result["reason"]


def test_a_new_check_is_one_function_and_one_line_in_a_list(tmp_path, monkeypatch):
    def check_weights_move(step):
        if step.number == 2:
            check = Check(OUTSIDE, message="the update is missing", ranks=(0,))
            yield step_checks.StepFinding.of(CheckName.TRAJECTORY, check, CauseKind.NOT_SCALED)

    monkeypatch.setattr(step_checks, "CHECKS", [*step_checks.CHECKS, check_weights_move])
    code, result = compare(tmp_path, Job(seed=1), Job(seed=1))
    assert (code, result["failed"], result["cause"]) == (1, ["trajectory"], "not-scaled")
    assert "the update is missing" in result["diagnosis"]
